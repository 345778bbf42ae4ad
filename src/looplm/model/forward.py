"""The one forward pass over whole sequences.

A `Run` takes all positions through each loop together, and a mask keeps the state of those that have left. A depth's
loops are the first loops of a deeper one, so after each it yields a `Readout`: what the model gives if it ends there.
Inference, training, evaluation and inspection all read those. A readout runs the coda and the head only when asked.
"""

import functools
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from looplm.model.packed_memory import Attend, Entries, Layout, PackedMemory
from looplm.model.rows import Memory, Rows, State
from looplm.model.skipping import SkippingMemory, places_to_run
from looplm.model.stage import Stage
from looplm.ops import reference
from looplm.ops.interface import Ops

if TYPE_CHECKING:
    from looplm.model.network import Network


@dataclass
class Output:
    logits: Tensor  # [batch, position, vocab], float32
    loops: Tensor  # [batch, position]: how many each token ran
    exit_weights: Tensor | None  # [batch, position, loop], summing to 1, for gates and ACT
    balance_loss: Tensor | None  # the experts' mean over all visits and sequences
    states: list[State]  # the last looped stage's state after each loop, if asked for


@dataclass(eq=False)
class Readout:
    """The model's result if the loop ends after `depth` loops."""

    run: Run
    stage: int
    depth: int
    state: State
    loops: Tensor  # [batch, position]: how many of them each token ran

    @functools.cached_property
    def stream(self) -> Tensor:
        """The looped stage's output."""
        return self.run.stages[self.stage].finish(self.state, self.run.rows)

    @functools.cached_property
    def hidden(self) -> Tensor:
        """What the head sees, [batch, position, width]."""
        return self.run.to_head(self.run.coda, self.stream)

    def logits(self) -> Tensor:
        """[batch, position, vocab], in float32. They are large, so they are not kept."""
        return self.run.head(self.hidden).float()


class Visit(NamedTuple):
    """What one pass through a stage gives."""

    state: State
    entries: Entries
    balance_losses: list[Tensor]


