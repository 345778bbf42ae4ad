"""Measures a model's quality and what it costs, at one setting or over a sweep of them."""

from looplm.evaluate.accuracy import Accuracy
from looplm.evaluate.grids import GridAccuracy
from looplm.evaluate.harness import Harness
from looplm.evaluate.loss import Loss
from looplm.evaluate.setting import Setting, grid
from looplm.evaluate.sweep import sweep

__all__ = ["Accuracy", "GridAccuracy", "Harness", "Loss", "Setting", "grid", "sweep"]
