"""Runs a model that answers in place: many grids in each pass, each at a loop of its own.

A grid has a seat, which is a run of the pass's rows with its own keys and values. When it leaves, the next one takes
the seat. Nothing is kept from one loop to the next but the state, so there is no cache to manage.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from looplm.engine.cache import Pages
from looplm.engine.programs import Program, StagePrograms
from looplm.model.network import Network
from looplm.model.noise import position_key, state_noise
from looplm.model.stage import Stage
from looplm.ops.backend import Array, Backend
from looplm.ops.paging import TABLE_SLACK
from looplm.spec.cache import stores

_PASS_ROWS = 512  # more would not stay in a processor's cache


class GridReadout(NamedTuple):
    grid: int  # its index
    loops: int  # that it has had
    logits: np.ndarray  # [cell, id]
    is_last: bool


@dataclass
class _Seated:
    index: int
    loops: int = 0
    memo: Tensor | None = None  # of a rule that reads logits


class _SeatedStage(StagePrograms):
    def __init__(self, stage: Stage, backend: Backend, number_bytes: float, seats: int, cells: int) -> None:
        pages = [Pages(store, number_bytes, backend) for store in stores(stage.spec)]
        super().__init__(stage, pages, backend, max_rows=seats * cells)
        self._cells = cells
        self._tables = {each: [self._table(each) for _ in range(seats)] for each in pages}
        self._taken = 0
        self.step.position[:] = np.tile(np.arange(cells), seats)

    def _table(self, pages: Pages) -> np.ndarray:
        slots = [slot for _ in range(math.ceil(self._cells / pages.slots)) for slot in pages.slots_of(pages.take())]
        return np.array(slots + [0] * TABLE_SLACK, np.int64)

    def visit(self, seats: int) -> Array:
        """One pass of the first `seats`, whose states are in the step's input."""
        cells = self._cells
        if seats != self._taken:
            self._taken = seats
            for pages, views in self.memory.views.items():
                tables = self._tables[pages][:seats]
                # Each row reads as far as the last cell. A pass writes all its keys before any is read.
                views.set(
                    [(each.ctypes.data, cells, 0, cells - 1, slot) for each in tables for slot in each[:cells]], []
                )
        return self.step.run(seats * cells)

    def once(self, x: Array) -> Array:
        """A stage that does not loop, for one grid."""
        self.step.input[: self._cells] = self.begin(x)
        return self.finish(self.visit(1))


class GridRunner:
    def __init__(self, network: Network, backend: Backend, number_bytes: float, cells: int) -> None:
        """`network` has its weights installed. `number_bytes` is the size of a key's or a value's numbers."""
        spec = network.spec
        self.cells = cells
        self._scratch = spec.scratch
        self._length = length = spec.scratch + cells  # of a seat
        self._backend = backend
        self._seats = max(1, _PASS_ROWS // length)
        self._embed = Program(backend, 1, length)
        self._embed.record(lambda _, rows: network.embed(self._embed.token, rows))  # type: ignore[arg-type]
        self._embed.position[:] = np.arange(length)
        self._head = Program(backend, spec.width, length).record(network.logits)

        def seated(stage: Stage) -> _SeatedStage:
            return _SeatedStage(stage, backend, number_bytes, self._seats if stage.spec.looped else 1, length)

        stages = [stage for stage in network.stages if isinstance(stage, Stage)]
        self._prelude = seated(stages.pop(0)) if spec.shape.prelude else None
        self._coda = seated(stages.pop()) if spec.shape.coda else None
        self._core = seated(stages[0])
        self._halting = stages[0].halting
        self._between_exits = spec.halting.loops_between_exits
        self._rule = network.logit_rule
        if spec.state_std is not None:  # that of `Network.forward` without a seed
            noise = np.stack([state_noise(position_key(0, 0, cell), spec.width) for cell in range(length)])
            self._core.begin.input[:length, spec.width :] = backend.upload(spec.state_std * noise)

    def run(self, grids: np.ndarray, loops: int, cutoff: float, every_loop: bool = False) -> Iterator[GridReadout]:
        """`grids` is [grid, cell]. Each gives a readout when it leaves, or after every loop."""
        step = self._core.step
        step.cutoff[:] = cutoff
        waiting = iter(range(len(grids)))
        seated: list[_Seated] = []
        while True:
            while len(seated) < self._seats and (index := next(waiting, None)) is not None:
                step.input[self._rows(len(seated))] = self._begin(grids[index])
                seated.append(_Seated(index))
            if not seated:
                return
            step.loop[: len(seated) * self._length] = np.repeat([each.loops for each in seated], self._length)
            states = self._core.visit(len(seated))
            staying: list[_Seated] = []
            for seat, (grid, leaves) in enumerate(zip(seated, self._halted(states, cutoff), strict=True)):
                state = states[self._rows(seat)]
                grid.loops += 1
                leaves = (leaves and grid.loops % self._between_exits == 0) or grid.loops == loops
                if leaves or every_loop or self._rule:
                    logits = self._logits(state)
                    leaves = leaves or self._has_settled(grid, logits, cutoff)
                    if leaves or every_loop:
                        yield GridReadout(grid.index, grid.loops, logits, leaves)
                if not leaves:
                    step.input[self._rows(len(staying))] = state
                    staying.append(grid)
            seated = staying

    def _rows(self, seat: int) -> slice:
        return slice(seat * self._length, (seat + 1) * self._length)

    def _begin(self, grid: np.ndarray) -> Array:
        self._embed.token[self._scratch :] = grid
        x = self._embed.run(self._length)
        return self._core.begin(self._prelude.once(x) if self._prelude else x)

    def _logits(self, state: Array) -> np.ndarray:
        x = self._core.finish(state)
        return self._backend.download(self._head(self._coda.once(x) if self._coda else x))[self._scratch :].copy()

    def _halted(self, states: Array, cutoff: float) -> list[bool]:
        """For each seat, by a rule that reads the state."""
        if self._rule or cutoff == math.inf:
            return [False] * (len(states) // self._length)
        by_seat = torch.as_tensor(states).unflatten(0, (-1, self._length))
        state = {name: by_seat[..., columns] for name, columns in self._core.columns.items()}
        return self._halting.leaving(state, cutoff).all(1).tolist()

    def _has_settled(self, grid: _Seated, logits: np.ndarray, cutoff: float) -> bool:
        if not self._rule:
            return False
        stop, grid.memo = self._rule(torch.from_numpy(logits), grid.memo, cutoff)
        return bool(stop.all())
