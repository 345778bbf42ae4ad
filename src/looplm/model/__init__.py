"""The one model definition, written in `ops.interface.Ops` so that it both trains and is recorded for the engine."""
