"""Prepares a checkpoint for fast decoding: drafters, calibration, and what each lossy option costs."""

lazy from looplm.tune.blocks.training import TrainedDrafter, train_drafter
lazy from looplm.tune.tuning import Tuning, tune

__all__ = ["TrainedDrafter", "Tuning", "train_drafter", "tune"]
