"""Test-time scaling: majority vote, best of n, and generate-verify-refine, within a budget of tokens."""

from looplm.solve.solver import solve
from looplm.solve.trace import Solution, Step

__all__ = ["Solution", "Step", "solve"]
