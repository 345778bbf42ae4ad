"""Sudoku: a grid as one run of digits, row by row, with 0 for a blank."""

import math
import re
from collections.abc import Sequence
from functools import cache
from random import Random
from typing import Annotated, Self

from pydantic import Field, model_validator

from looplm.tasks.sudoku_rules import SIZES, units
from looplm.tasks.task import Problem, Task
from looplm.util.errors import LooplmError

_MOST_GUESSES = 100_000  # a second or two
_USUAL_BLANKS = {4: 8, 6: 18, 9: 40}  # by size
_MOST_BLANKS = {4: 11, 6: 24, 9: 55}  # that are quick to reach


class Sudoku(Task):
    name = "sudoku"
    size: int = 9
    blanks: Annotated[int, Field(ge=1)] | None = None

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.size not in SIZES:
            raise ValueError("size must be 4, 6 or 9")
        most = _MOST_BLANKS[self.size]
        if (self.blanks or 0) > most:
            raise ValueError(f"a grid of size {self.size} takes at most {most} blanks")
        return self

    def draw(self, random: Random) -> Problem:
        """The puzzle has exactly one solution."""
        cells = self.size**2
        wanted = self.blanks or _USUAL_BLANKS[self.size]
        while True:
            grid = _Grid(self.size)
            grid.solve(list(range(cells)), random)
            solution = str(grid)
            blank: list[int] = []
            for cell in random.sample(range(cells), cells):
                digit = grid.digits[cell]
                grid.toggle(cell, digit)
                if any(grid.solves_with(cell, other, blank) for other in grid.options(cell) if other != digit):
                    grid.toggle(cell, digit)
                else:
                    blank.append(cell)
                if len(blank) == wanted:
                    return Problem(f"sudoku {grid}=", solution)

    def grids(self, problem: Problem) -> tuple[str, str]:
        """The puzzle and its solution, for a model that answers in place."""
        return problem.prompt.removeprefix("sudoku ").removesuffix("="), problem.answer

    def identity(self, problem: Problem) -> str | None:
        return None if self.size == 9 else problem.prompt  # there are 7e21 full grids

    def accepts(self, problem: Problem, answer: str) -> bool:
        return re.sub(r"[,|/]", "", answer) == problem.answer

    @property
    def answer_length(self) -> int:
        return self.size**2


def refuse_unsolvable(puzzle: Sequence[int]) -> None:
    """For a puzzle without repeats. One that a short search cannot settle passes, and no solution leaves here."""
    grid = _Grid(math.isqrt(len(puzzle)))
    grid.guesses_left = _MOST_GUESSES
    for cell, digit in enumerate(puzzle):
        if digit:
            grid.toggle(cell, digit)
    if not grid.solve([cell for cell, digit in enumerate(puzzle) if not digit]):
        raise LooplmError("this Sudoku is impossible: no way of filling it in keeps to the rules")


@cache
def _missing(size: int) -> list[list[int]]:
    """For each set of digits, as bits, those that it lacks."""
    return [[digit for digit in range(1, size + 1) if not used >> digit & 1] for used in range(2 << size)]


class _Grid:
    def __init__(self, size: int) -> None:
        self.digits = [0] * size**2
        self._used = [0] * 3 * size  # the digits in each row, column and box, as bits
        self._units = units(size)
        self._missing = _missing(size)
        self.guesses_left = math.inf  # after which `solve` gives the benefit of the doubt

    def __str__(self) -> str:
        return "".join(map(str, self.digits))

    def toggle(self, cell: int, digit: int) -> None:
        """Write a digit in a blank cell, or take it out again."""
        self.digits[cell] ^= digit
        for unit in self._units[cell]:
            self._used[unit] ^= 1 << digit

    def options(self, cell: int) -> list[int]:
        row, column, box = self._units[cell]
        used = self._used
        return self._missing[used[row] | used[column] | used[box]]

    def solve(self, blank: list[int], random: Random | None = None) -> bool:
        """Whether the blanks can be filled. With `random` they are, at random, and stay so."""
        self.guesses_left -= 1
        if not blank or self.guesses_left < 0:
            return True
        if random:
            cell = blank[0]  # an empty grid fills quickly in plain order
            options = self.options(cell)
            options = random.sample(options, len(options))
        else:
            cell, options = self._most_constrained(blank)
        rest = list(blank)
        rest.remove(cell)
        return any(self.solves_with(cell, digit, rest, random) for digit in options)

    def _most_constrained(self, blank: list[int]) -> tuple[int, list[int]]:
        """The blank cell with the fewest options, and those."""
        best = blank[0]
        fewest = self.options(best)
        for cell in blank:
            if len(fewest) < 2:
                break
            options = self.options(cell)
            if len(options) < len(fewest):
                best = cell
                fewest = options
        return best, fewest

    def solves_with(self, cell: int, digit: int, blank: list[int], random: Random | None = None) -> bool:
        self.toggle(cell, digit)
        solved = self.solve(blank, random)
        if not (solved and random):
            self.toggle(cell, digit)
        return solved
