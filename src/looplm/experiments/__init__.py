"""Several runs at once: a recipe's variants and seeds, and their comparison."""

from looplm.experiments.comparison import Comparison, compare
from looplm.experiments.running import Outcome, run_experiment

__all__ = ["Comparison", "Outcome", "compare", "run_experiment"]
