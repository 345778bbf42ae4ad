"""A stage: blocks, and one pass of rows through them. It keeps nothing between calls."""

import itertools
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from looplm.model.block import Block
from looplm.model.carry import CarryModule
from looplm.model.halting import HaltingModule
from looplm.model.layers import Part
from looplm.model.rows import Rows, State
from looplm.spec import ModelSpec, StageSpec, axes
from looplm.spec.axes.shape import steps
from looplm.util.errors import LooplmError


class InnerLoop(nn.Module):
    def __init__(self, model: ModelSpec, spec: axes.InnerLoop) -> None:
        super().__init__()
        self.spec = spec
        self.carry: CarryModule = spec.carry.build(model)
        self.inner = nn.ModuleList(InnerLoop(model, each) for each in spec.inner)
        self.steps = list(steps(spec.span, spec.inner))


class Stage(nn.Module):
    def __init__(self, model: ModelSpec, spec: StageSpec, final_norm: Part | None) -> None:
        super().__init__()
        self.spec = spec
        self.input_width = model.width
        self.carry: CarryModule = spec.carry.build(model)
        self.blocks = nn.ModuleList(self.block(model, index) for index in range(len(spec.blocks)))
        self.inner = nn.ModuleList(InnerLoop(model, each) for each in spec.inner)
        self.steps = list(steps(range(len(spec.blocks)), spec.inner))
        self.halting: HaltingModule = spec.halting.build(model)
        norms_output = isinstance(spec.carry, axes.RandomStateCarry) and spec.carry.norm_output
        self.output_norm = final_norm if norms_output else None

    def block(self, model: ModelSpec, index: int) -> Block:
        return Block(model, self.spec, self.spec.blocks[index])

    def begin(self, x: Tensor, noise: Tensor, rows: Rows) -> State:
        carried = self.carry.begin(x, noise, rows)
        halting = self.halting.begin(x, rows)
        both = carried.keys() & halting.keys()
        if both:
            raise LooplmError(f"the carry and the halting rule both call an entry of the state '{min(both)}'")
        rule = self.spec.halting
        if rule.can_exit and not rule.reads_logits and not rule.judges_grid and "stop" not in halting:
            raise LooplmError(f"halting '{rule.kind}' must begin the state with an entry 'stop'")
        return carried | halting

    def forward(self, state: State, rows: Rows) -> State:
        hidden = self.spec.conditioning.mark(self.carry.enter(state, rows), rows)
        if rows.for_active:
            hidden, state = rows.for_active(self.through_blocks, hidden, state, rows)
        else:
            hidden, state = self.through_blocks(hidden, state, rows)
        carried = _updated(state, self.carry.update(state, hidden, rows))
        return _updated(carried, self.halting.update(state, carried["hidden"], rows))

    def finish(self, state: State, rows: Rows) -> Tensor:
        """What the next stage sees if the rows leave with this state."""
        x = self.carry.finish(self.halting.readout(state), rows)
        return self.output_norm(x, rows) if self.output_norm else x

    def through_blocks(self, hidden: Tensor, state: State, rows: Rows) -> tuple[Tensor, State]:
        return self._run(self, hidden, state, rows, itertools.count())

    def _run(
        self, body: Stage | InnerLoop, hidden: Tensor, state: State, rows: Rows, visits: Iterator[int]
    ) -> tuple[Tensor, State]:
        """Once through the blocks and inner loops of `body`."""
        inner = iter(body.inner)
        for step in body.steps:
            if isinstance(step, int):
                hidden = self.blocks[step](hidden, replace(rows, visit=next(visits)))
                if rows.outputs is not None:
                    rows.outputs.append(hidden)
            else:
                hidden, state = self._repeat(cast(InnerLoop, next(inner)), hidden, state, rows, visits)
        return hidden, state

    def _repeat(
        self, loop: InnerLoop, x: Tensor, outer: State, rows: Rows, visits: Iterator[int]
    ) -> tuple[Tensor, State]:
        """The entries that an inner carry begins are its own. It may change the others, which outlast its loop."""
        own = loop.carry.begin(x, x, rows)
        state = outer | own
        untracked = loop.spec.loops - loop.spec.tracked_loops
        for index in range(loop.spec.loops):
            with torch.no_grad() if index < untracked else nullcontext():
                hidden, state = self._run(loop, loop.carry.enter(state, rows), state, rows, visits)
                state = _updated(state, loop.carry.update(state, hidden, rows))
        lasting = {name: value if name in own else state[name] for name, value in outer.items()}
        return loop.carry.finish(state["hidden"], rows), lasting


def _updated(state: State, changes: State) -> State:
    unknown = changes.keys() - state.keys()
    if unknown:
        raise LooplmError(f"a loop updates the entry '{min(unknown)}' of the state, which `begin` did not make")
    return state | changes
