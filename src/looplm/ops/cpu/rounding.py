"""Rounds a panel's weights, [input, output], to integer levels. Every loop over outputs becomes one vector operation.

Each group is first mixed by a Hadamard matrix, as the inputs will be. That leaves their products as they were, and
spreads an outlier over its group, whose scale it would otherwise set alone.

Calibrated rounding is GPTQ within blocks of inputs: the weights not yet rounded make up for each one's error, as far as
their inputs move with its own.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic
lazy import torch
lazy from torch import Tensor

from looplm.ops.cpu.emit import F32, I64, Emitter, vector
from looplm.ops.cpu.kernel import Floats, helper
from looplm.ops.cpu.scalar import ahead, f32, narrow, on_stack, widen
from looplm.ops.cpu.target import LANES

PANEL = 2 * LANES
GROUP = 32  # inputs that share a scale
SPANS = (1, 2, 4, 8, 16)  # of the butterflies that mix a group
BLOCK = 128  # inputs that are calibrated together
_DAMPING = 0.01
_TRIALS = 12  # of a group's scale


def moments_shape(inputs: int) -> tuple[int, int, int]:
    return -(-inputs // BLOCK), BLOCK, BLOCK


class Plan(NamedTuple):
    """How to round each block of a matrix's inputs."""

    order: np.ndarray  # [block, turn]: the input whose turn it is. A group's inputs stay together.
    feedback: np.ndarray  # [block, turn, turn]: on the diagonal an error's cost, and right of it each later one's share

    @classmethod
    def of(cls, moments: Tensor) -> Plan:
        """From the sum of x x^T over the rows that the matrix has seen: [block, BLOCK, BLOCK]."""
        mixer = torch.eye(BLOCK // GROUP)
        for _ in SPANS:
            mixer = torch.kron(mixer, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
        moments = mixer @ moments @ mixer
        sizes = moments.diagonal(dim1=1, dim2=2)
        # The largest inputs go first, while the most weights are left to make up for them.
        ranked, within = sizes.unflatten(1, (-1, GROUP)).sort(descending=True, stable=True)
        groups = ranked[..., :1].argsort(dim=1, descending=True, stable=True)
        order = (within.take_along_dim(groups, 1) + GROUP * groups).flatten(1)
        backwards = order.flip(1)
        usual = sizes.mean(1)[:, None, None]
        moments = moments.take_along_dim(backwards[:, :, None], 1).take_along_dim(backwards[:, None], 2)
        lower = torch.linalg.cholesky(moments / usual.where(usual > 0, 1) + _DAMPING * torch.eye(BLOCK))
        factor = torch.linalg.solve_triangular(lower, torch.eye(BLOCK), upper=False).flip(1, 2)  # of the inverse
        own = factor.diagonal(dim1=1, dim2=2)
        feedback = (factor / own[:, :, None]).triu(1) + (own**-2).diag_embed()
        return cls(order.contiguous().numpy(), feedback.contiguous().numpy())


@intrinsic
def _add_multiple(_: Any, target: Any, source: Any, factor: Any) -> Any:
    """target += factor * source, for each output. LLVM leaves that loop scalar."""

    def emit(_context: Any, b: Any, _signature: Any, args: Any) -> None:
        e = Emitter(b)
        floats = vector(F32, PANEL)
        to, terms = (b.ptrtoint(x, I64) for x in args[:2])
        e.store(e.math("fmuladd", e.load(floats, terms), e.splat(args[2], PANEL), e.load(floats, to)), to)

    return types.void(target, source, types.float32), emit


@helper
def mix(values: Floats) -> None:
    """Halved at each step, since the inputs are not."""
    high = on_stack(PANEL, np.float32)
    for span in SPANS:
        for i in range(GROUP):
            if not i & span:
                for output in range(PANEL):
                    high[output] = f32(0.5) * values[(i + span) * PANEL + output]
                for output in range(PANEL):
                    values[(i + span) * PANEL + output] = f32(0.5) * values[i * PANEL + output] - high[output]
                for output in range(PANEL):
                    values[i * PANEL + output] = f32(0.5) * values[i * PANEL + output] + high[output]


@helper
def _level(steps: Any, bits: int) -> Any:
    lowest = f32(-(1 << (bits - 1)))
    level = np.rint(steps)
    level = level if level > lowest else lowest
    return level if level < -lowest - f32(1) else -lowest - f32(1)


@helper
def _inverse(scale: Any) -> Any:
    return f32(1) / scale if abs(scale) > f32(1e-37) else f32(0)


@helper
def _search_scales(values: Floats, scales: Floats, bits: int, costs: Floats, stride: int) -> None:
    """The bfloat16 scales at which a group's errors cost least."""
    extremes = on_stack(PANEL, np.float32)
    tried = on_stack(PANEL, np.float32)
    inverses = on_stack(PANEL, np.float32)
    totals = on_stack(PANEL, np.float32)
    least = on_stack(PANEL, np.float32)
    for output in range(PANEL):
        extremes[output] = 0
    for i in range(GROUP):
        for output in range(PANEL):
            value = values[i * PANEL + output]
            extreme = extremes[output]
            extremes[output] = extreme if abs(value) <= abs(extreme) else value  # a NaN must not be hidden
    for trial in range(_TRIALS):
        # There is one more negative level than positive ones. A signed scale gives it to the weight of largest size.
        reach = f32(-128.4 + 0.6 * trial if bits == 8 else -9.2 + 0.2 * trial)
        for output in range(PANEL):
            tried[output] = widen(narrow(extremes[output] / reach))
            totals[output] = 0
            inverses[output] = _inverse(tried[output])
        for i in range(GROUP):
            cost = costs[i * stride]
            for output in range(PANEL):
                value = values[i * PANEL + output]
                error = value - tried[output] * _level(value * inverses[output], bits)
                totals[output] += cost * error * error
        for output in range(PANEL):
            better = (trial == 0) | (totals[output] < least[output])
            scales[output] = tried[output] if better else scales[output]
            least[output] = totals[output] if better else least[output]


@helper
def round_group(values: Floats, scales: Floats, bits: int) -> None:
    """Replace a group of weights by their levels."""
    cost = on_stack(1, np.float32)
    inverses = on_stack(PANEL, np.float32)
    cost[0] = 1
    _search_scales(values, scales, bits, cost, 0)
    for output in range(PANEL):
        inverses[output] = _inverse(scales[output])
    for i in range(GROUP):
        for output in range(PANEL):
            values[i * PANEL + output] = _level(values[i * PANEL + output] * inverses[output], bits)


@helper
def round_block(values: Floats, scales: Floats, bits: int, feedback: Floats) -> None:
    """Replace a block of weights, in a plan's order, by their levels. `scales` is [group, output]."""
    errors = on_stack(PANEL, np.float32)
    for turn in range(BLOCK):
        own = ahead(scales, turn // GROUP * PANEL)
        shares = ahead(feedback, turn * BLOCK)
        if turn % GROUP == 0:
            _search_scales(ahead(values, turn * PANEL), own, bits, ahead(shares, turn), BLOCK + 1)
        for output in range(PANEL):
            value = values[turn * PANEL + output]
            level = _level(value * _inverse(own[output]), bits)
            values[turn * PANEL + output] = level
            errors[output] = value - level * own[output]
        for later in range(turn + 1, BLOCK):
            _add_multiple(ahead(values, later * PANEL), errors, -shares[later])
