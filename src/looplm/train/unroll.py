"""The model's forward pass as training runs it: truncated, recomputed, and stopping short of the head."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from looplm.model.forward import Run, Visit
from looplm.model.network import Network
from looplm.model.noise import position_key, state_noise
from looplm.model.packed_memory import Entries
from looplm.model.rows import State
from looplm.plan.training import SHORT_CONTEXT
from looplm.spec.axes import FREE_RULES
from looplm.train.attention import WIDENED_CONTEXT, short_attention, widened_attention
from looplm.train.products import training_ops

# Stopping a recomputation early would leave FSDP's hooks half run.
_recomputed: Callable[..., Any] = partial(checkpoint, use_reentrant=False, preserve_rng_state=False, early_stop=False)


def _row_noise(key: int, like: Tensor) -> Tensor:
    """The host would take longer to draw a card's noise than the card takes for the step."""
    if like.is_cuda:
        return device_noise(key, like)
    return torch.from_numpy(state_noise(key, like.numel())).to(like).view_as(like)


def device_noise(key: int, like: Tensor) -> Tensor:
    """The distribution of `state_noise`, by inverting its cumulative one."""
    edge, generator = math.erf(3 / math.sqrt(2)), torch.Generator(like.device).manual_seed(key)
    return torch.empty_like(like).uniform_(-edge, edge, generator=generator).erfinv_().mul_(math.sqrt(2))


@dataclass(frozen=True)
class Unrolling:
    loops: int
    backprop_loops: int | None = None  # gradients pass through only this many of the last loops
    recompute: bool = False
    compiled: bool = False


class Unrolled(Run):
    """`states` has those of the loops that take gradients. `watch` is shown each loop's state, kept or not."""

    def __init__(
        self,
        network: Network,
        ids: Tensor,
        positions: Tensor | None,
        real: Tensor | None,
        how: Unrolling,
        watch: Callable[[Unrolled, State], None] = lambda *_: None,
    ) -> None:
        never = 0 if network.spec.halting.kind in FREE_RULES else None  # those rules are for inference alone
        super().__init__(network, ids, None, how.loops, never, network.training, positions)
        self.ids, self.how, self.watch, self.rule, self.lockstep = ids, how, watch, None, True
        # Padding is a document, so it needs no mask.
        self.rows = [replace(self.rows[0], real=real, ops=training_ops())] * len(self.stages)
        self.untracked = max(0, how.loops - (how.backprop_loops or how.loops))
        self.layer_loops = network.spec.shape.order == "sequence"
        if ids.is_cpu and ids.shape[1] <= (SHORT_CONTEXT if how.compiled else WIDENED_CONTEXT):
            self.attend = short_attention if how.compiled else widened_attention

    def start(self, seed: int, first_row: int) -> Tensor:
        """Run to the end of the loop. A random state is keyed by the row, so that it does not depend on batching."""
        x = self.network.embed(self.ids, self.rows[0]).float()  # the residual stream stays float32
        noise = x.new_zeros(()).expand_as(x)
        if std := self.network.spec.state_std:
            keys = (position_key(seed, first_row + row, -1) for row in range(len(x)))
            noise = std * torch.stack([_row_noise(key, x[0]) for key in keys])
        return self.through_loops(x, noise)[0]

    def readout(self, state: State) -> Tensor:
        """What the head would see if the loop ended in `state`."""
        return self.to_head(self.coda, self.stages[self.coda - 1].finish(state, self.rows[-1]))

    @property
    def halts(self) -> bool:
        """Whether tokens leave the loop, rather than all running to its end."""
        return self.cutoff != math.inf

    def compute(self, index: int, state: State, loop: int, active: Tensor | None, earlier: Entries) -> Visit:
        visit = partial(Run.compute, self, index, state, loop, active, earlier)
        if not self.stages[index].spec.looped:
            return visit()
        if loop < self.untracked:
            with torch.no_grad():  # the stage's input passes through untouched, and so keeps its gradient
                return visit()
        # The last loop's activations are needed at once, so dropping them would not lower the peak.
        return _recomputed(visit) if self._recomputes and not self.layer_loops and loop < self.loops - 1 else visit()

    def looping(self, index: int, x: Tensor, noise: Tensor) -> tuple[Tensor, Tensor | None]:
        if not (self._recomputes and self.layer_loops and index < self.coda - 1):
            return super().looping(index, x, noise)

        def all_visits(x: Tensor) -> tuple[Tensor, list[Tensor]]:
            apart = copy.copy(self)  # the recomputation must leave nothing in this run
            apart.entries, apart.balance_losses = {}, []
            return Run.looping(apart, index, x, noise)[0], apart.balance_losses

        x, losses = _recomputed(all_visits, x)
        self.balance_losses += losses
        return x, None

    @property
    def _recomputes(self) -> bool:
        return self.how.recompute and torch.is_grad_enabled()

    def observe(self, index: int, state: State, loop: int) -> None:
        if index == self.coda - 1:
            self.watch(self, state)
            if loop >= self.untracked:
                super().observe(index, state, loop)
