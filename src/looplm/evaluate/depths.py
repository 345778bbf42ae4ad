"""Scores tokens at several depths in one forward pass, since a depth's loops are the first loops of a deeper one."""

from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from looplm.data import NO_LOSS
from looplm.model.forward import Run
from looplm.model.network import Network
from looplm.model.rows import State
from looplm.ops import reference

_LOGITS_AT_ONCE = 1 << 20  # small enough to stay in cache for the softmax
_FEWEST_ROWS = 256  # for each reading of a large head


class Scored(NamedTuple):
    losses: Tensor  # of each target, row by row
    loops: int  # summed over the targets
    seconds: float  # that this depth would take alone


@torch.inference_mode()
def score_depths(network: Network, ids: Tensor, targets: Tensor, depths: Sequence[int], seed: int) -> list[Scored]:
    """Padding goes on the right, with NO_LOSS as its target."""
    spec = network.spec
    if len(depths) > 1 and (spec.shape.order == "sequence" or spec.halting.reads_logits):
        return [score_depths(network, ids, targets, [depth], seed)[0] for depth in depths]
    run = _ScoringRun(network, ids, targets, depths)
    x = network.embed(ids, run.rows[0])
    x, logits = run.through_loops(x, network._noise(x, run.rows[0].position, seed))
    last = run.score(x, logits)  # also that of every depth which no token reached
    return [run.scored.get(depth, last) for depth in depths]


class _ScoringRun(Run):
    def __init__(self, network: Network, ids: Tensor, targets: Tensor, depths: Sequence[int]) -> None:
        self._start = perf_counter()
        super().__init__(network, ids, None, max(depths), None, False)
        if network.embedding.dtype == torch.float32 and ids.is_cpu and torch.backends.mkldnn.is_available():
            self.rows = [
                replace(rows, ops=SimpleNamespace(**vars(reference) | {"linear": _linear})) for rows in self.rows
            ]
        self._wanted, self._early = targets != NO_LOSS, set(depths) - {max(depths)}
        self._targets = targets[self._wanted]
        self.scored: dict[int, Scored] = {}

    def observe(self, index: int, state: State, loop: int) -> None:
        if loop + 1 in self._early:
            int(self.depths[0, 0])  # waits for a GPU, whose loops so far belong to the deeper runs too
            paused = perf_counter()
            self.scored[loop + 1] = self.score(self.stages[index].finish(state, self.rows[index]))
            self._start += perf_counter() - paused  # a deeper run would not have stopped here

    def score(self, x: Tensor, logits: Tensor | None = None) -> Scored:
        if logits is None:
            rows = max(_FEWEST_ROWS, _LOGITS_AT_ONCE // self.network.spec.vocab_size)
            parts = zip(self.to_head(self.coda, x)[self._wanted].split(rows), self._targets.split(rows), strict=True)
            losses = torch.cat([_losses(self.network.head(x, self.rows[-1]), targets) for x, targets in parts])
        else:
            losses = _losses(logits[self._wanted], self._targets)
        return Scored(losses.cpu(), int(self.depths[self._wanted].sum()), perf_counter() - self._start)


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    """oneDNN's product, as torch.compile calls it. F.linear gives float32 to MKL, which has half the speed on AMD."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def _losses(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), targets, reduction="none")
