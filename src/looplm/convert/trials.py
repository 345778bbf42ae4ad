"""Tries windows on some rows of text, without building a model for each.

The source runs once, and its state before every block is kept. A window's first loop ends on one of those states, so a
trial runs only the further loops and the blocks after them.
"""

from dataclasses import replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from looplm.convert.windows import Window
from looplm.data import NO_LOSS, Batch
from looplm.model.forward import Run
from looplm.model.network import Network
from looplm.model.packed_memory import prompt_mask


class Trials:
    def __init__(self, network: Network, batch: Batch, loops: int) -> None:
        """`network` is plain, and has all its blocks in one stage."""
        self._network = network
        self._loops = loops
        batch = Batch._make(None if part is None else part.to(network.embedding.device) for part in batch)
        self._counted = batch.targets != NO_LOSS
        self._targets = batch.targets[self._counted]
        self._real = torch.ones_like(self._counted) if batch.real is None else batch.real
        prompt = prompt_mask(self._counted, batch.positions)
        self._run = Run(network, batch.ids, None, 1, None, positions=batch.positions, prompt=prompt)
        (self._stage,) = self._run.stages
        self._rows = replace(self._run.rows, memory=self._run.memory(self._stage, 0, None, {}))
        self._increases: dict[Window, Tensor] = {}

    @property
    def tokens(self) -> int:
        return int(self._real.sum())

    @property
    def targets(self) -> int:
        return len(self._targets)

    def divergence(self, window: Window) -> float:
        """The mean KL(source || looped). It needs no targets, and is far steadier on few tokens than a loss is."""
        logs = self._logits(self._looped(window), self._real).log_softmax(-1)
        divergence = F.kl_div(logs, self._source_logs, reduction="batchmean", log_target=True)
        return float(divergence.clamp(min=0).nan_to_num(torch.inf, torch.inf))

    def increases(self, window: Window) -> Tensor:
        """How far the loss of each target rises."""
        if window not in self._increases:
            self._increases[window] = (self._losses(self._looped(window)) - self._source_losses).cpu()
        return self._increases[window]

    @cached_property
    def _states(self) -> list[Tensor]:
        """The source's, before each block and after the last."""
        states = [self._run.embed().float()]
        for block in range(len(self._stage.blocks)):
            states.append(self._through(states[-1], block, block + 1))
        return states

    @cached_property
    def _source_logs(self) -> Tensor:
        return self._logits(self._states[-1], self._real).log_softmax(-1)

    @cached_property
    def _source_losses(self) -> Tensor:
        return self._losses(self._states[-1])

    def _looped(self, window: Window) -> Tensor:
        """The state after the last block."""
        carry = window.carry(self._loops).build(self._network.spec)
        x = carry.leave({"hidden": self._states[window.start]}, self._states[window.end], self._rows)
        for _ in range(1, self._loops):
            x = carry.leave({"hidden": x}, self._through(x, window.start, window.end), self._rows)
        return self._through(x, window.end, len(self._stage.blocks))

    def _through(self, x: Tensor, start: int, end: int) -> Tensor:
        for index in range(start, end):
            x = self._stage.blocks[index](x, replace(self._rows, visit=index))
        return x

    def _logits(self, state: Tensor, wanted: Tensor) -> Tensor:
        return self._network.logits(state[wanted], self._rows).float()

    def _losses(self, state: Tensor) -> Tensor:
        return F.cross_entropy(self._logits(state, self._counted), self._targets, reduction="none")
