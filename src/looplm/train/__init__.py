"""Training: one optimiser loop, the objectives that it is given, and runs that can be resumed."""

from looplm.train.learner import Learner, Objective, Score
from looplm.train.trainer import Summary, train

__all__ = ["Learner", "Objective", "Score", "Summary", "train"]
