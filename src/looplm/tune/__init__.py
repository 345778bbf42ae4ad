"""Fits a checkpoint's drafter, calibrates its quantisation, and measures what each lossy option costs."""

from looplm.tune.tuning import Tuning, tune

__all__ = ["Tuning", "tune"]
