"""Trains a block drafter for a model, on text that the model writes."""
