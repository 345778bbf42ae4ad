"""The forward pass over whole sequences."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, cast

import torch
from torch import Tensor

from looplm.model.packed_memory import Attend, Entries, Layout, PackedMemory
from looplm.model.rows import Memory, Rows, State
from looplm.model.stage import Stage
from looplm.ops import reference

if TYPE_CHECKING:
    from looplm.model.network import Network


@dataclass
class Output:
    logits: Tensor  # [batch, position, vocab], float32
    loops: Tensor  # [batch, position]: how many each token ran
    exit_weights: Tensor | None  # [batch, position, loop], summing to 1, for gates and ACT
    balance_loss: Tensor | None  # the experts' mean over all visits and sequences
    states: list[State]  # the last looped stage's state after each loop, if asked for


class Visit(NamedTuple):
    state: State
    entries: Entries
    balance_losses: list[Tensor]


class Run:
    """One call of the forward pass. Every row runs each loop, and a mask keeps the state of those that have left."""

    def __init__(
        self,
        network: Network,
        ids: Tensor,
        mask: Tensor | None,
        loops: int,
        threshold: float | None,
        keep_states: bool,
        positions: Tensor | None = None,
    ) -> None:
        self.network, self.loops, self.keep_states = network, loops, keep_states
        self.stages = [stage for stage in network.stages if isinstance(stage, Stage)]
        self.real = None if mask is None else mask.bool()
        everything = torch.arange(ids.shape[1], device=ids.device)
        if positions is not None:
            self.layout = Layout(positions, self.real, (positions == 0).cumsum(1))
        else:
            self.layout = Layout(everything if self.real is None else (self.real.cumsum(1) - 1).clamp(min=0), self.real)
        self.cutoff, self.rule = network.spec.cutoff(threshold), network.logit_rule
        if threshold is None and network.training and any(s.halting.averages_in_training for s in self.stages):
            self.cutoff = math.inf
        self.lockstep = network.training  # whether to run empty loops, as ranks must to make the same calls
        self.attend: Attend = reference.attend
        outside = cast(Memory, None)  # nothing crosses positions except in a visit
        shared = Rows(reference, outside, self.layout.position, everything[0], loops, self.cutoff, real=self.real)
        self.rows = [shared] * len(self.stages)
        self.entries: dict[int, Entries] = {}  # by stage
        self.depths = torch.zeros_like(ids, dtype=torch.long)
        self.balance_losses: list[Tensor] = []
        self.masses: list[Tensor] = []
        self.states: list[State] = []

    def memory(self, stage: Stage, loop: int, active: Tensor | None, earlier: Entries) -> PackedMemory:
        return PackedMemory(stage.spec, self.layout, loop, active, earlier, self.cutoff != math.inf, self.attend)

    def compute(self, index: int, state: State, loop: int, active: Tensor | None, earlier: Entries) -> Visit:
        """A visit, which changes nothing in the run."""
        stage, rows, losses = self.stages[index], self.rows[index], list[Tensor]()
        memory = self.memory(stage, loop, active, earlier)
        fresh = stage(state, replace(rows, memory=memory, loop=rows.loop + loop, balance_losses=losses))
        return Visit(fresh, memory.entries, losses)

    def visit(self, index: int, state: State, loop: int, active: Tensor | None) -> State:
        earlier = self.entries.get(index, {}) if loop else {}
        fresh, self.entries[index], losses = self.compute(index, state, loop, active, earlier)
        self.balance_losses += losses
        return fresh

    def once(self, index: int, x: Tensor, loop: int = 0, active: Tensor | None = None) -> Tensor:
        """A stage that does not loop by itself."""
        return self.visit(index, {"hidden": x}, loop, self.real if active is None else active)["hidden"]

    def to_head(self, first: int, x: Tensor, loop: int = 0, active: Tensor | None = None) -> Tensor:
        """What the head sees, from the input of the stages that follow the loop."""
        for index in range(first, len(self.stages)):
            x = self.once(index, x, loop, active)
        return self.network.normed(x, self.rows[-1])

    def read(self, first: int, x: Tensor, loop: int = 0, active: Tensor | None = None) -> Tensor:
        """Logits, from the input of the stages that follow the loop."""
        return self.network.head(self.to_head(first, x, loop, active), self.rows[-1]).float()

    @property
    def coda(self) -> int:
        """The index of the stage after the loop, if there is one."""
        return len(self.stages) - bool(self.network.spec.shape.coda)

    def through_loops(self, x: Tensor, noise: Tensor) -> tuple[Tensor, Tensor | None]:
        logits = None
        for index, stage in enumerate(self.stages[: self.coda]):
            if stage.spec.looped:
                x, logits = self.looping(index, x, noise)
            else:
                x = self.once(index, x)
        return x, logits

    def through_stages(self, x: Tensor, noise: Tensor) -> Output:
        x, logits = self.through_loops(x, noise)
        logits = self.read(self.coda, x) if logits is None else logits
        balance = torch.stack(self.balance_losses).mean() if self.balance_losses else None
        return Output(logits, self.depths, self.exit_weights(), balance, self.states)

    def looping(self, index: int, x: Tensor, noise: Tensor) -> tuple[Tensor, Tensor | None]:
        """A looped stage's output, and the logits if its halting rule has read them on the way."""
        stage, rows, rule = self.stages[index], self.rows[index], self.rule
        state, active, logits, memo = stage.begin(x, noise, rows), self.real, None, None
        self.depths, self.states = torch.zeros_like(self.depths), []
        for loop in range(self.loops):
            fresh = self.visit(index, state, loop, active)
            state = {name: _keep(value, state[name], active) for name, value in fresh.items()}
            self.depths += 1 if active is None else active
            self.masses += [state["mass"]] if "mass" in state else []
            self.observe(index, state, loop)
            if rule:
                latest = self.read(index + 1, stage.finish(state, rows), loop, active)
                logits = latest if logits is None else _keep(latest, logits, active)
                stop, memo = rule(latest.detach(), memo, self.cutoff)
            elif "stop" in state and self.cutoff != math.inf:
                stop = state["stop"].squeeze(-1).bool()
            else:
                continue
            active = ~stop if active is None else active & ~stop
            if not self.lockstep and not active.any():
                break
        return stage.finish(state, rows), logits

    def observe(self, index: int, state: State, loop: int) -> None:
        """Called with the state after each loop."""
        self.states += [state] if self.keep_states else []

    def exit_weights(self) -> Tensor | None:
        if not self.masses:
            return None
        masses = torch.cat(self.masses + self.masses[-1:] * (self.loops - len(self.masses)), -1)
        last = torch.arange(1, self.loops + 1, device=masses.device) >= self.depths.unsqueeze(-1)
        return masses.masked_fill(last, 1).diff(dim=-1, prepend=torch.zeros_like(masses[..., :1]))


def _keep(new: Tensor, old: Tensor, active: Tensor | None) -> Tensor:
    return new if active is None or new is old else new.where(active.unsqueeze(-1), old)
