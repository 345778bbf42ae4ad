"""New Sudokus from known ones, many at once. Grids are [grid, cell]."""

import math

import numpy as np


def shuffled(puzzles: np.ndarray, solutions: np.ndarray, random: np.random.Generator) -> list[np.ndarray]:
    """Permute the digits, the bands, the stacks and the lines within them. Transpose half of the 4s and 9s."""
    count, cells = puzzles.shape
    size = math.isqrt(cells)
    height = math.isqrt(size)  # of a box
    rows = _lines(random, count, size // height, height)
    columns = _lines(random, count, height, size // height)
    order = size * rows[:, :, None] + columns[:, None, :]
    if height**2 == size:
        order = np.where(random.random((count, 1, 1)) < 0.5, order, order.swapaxes(1, 2))
    digits = np.pad(1 + _permutations(random, count, size), [(0, 0), (1, 0)])  # a blank stays blank
    each = np.arange(count)[:, None]
    return [digits[each, grids[each, order.reshape(count, cells)]] for grids in (puzzles, solutions)]


def with_fewer_blanks(
    puzzles: np.ndarray, solutions: np.ndarray, blanks: tuple[int, int], random: np.random.Generator
) -> np.ndarray:
    """Random blanks are filled in, until a number drawn evenly from that range is left."""
    left = random.integers(*blanks, (len(puzzles), 1), endpoint=True)
    blanks_first = np.argsort(random.random(puzzles.shape) + (puzzles != 0))
    return np.where(np.argsort(blanks_first) < left, puzzles, solutions)


def _lines(random: np.random.Generator, count: int, groups: int, lines: int) -> np.ndarray:
    """[grid, line]: an order that keeps each group of lines together."""
    starts = lines * _permutations(random, count, groups)
    return (starts[:, :, None] + _permutations(random, count, groups, lines)).reshape(count, -1)


def _permutations(random: np.random.Generator, *shape: int) -> np.ndarray:
    return np.argsort(random.random(shape))
