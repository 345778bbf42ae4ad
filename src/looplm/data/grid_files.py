"""Reads grids, for models that answer in place. A grid is its cells' ids, row by row."""

import re
import string
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from looplm.data.fields import is_empty, named_fields, parsed
from looplm.data.readers import Schema, has_columns, lines_of
from looplm.data.sources import Files
from looplm.util.errors import LooplmError
from looplm.util.files import reading

# A cell's id is its place here, so such a model needs no tokenizer. 0 is a blank, and so is a dot.
SYMBOLS = string.digits + string.ascii_letters + " " + string.punctuation.replace(".", "")
_IDS = {symbol: index for index, symbol in enumerate(SYMBOLS)} | {".": 0}
_MOST_IDS = 256
_INPUTS = ("input", "puzzle", "puzzles", "question", "quizzes")
_OUTPUTS = ("output", "solution", "solutions", "answer")
_EXPECTED = "input and output, puzzle and solution, or question and answer"
_DIGITS = re.compile(r"(?<![\w.])[0-9.]{16,}(?![\w.])")  # in plain text
_LIST = re.compile(r"""\s*\[\s*(\[|["']|\d+[\s,])""")  # how one starts, in a table's cell


class Pair(NamedTuple):
    place: str
    input: bytes
    output: bytes | None  # a Sudoku's answer can be checked without one


def cell_ids(grid: Any) -> bytes:
    """From text with a character for each cell, or a list of ids, or a list of rows of either kind."""
    if isinstance(grid, str):
        text = grid.replace("\r", "").replace("\n", "")
        unknown = set(text) - _IDS.keys()
        if unknown:
            raise ValueError(f"a cell is one ASCII character, not {min(unknown)!r}")
        return bytes(map(_IDS.__getitem__, text))
    if isinstance(grid, bytes):
        return grid
    if isinstance(grid, list | tuple | np.ndarray):
        return b"".join(bytes([each]) if _is_id(each) else cell_ids(each) for each in grid)
    raise ValueError(f"a grid is text, or a list of rows or of ids below {_MOST_IDS}; {grid!r:.40} is neither")


def cell_text(ids: Iterable[int]) -> str:
    return "".join(SYMBOLS[each] if each < len(SYMBOLS) else "?" for each in ids)


def _is_id(value: Any) -> bool:
    return isinstance(value, int | np.integer) and 0 <= int(value) < _MOST_IDS


def read_pairs(source: Files) -> list[Pair]:
    """Plain text has one on each line, as runs of digits among whatever else."""
    pairs: list[Pair] = []
    for index in range(source.shard_count):
        is_text = not source.is_on_hub and not has_columns(source.paths[index])
        pairs += _from_text(source.paths[index]) if is_text else source.shard(index, _SCHEMA)
    if not pairs:
        raise LooplmError(f"{source.name} holds no grids")
    return pairs


def stacked(pairs: list[Pair], part: str) -> np.ndarray:
    """[grid, cell], of their "input" or their "output"."""
    cells = len(pairs[0].input)
    if cells < 2:
        raise LooplmError(f"{pairs[0].place}: a grid needs at least 2 cells, and this input has {cells}")
    grids = [getattr(pair, part) for pair in pairs]
    for pair, grid in zip(pairs, grids, strict=True):
        if grid is None:
            raise LooplmError(f"{pair.place}: this grid has no output to learn")
        if len(grid) != cells:
            raise LooplmError(f"{pair.place}: the {part} has {len(grid)} cells, and the first input has {cells}")
    return np.frombuffer(b"".join(grids), np.uint8).reshape(-1, cells)


def _from_text(path: Path) -> list[Pair]:
    with reading(path):
        filled = [(f"{path}, line {number}", line) for number, line in enumerate(lines_of(path), 1) if line.strip()]
    pairs = []
    for place, line in filled:
        if line.startswith("#"):
            continue
        grids = [cell_ids(run) for run in _DIGITS.findall(line)]
        if len(grids) not in (1, 2):
            raise LooplmError(f"{place}: expected a grid as a run of digits, and perhaps its output after it")
        pairs.append(Pair(place, grids[0], grids[1] if len(grids) == 2 else None))
    return pairs


def _layout(names: Iterable[str]) -> tuple[str, ...] | None:
    found = [name.strip().lower() for name in names]
    return tuple(name for name in _INPUTS + _OUTPUTS if name in found) if set(found) & set(_INPUTS) else None


def _pair(row: Any, place: str) -> Iterator[Pair]:
    fields = named_fields(row) if isinstance(row, Mapping) else {}
    try:
        given = _grid(fields, _INPUTS)
        if given is None:
            raise ValueError(f"a record of grids has {_EXPECTED}")
        yield Pair(place, given, _grid(fields, _OUTPUTS))
    except ValueError as error:
        raise LooplmError(f"{place}: {error}") from None


def _grid(fields: dict[str, Any], names: tuple[str, ...]) -> bytes | None:
    for name in names:
        value = fields.get(name)
        if is_empty(value):
            continue
        if isinstance(value, str) and _LIST.match(value):  # a table holds a list as JSON
            value = parsed(value, name)
        if isinstance(value, str) and _DIGITS.fullmatch(value.strip()):  # elsewhere a space may be a cell
            value = value.strip()
        return cell_ids(value) or None
    return None


_SCHEMA = Schema(_pair, _layout, _EXPECTED)
