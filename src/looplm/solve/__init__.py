"""More compute for an answer: a vote, the best of n or generate-verify-refine for text, and loops for a grid."""

from looplm.solve.solver import solve
from looplm.solve.trace import Solution, Step
lazy from looplm.solve.grids import GridAnswer, GridSolver

__all__ = ["GridAnswer", "GridSolver", "Solution", "Step", "solve"]
