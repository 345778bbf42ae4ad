"""`GridSolver`: answers grids with a model that answers in place, on the tuned kernels.

The answer is the model's likeliest id in each cell, clues included. It is checked, and never mended.
"""

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from looplm.checkpoint.generation import GRID_RULES, TRAINED_CONTEXT
from looplm.checkpoint.model import Model
from looplm.data.grid_files import cell_ids, cell_text
from looplm.engine import GridRunner
from looplm.llm.llm import checked_threads
from looplm.llm.loading import LoadedModel
from looplm.ops.backend import Backend
from looplm.ops.devices import explaining_memory
from looplm.tasks import sudoku_rules
from looplm.util.errors import LooplmError


@dataclass
class Guess:
    """What the model would answer after one loop."""

    output: str
    probabilities: list[float]  # of each cell's id


@dataclass
class GridAnswer:
    """A grid is text with a character for each cell, row by row."""

    input: str
    output: str
    ids: list[int]  # of the output's cells
    loops: int
    correct: bool | None  # by Sudoku's rules. None for other grids
    guesses: list[Guess] = field(default_factory=list)  # one for each loop, if asked for


class GridSolver:
    """The options are those of `LLM`. Threads that share a solver take turns."""

    def __init__(
        self,
        model: str | os.PathLike[str] | Model,
        dtype: torch.dtype | str | None = None,
        quantize: str | None = None,
        *,
        device: str | torch.device | Backend = "auto",
        initial_state: str | None = None,
        halting: str | dict[str, Any] | None = None,
        threads: int | None = None,
    ) -> None:
        self._loaded = LoadedModel(
            model,
            {"initial_state": initial_state, "halting": halting},
            dtype=dtype,
            quantize=quantize,
            cache_dtype=None,
            device=device,
            threads=checked_threads(threads),
            store_quantized=False,
            drafter=False,
            in_place=True,
        )
        self.spec = self._loaded.spec
        self.cells: int | None = self._loaded.generation_config.get(TRAINED_CONTEXT)
        self.is_for_sudoku = self._loaded.generation_config.get(GRID_RULES) == "sudoku"
        self.running_on = self._loaded.running_on
        self._runner: GridRunner | None = None
        self._lock = threading.Lock()

    def solve(
        self,
        grids: str | Sequence[Any],
        loops: int | None = None,
        exit_threshold: float | None = None,
        guesses: bool = False,
    ) -> list[GridAnswer]:
        """Each grid is text, or a list of rows or of ids. Its answer does not depend on the others."""
        loops = self.spec.checked_loops(loops)
        cutoff = self.spec.cutoff(exit_threshold)
        inputs = [self.read(grid) for grid in ([grids] if isinstance(grids, str) else grids)]
        if not inputs:
            return []
        if len(set(map(len, inputs))) > 1:
            raise LooplmError("grids that are solved together must have the same number of cells")
        answers = {}
        traces: list[list[Guess]] = [[] for _ in inputs]
        with self._lock, explaining_memory("try device cpu"):
            runner = self._runner_for(len(inputs[0]))
            for index, depth, logits, is_last in runner.run(np.array(list(map(list, inputs))), loops, cutoff, guesses):
                if not np.isfinite(logits).all():
                    raise LooplmError(f"the logits after loop {depth} are not finite: the state has overflowed")
                ids = logits.argmax(-1).tolist()
                if guesses:
                    traces[index].append(Guess(cell_text(ids), torch.from_numpy(logits).softmax(-1).amax(-1).tolist()))
                if is_last:
                    correct = sudoku_rules.is_solution(inputs[index], ids) if self.is_for_sudoku else None
                    answer = GridAnswer(cell_text(inputs[index]), cell_text(ids), ids, depth, correct, traces[index])
                    answers[index] = answer
        return [answers[index] for index in range(len(inputs))]

    def read(self, grid: Any) -> bytes:
        """A grid's ids, if this model can take it."""
        try:
            ids = cell_ids(sudoku_rules.typed_cells(grid) if self.is_for_sudoku and isinstance(grid, str) else grid)
        except ValueError as error:
            raise LooplmError(str(error)) from None
        if self.cells and len(ids) != self.cells:
            raise LooplmError(f"this model takes grids of {self.cells} cells, and this one has {len(ids)}")
        if not 0 < len(ids) <= self.spec.context:
            raise LooplmError(f"this model takes grids of 1 to {self.spec.context} cells, and this one has {len(ids)}")
        if max(ids) >= self.spec.vocab_size:
            known = cell_text(range(self.spec.vocab_size))
            raise LooplmError(f"this model's cells hold one of {known!r:.100}, and not {cell_text([max(ids)])!r}")
        if self.is_for_sudoku:
            sudoku_rules.refuse_repeats(ids)
        return ids

    def _runner_for(self, cells: int) -> GridRunner:
        if self._runner is None or self._runner.cells != cells:
            loaded = self._loaded
            self._runner = GridRunner(loaded.network, loaded.backend, loaded.cache_number_bytes, cells)
        return self._runner
