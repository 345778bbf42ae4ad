"""The operations that models are written in: `reference` defines them, `cpu` runs them fast."""