class Run:
    """One call. Training and replaying override how a pass is computed, and when a token leaves."""

    def __init__(
        self,
        network: Network,
        ids: Tensor,
        mask: Tensor | None,
        loops: int,
        threshold: float | None,
        positions: Tensor | None = None,
        ops: Ops = reference,
        prompt: Tensor | None = None,
    ) -> None:
        spec = network.spec
        self.network = network
        self.ids = F.pad(ids, (spec.scratch, 0))  # results leave those positions out again
        self.loops = loops
        self.stages = [stage for stage in network.stages if isinstance(stage, Stage)]
        self.coda = len(self.stages) - bool(spec.shape.coda)  # the index after the last looped stage
        self.real = None if mask is None else mask.bool()
        self.layout = _layout(
            self.ids, self.real, positions, prompt.bool() if spec.prefix_lm and prompt is not None else None
        )
        self.rule = network.logit_rule
        self.cutoff = spec.cutoff(threshold)
        if threshold is None and network.training and spec.halting.predicts_at_every_loop:
            self.cutoff = math.inf
        self.lockstep = network.training  # whether to run empty loops, as ranks must to make the same calls
        self.skips = False  # whether the blocks pass over the tokens that have left, or run them to no effect
        self.attend: Attend = reference.attend_to_all if spec.in_place else reference.attend
        outside = cast(Memory, None)  # nothing crosses positions except in a visit
        first_loop = ids.new_zeros((), dtype=torch.long)
        self.rows = Rows(ops, outside, self.layout.position, first_loop, loops, self.cutoff, real=self.real)
        self.entries: dict[int, Entries] = {}  # by stage
        self.depths = torch.zeros_like(ids, dtype=torch.long)  # the loops that each token has run
        self.balance_losses: list[Tensor] = []
        self.masses: list[Tensor] = []
        self._memo: Tensor | None = None  # of the logit rule

    def embed(self) -> Tensor:
        return self.network.embed(self.ids.long(), self.rows)

    def readouts(self, x: Tensor, noise: Tensor) -> Iterator[Readout]:
        """From the embedding: one after each loop of the last looped stage, until every token has left."""
        for index in range(self.coda - 1):
            x = self.all_loops(index, x, noise) if self.stages[index].spec.looped else self.once(index, x)
        return self.each_loop(self.coda - 1, x, noise)

    def last_readout(self, x: Tensor, noise: Tensor) -> Readout:
        return _last(self.readouts(x, noise))

    def all_loops(self, index: int, x: Tensor, noise: Tensor) -> Tensor:
        """In sequence order, a looped stage before the last."""
        return _last(self.each_loop(index, x, noise)).stream

    def begin(self, index: int, x: Tensor, noise: Tensor) -> State:
        return self.stages[index].begin(x, noise, self.rows)

    def each_loop(self, index: int, x: Tensor, noise: Tensor) -> Iterator[Readout]:
        state = self.begin(index, x, noise)
        active = self.real
        hidden = None
        self.depths = torch.zeros_like(self.depths)
        for loop in range(self.loops):
            fresh = self.visit(index, state, loop, active)
            state = {name: _keep(value, state[name], active) for name, value in fresh.items()}
            self.depths = self.depths + (1 if active is None else active)
            if "mass" in state:
                self.masses.append(state["mass"])
            readout = Readout(self, index, loop + 1, state, self.depths)
            if self.rule:  # the coda then runs after every loop, and has a cache for each
                latest = self.to_head(self.coda, readout.stream, loop, active)
                hidden = latest if hidden is None else _keep(latest, hidden, active)
                readout.hidden = hidden
            yield readout
            may_leave = self.rule or (self.cutoff != math.inf and not self.network.spec.halting.reads_logits)
            is_due = readout.depth % self.network.spec.halting.loops_between_exits == 0
            if may_leave and is_due and readout.depth < self.loops:
                staying = ~self.leaving(readout)
                active = staying if active is None else active & staying
                if not self.lockstep and not active.any():
                    return

    def leaving(self, readout: Readout) -> Tensor:
        """[batch, position]: whether the halting rule ends each token's loop here."""
        if self.rule:
            stop, self._memo = self.rule(readout.logits().detach(), self._memo, self.cutoff)
        else:
            stop = self.stages[readout.stage].halting.leaving(readout.state, self.cutoff)
        return stop.all(1, keepdim=True) if self.network.spec.in_place else stop  # a grid leaves as a whole

    def to_head(self, first: int, x: Tensor, loop: int = 0, active: Tensor | None = None) -> Tensor:
        """What the head sees, from the input of the stages that follow the loop."""
        for index in range(first, len(self.stages)):
            x = self.once(index, x, loop, active)
        scratch = self.network.spec.scratch
        return self.network.normed(x[:, scratch:] if scratch else x, self.rows)

    def head(self, hidden: Tensor) -> Tensor:
        return self.network.head(hidden, self.rows)

    def once(self, index: int, x: Tensor, loop: int = 0, active: Tensor | None = None) -> Tensor:
        """A stage that does not loop by itself."""
        stage = self.stages[index]
        state = self.visit(index, stage.begin(x, x, self.rows), loop, self.real if active is None else active)
        return stage.finish(state, self.rows)

    def visit(self, index: int, state: State, loop: int, active: Tensor | None) -> State:
        earlier = self.entries.get(index, {}) if loop else {}
        done = self.compute(index, state, loop, active, earlier)
        self.entries[index] = done.entries
        self.balance_losses += done.balance_losses
        return done.state

    def compute(self, index: int, state: State, loop: int, active: Tensor | None, earlier: Entries) -> Visit:
        """One pass through a stage. It changes nothing in the run, so training can recompute it."""
        stage = self.stages[index]
        memory = self.memory(stage, loop, active, earlier)
        losses: list[Tensor] = []
        rows = replace(self.rows, memory=memory, loop=self.rows.loop + loop, note_balance_loss=losses.append)
        if active is not None:
            rows.for_active = functools.partial(memory.through_blocks, active)
        fresh = stage(state, rows)
        return Visit(fresh, memory.entries, losses)

    def memory(self, stage: Stage, loop: int, active: Tensor | None, earlier: Entries) -> PackedMemory:
        if self.skips and active is not None and active is not self.real:
            places = places_to_run(active)
            if places is not None:
                return SkippingMemory(stage.spec, self.layout, loop, active, earlier, self.attend, places)
        return PackedMemory(stage.spec, self.layout, loop, active, earlier, self.cutoff != math.inf, self.attend)

    def exit_weights(self) -> Tensor | None:
        """[batch, position, loop]. The loop at which a token left takes all the probability that was left."""
        if not self.masses:
            return None
        masses = torch.cat(self.masses + self.masses[-1:] * (self.loops - len(self.masses)), -1)
        last = torch.arange(1, self.loops + 1, device=masses.device) >= self.depths.unsqueeze(-1)
        return masses.masked_fill(last, 1).diff(dim=-1, prepend=torch.zeros_like(masses[..., :1]))


def _layout(ids: Tensor, real: Tensor | None, positions: Tensor | None, both_ways: Tensor | None) -> Layout:
    if positions is not None:
        return Layout(positions, real, (positions == 0).cumsum(1), both_ways)
    if real is not None:
        return Layout((real.cumsum(1) - 1).clamp(min=0), real, both_ways=both_ways)
    return Layout(torch.arange(ids.shape[1], device=ids.device), both_ways=both_ways)


def _last(readouts: Iterator[Readout]) -> Readout:
    return deque(readouts, maxlen=1).pop()


def _keep(new: Tensor, old: Tensor, active: Tensor | None) -> Tensor:
    return new if active is None or new is old else new.where(active.unsqueeze(-1), old)
