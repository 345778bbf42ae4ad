"""The model's forward pass as training runs it: truncated, recomputed, and stopping short of the head."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from looplm.model.forward import Readout, Run, Visit
from looplm.model.network import Network
from looplm.model.noise import position_key, state_noise
from looplm.model.packed_memory import Entries
from looplm.model.rows import State
from looplm.spec.costs import SHORT_CONTEXT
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
    edge = math.erf(3 / math.sqrt(2))
    generator = torch.Generator(like.device).manual_seed(key)
    return torch.empty_like(like).uniform_(-edge, edge, generator=generator).erfinv_().mul_(math.sqrt(2))


@dataclass(frozen=True)
class Unrolling:
    loops: int
    backprop_loops: int | None = None  # gradients pass through only this many of the last loops
    recompute: bool = False
    compiled: bool = False
    skip: bool = True  # tokens that have left, rather than mask them. The loss and the gradients are the same


class Unrolled(Run):
    """What an objective sees: `states` has those of the loops that take gradients, which follow `untracked` others."""

    def __init__(
        self,
        network: Network,
        ids: Tensor,
        positions: Tensor | None,
        real: Tensor | None,
        how: Unrolling,
        prompt: Tensor | None = None,
    ) -> None:
        halting = network.spec.halting
        threshold = halting.never_threshold if halting.training_free else None
        super().__init__(
            network, ids, None, how.loops, threshold, positions=positions, ops=training_ops(), prompt=prompt
        )
        self.how = how
        self.rule = None
        self.lockstep = True
        self.skips = how.skip and not network.spec.in_place
        # Padding is a document, so it needs no mask.
        self.rows = replace(self.rows, real=real)
        self.untracked = max(0, how.loops - (how.backprop_loops or how.loops))
        self.layer_loops = network.spec.shape.order == "sequence"
        self.states: list[State] = []
        tiled = how.compiled and self.layout.both_ways is None  # a tile skips the keys after it
        if ids.is_cpu and ids.shape[1] <= (SHORT_CONTEXT if tiled else WIDENED_CONTEXT):
            kernel = short_attention if tiled else widened_attention
            self.attend = partial(kernel, causal=False) if network.spec.in_place else kernel

    def exit_as_in_inference(self, threshold: float | None) -> None:
        self.cutoff = self.network.spec.cutoff(threshold)
        self.rule = self.network.logit_rule
        self.rows = replace(self.rows, cutoff=self.cutoff)

    def embed(self) -> Tensor:
        return super().embed().float()  # the residual stream stays float32

    def start(self, seed: int, first_row: int) -> Iterator[Readout]:
        """A random state is keyed by the row, so that it does not depend on batching."""
        x = self.embed()
        std = self.network.spec.state_std
        if not std:
            return self.readouts(x, x.new_zeros(()).expand_as(x))
        keys = (position_key(seed, first_row + row, -1) for row in range(len(x)))
        return self.readouts(x, std * torch.stack([_row_noise(key, x[0]) for key in keys]))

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

    def all_loops(self, index: int, x: Tensor, noise: Tensor) -> Tensor:
        if not self._recomputes:
            return super().all_loops(index, x, noise)

        def all_visits(x: Tensor) -> tuple[Tensor, list[Tensor]]:
            apart = copy.copy(self)  # the recomputation must leave nothing in this run
            apart.entries = {}
            apart.balance_losses = []
            return Run.all_loops(apart, index, x, noise), apart.balance_losses

        x, losses = _recomputed(all_visits, x)
        self.balance_losses += losses
        return x

    @property
    def _recomputes(self) -> bool:
        return self.how.recompute and torch.is_grad_enabled()
