"""Scores tokens at several depths, from the readouts of one forward pass."""

from collections.abc import Sequence
from time import perf_counter
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from looplm.data import NO_LOSS
from looplm.model.forward import Readout
from looplm.model.network import Network
from looplm.model.packed_memory import prompt_mask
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
    wanted = targets != NO_LOSS
    readouts = network.readouts(ids, depths, seed=seed, ops=_fastest_ops(network), prompt_mask=prompt_mask(wanted))
    scored = {}
    looping = 0.0
    for depth in sorted(set(depths)):
        if network.spec.shape.order == "sequence":  # each depth is then a pass of its own
            looping = 0.0
        began = perf_counter()
        readout = next(readouts)
        loops = int(readout.loops[wanted].sum())  # waits for a GPU, whose loops so far belong to deeper runs too
        paused = perf_counter()
        looping += paused - began
        losses = _losses(readout, wanted, targets).cpu()
        scored[depth] = Scored(losses, loops, looping + perf_counter() - paused)
    return [scored[depth] for depth in depths]


def _losses(readout: Readout, wanted: Tensor, targets: Tensor) -> Tensor:
    rows = max(_FEWEST_ROWS, _LOGITS_AT_ONCE // readout.run.network.spec.vocab_size)
    parts = zip(readout.hidden[wanted].split(rows), targets[wanted].split(rows), strict=True)
    return torch.cat([F.cross_entropy(readout.run.head(x).float(), part, reduction="none") for x, part in parts])


def _fastest_ops(network: Network) -> Any:
    weights = network.embedding
    if weights.dtype == torch.float32 and weights.is_cpu and torch.backends.mkldnn.is_available():
        return SimpleNamespace(**vars(reference) | {"linear": _linear})
    return reference


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    """oneDNN's product, as torch.compile calls it. F.linear gives float32 to MKL, which has half the speed on AMD."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
