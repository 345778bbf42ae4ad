"""Reads and checks a Sudoku. A grid is its digits, row by row, with 0 for a blank."""

import math
import re
from collections.abc import Sequence
from functools import cache

from looplm.util.errors import LooplmError

SIZES = (4, 6, 9)
_UNIT_NAMES = ("row", "column", "box")
_BLANKS = re.compile(r"[_*?xX\u00b7]")
_DECORATION = re.compile(r"""[\s|!+=,;:/\[\](){}"'\ufeff\u2013\u2014\u2500-\u257f]""")
_RULED_LINE = re.compile(r"^(?![^\n]*\d)(?=[^\n]*[-=]{3})[^\n]*$", re.MULTILINE)  # such as .-----+-----.


@cache
def units(size: int) -> list[tuple[int, int, int]]:
    """Each cell's row, column and box, numbered in one series."""
    height = math.isqrt(size)
    places = [divmod(cell, size) for cell in range(size**2)]
    return [(y, size + x, 2 * size + y // height * height + x // (size // height)) for y, x in places]


def typed_cells(text: str) -> str:
    """The digits of a grid as people type it. A dash is a blank if the grid needs that, or else part of a line."""
    lined = _RULED_LINE.sub("", text)
    readings = [lined.replace("-", ""), lined.replace("-", "0"), text.replace("-", "0")]
    cells = [_BLANKS.sub("0", _DECORATION.sub("", each)).replace(".", "0") for each in readings]
    stray = re.search(r"[^0-9]", cells[0])
    if stray:
        raise LooplmError(f"a Sudoku is digits, with 0 or . for a blank, and {stray[0]!r} is neither")
    return max(cells, key=lambda each: len(each) * (len(each) in [size**2 for size in SIZES]))


def clashes(grid: Sequence[int]) -> dict[tuple[int, int], list[int]]:
    """By (unit, digit): the cells, wherever there are several."""
    cells: dict[tuple[int, int], list[int]] = {}
    for cell, own_units in enumerate(units(math.isqrt(len(grid)))):
        for unit in own_units if grid[cell] else ():
            cells.setdefault((unit, grid[cell]), []).append(cell)
    return {key: found for key, found in cells.items() if len(found) > 1}


def refuse_repeats(puzzle: Sequence[int]) -> None:
    for unit, digit in clashes(puzzle):
        kind, number = divmod(unit, math.isqrt(len(puzzle)))
        raise LooplmError(f"this Sudoku is impossible: {_UNIT_NAMES[kind]} {number + 1} has more than one {digit}")


def broken_cells(puzzle: Sequence[int], answer: Sequence[int]) -> set[int]:
    """Those that hold no digit, differ from their clue, or are filled in with a digit that their units have again."""
    size = math.isqrt(len(puzzle))
    repeated = {cell for cells in clashes(answer).values() for cell in cells if not puzzle[cell]}
    pairs = enumerate(zip(puzzle, answer, strict=True))
    return repeated | {cell for cell, (clue, digit) in pairs if not 1 <= digit <= size or clue not in (0, digit)}


def is_solution(puzzle: Sequence[int], answer: Sequence[int]) -> bool:
    return not clashes(answer) and not broken_cells(puzzle, answer)
