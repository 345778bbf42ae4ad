"""A corpus of grids: each row is one input, with a target for each of its cells."""

import functools
import hashlib
import math
from dataclasses import dataclass

import numpy as np
import torch

from looplm.data.cache import digest
from looplm.data.corpus import Corpus
from looplm.data.grid_files import Pair, cell_ids, cell_text, read_pairs, stacked
from looplm.data.holdout import Division
from looplm.data.sources import Sources, open_sources
from looplm.data.split import Batch
from looplm.data.symmetries import shuffled, with_fewer_blanks
from looplm.tasks import Part, Task
from looplm.tasks.sudoku import Sudoku
from looplm.tasks.sudoku_rules import SIZES, is_solution
from looplm.util.errors import LooplmError

_GENERATED = {"train": 1024, "validation": 128}  # puzzles of a task. Its symmetries make all the others
_HELD_OUT = 20  # one in this many
_MOST_HELD = 1000
_JUDGED = 64
_DRAWN_TOGETHER = 256  # rows


@dataclass(frozen=True)
class Grids:
    inputs: np.ndarray  # [grid, cell]
    outputs: np.ndarray

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, which: np.ndarray) -> Grids:
        return Grids(self.inputs[which], self.outputs[which])

    @property
    def cells(self) -> int:
        return int(self.inputs.shape[1])

    @property
    def largest_id(self) -> int:
        return int(max(self.inputs.max(), self.outputs.max()))

    @property
    def are_sudokus(self) -> bool:
        """Judged by the first few."""
        pairs = zip(self.inputs[:_JUDGED].tolist(), self.outputs[:_JUDGED].tolist(), strict=True)
        return self.cells in [size**2 for size in SIZES] and all(is_solution(*pair) for pair in pairs)

    @property
    def fingerprint(self) -> str:
        return digest(self.cells, hashlib.sha256(self.inputs.tobytes() + self.outputs.tobytes()).hexdigest())


class GridSplit:
    """A row is a function of its index alone."""

    def __init__(self, grids: Grids, seed: int, symmetries: bool, blanks: tuple[int, int] | None) -> None:
        self._grids = grids
        self._seed = seed
        self._symmetries = symmetries
        self._blanks = blanks
        self.context = grids.cells
        self.size = None if symmetries else len(grids)
        self._block = functools.lru_cache(maxsize=2)(self._draw_block)
        self._order = functools.lru_cache(maxsize=2)(self._draw_order)

    def rows(self, first: int, count: int) -> Batch:
        start, offset = divmod(first, _DRAWN_TOGETHER)
        blocks = [self._block(start + step) for step in range(math.ceil((offset + count) / _DRAWN_TOGETHER))]
        ids, targets = torch.from_numpy(np.concatenate(blocks, 1)[:, offset : offset + count].astype(np.int64))
        return Batch(ids, targets, None, None)

    def count_bytes(self, first: int, count: int) -> int:
        return count * self.context

    def _draw_order(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self._seed, 0, epoch]).permutation(len(self._grids))

    def _draw_block(self, block: int) -> np.ndarray:
        """[input or output, row, cell]"""
        places = (divmod(block * _DRAWN_TOGETHER + row, len(self._grids)) for row in range(_DRAWN_TOGETHER))
        chosen = self._grids[np.array([self._order(epoch)[index] for epoch, index in places])]
        inputs = chosen.inputs
        outputs = chosen.outputs
        random = np.random.default_rng([self._seed, 1, block])
        if self._symmetries:
            inputs, outputs = shuffled(inputs, outputs, random)
        if self._blanks:
            inputs = with_fewer_blanks(inputs, outputs, self._blanks, random)
        return np.stack([inputs, outputs])


def read_grids(sources: Sources, part: Part = "train") -> Grids:
    """`part` is for generated tasks."""
    opened, weights = open_sources(sources)
    if weights:
        raise LooplmError("grids are drawn evenly from all sources, so these take no weights")
    pairs: list[Pair] = []
    for source in opened:
        pairs += task_pairs(source, part, 0, _GENERATED[part]) if isinstance(source, Task) else read_pairs(source)
    return Grids(stacked(pairs, "input"), stacked(pairs, "output"))


@functools.lru_cache(maxsize=16)  # a run asks several times
def task_pairs(task: Task, part: Part, seed: int, count: int) -> list[Pair]:
    if not isinstance(task, Sudoku):
        raise LooplmError(f"a model that answers in place needs grids, and task {task.name} is text; sudoku has grids")
    return [Pair(f"task {task}", *map(cell_ids, task.grids(each))) for each in task.problems(part, seed, count)]


def open_grids(
    sources: Sources,
    seed: int = 0,
    *,
    validation: Sources | None = None,
    symmetries: bool = False,
    blanks: tuple[int, int] | None = None,
) -> Corpus:
    """A part of the files is held out, the same for every seed, unless `validation` names other data.

    With `symmetries`, which a task always has, each row is a random variant of a Sudoku.
    `blanks` makes the puzzles easier: the fewest and the most cells that are left blank.
    """
    given = read_grids(sources)
    is_generated = all(isinstance(source, Task) for source in open_sources(sources)[0])
    symmetries = symmetries or is_generated
    if validation is not None or is_generated:
        held = read_grids(sources if validation is None else validation, "validation")
    else:
        held = given[np.random.default_rng(0).permutation(len(given))[: min(_MOST_HELD, len(given) // _HELD_OUT)]]
    if held.cells != given.cells:
        raise LooplmError(f"the grids have {given.cells} cells, and those for validation {held.cells}")
    if symmetries and not given.are_sudokus:
        raise LooplmError("symmetries are for Sudokus of size 4, 6 or 9 with their solutions, and these are not")
    if symmetries and given.largest_id > math.isqrt(given.cells):
        raise LooplmError(f"symmetries are for Sudokus, and one of these has {cell_text([given.largest_id])!r} in it")
    reserved = set(map(bytes, held.inputs))
    train = given[np.array([bytes(each) not in reserved for each in given.inputs])]
    if not train:
        raise LooplmError("all of the grids are in the validation data too, so nothing is left to train on")
    summary = f"{len(train):,} grids of {train.cells} cells" + (", with Sudoku's symmetries" if symmetries else "")
    return Corpus(
        train=GridSplit(train, seed, symmetries, blanks),
        validation=GridSplit(held, 0, False, blanks) if held else None,
        fingerprint=digest(train.fingerprint, held.fingerprint),
        sources=(train.fingerprint,),
        revised=False,
        summary=summary + (f"; validation on {len(held):,}" if held else "; too few to hold any out for validation"),
        division=Division([], [], set()),
    )
