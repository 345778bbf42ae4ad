"""The forward pass over whole sequences."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from looplm.model.packed_memory import PackedMemory
from looplm.model.rows import Rows, State
from looplm.model.stage import Stage
from looplm.ops import reference

if TYPE_CHECKING:
    from looplm.model.network import Network


@dataclass
class Output:
    logits: Tensor  # [batch, position, vocab], float32
    loops: Tensor  # [batch, position]: how many each token ran
    exit_weights: Tensor | None  # [batch, position, loop], summing to 1, for gates and ACT
    balance_loss: Tensor | None  # the experts' mean over all visits
    states: list[State]  # the last looped stage's state after each loop, if asked for


class Run:
    """One call of the forward pass. Every row runs each loop, and a mask keeps the state of those that have left."""

    def __init__(
        self, network: Network, ids: Tensor, mask: Tensor | None, loops: int, threshold: float | None, keep_states: bool
    ) -> None:
        self.network, self.loops, self.keep_states = network, loops, keep_states
        self.stages = [stage for stage in network.stages if isinstance(stage, Stage)]
        self.real = None if mask is None else mask.bool()
        everything = torch.arange(ids.shape[1], device=ids.device)
        position = everything if self.real is None else (self.real.cumsum(1) - 1).clamp(min=0)
        self.cutoff = network.spec.cutoff(threshold)
        if threshold is None and network.training and any(s.halting.averages_in_training for s in self.stages):
            self.cutoff = math.inf
        self.balance_losses: list[Tensor] = []
        self.memories = [PackedMemory(stage.spec, position, self.real) for stage in self.stages]
        shared = Rows(reference, self.memories[0], position, everything[0], loops, self.cutoff, self.balance_losses)
        self.rows = [replace(shared, memory=memory) for memory in self.memories]
        self.depths = torch.zeros_like(ids, dtype=torch.long)
        self.masses: list[Tensor] = []
        self.states: list[State] = []

    def visit(self, index: int, state: State, loop: int, active: Tensor | None) -> State:
        self.memories[index].loop, self.memories[index].active = loop, active
        return self.stages[index](state, replace(self.rows[index], loop=self.rows[index].loop + loop))

    def once(self, index: int, x: Tensor, loop: int = 0, active: Tensor | None = None) -> Tensor:
        """A stage that does not loop by itself."""
        return self.visit(index, {"hidden": x}, loop, self.real if active is None else active)["hidden"]

    def read(self, first: int, x: Tensor, loop: int = 0, active: Tensor | None = None) -> Tensor:
        """Logits, from the input of the stages that follow the loop."""
        for index in range(first, len(self.stages)):
            x = self.once(index, x, loop, active)
        return self.network.logits(x, self.rows[-1]).float()

    def through_stages(self, x: Tensor, noise: Tensor) -> Output:
        end = len(self.stages) - bool(self.network.spec.shape.coda)
        logits = None
        for index, stage in enumerate(self.stages[:end]):
            if stage.spec.looped:
                x, logits = self.looping(index, x, noise)
            else:
                x = self.once(index, x)
        logits = self.read(end, x) if logits is None else logits
        balance = torch.stack(self.balance_losses).mean() if self.balance_losses else None
        return Output(logits, self.depths, self.exit_weights(), balance, self.states)

    def looping(self, index: int, x: Tensor, noise: Tensor) -> tuple[Tensor, Tensor | None]:
        """A looped stage's output, and the logits if its halting rule has read them on the way."""
        stage, rows, rule = self.stages[index], self.rows[index], self.network.logit_rule
        state, active, logits, memo = stage.begin(x, noise, rows), self.real, None, None
        self.depths, self.states = torch.zeros_like(self.depths), []
        for loop in range(self.loops):
            fresh = self.visit(index, state, loop, active)
            state = {name: _keep(value, state[name], active) for name, value in fresh.items()}
            self.depths += 1 if active is None else active
            self.masses += [state["mass"]] if "mass" in state else []
            self.states += [state] if self.keep_states else []
            if rule:
                latest = self.read(index + 1, stage.finish(state, rows), loop, active)
                logits = latest if logits is None else _keep(latest, logits, active)
                stop, memo = rule(latest.detach(), memo, self.cutoff)
            elif "stop" in state and self.cutoff != math.inf:
                stop = state["stop"].squeeze(-1).bool()
            else:
                continue
            active = ~stop if active is None else active & ~stop
            if not self.network.training and not active.any():  # in training, all ranks must make the same calls
                break
        return stage.finish(state, rows), logits

    def exit_weights(self) -> Tensor | None:
        if not self.masses:
            return None
        masses = torch.cat(self.masses + self.masses[-1:] * (self.loops - len(self.masses)), -1)
        last = torch.arange(1, self.loops + 1, device=masses.device) >= self.depths.unsqueeze(-1)
        return masses.masked_fill(last, 1).diff(dim=-1, prepend=torch.zeros_like(masses[..., :1]))


def _keep(new: Tensor, old: Tensor, active: Tensor | None) -> Tensor:
    return new if active is None or new is old else new.where(active.unsqueeze(-1), old)
