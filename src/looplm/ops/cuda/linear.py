"""A few rows times a matrix, or each expert's rows times its own.

A program computes a tile of ROWS rows and OUTPUTS outputs, walking the inputs INPUTS at a time. Integer weights are
widened as they are read, so memory moves only their packed bytes. For experts, rows are sorted by expert first.
"""

import math

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from looplm.ops import reference
from looplm.ops.cuda.numbers import INTERPRETED, operand
from looplm.ops.cuda.rowwise import swiglu
from looplm.ops.interface import Caps
from looplm.ops.tensor.backend import FLOATS, Matrix

GROUP = tl.constexpr(32)  # inputs that share a scale
ROWS = tl.constexpr(16)  # of a tile
INPUTS = tl.constexpr(128)
_SHARED_BYTES = 72 << 10  # for loads in flight; every card since Ampere gives a program 99 KiB
_FILLED_AT_ONCE = 1 << 24  # weights; rounding makes several float32 copies


class TiledMatrix(Matrix):
    """[outputs, inputs], with the inputs padded to whole tiles. An int4 byte holds two neighbours, each plus 8."""

    scales: Tensor

    @property
    def inputs(self) -> int:
        return triton.cdiv(self.shape[-1], INPUTS.value) * INPUTS.value

    @property
    def size(self) -> int:
        weights = math.prod(self.shape[:-1]) * self.inputs
        scale_bytes = 2 * weights // GROUP.value if self.bits <= 8 else 0
        return weights * self.bits // 8 + scale_bytes

    def fill(self, weight: Tensor) -> None:
        parts = weight.detach().flatten(0, -2).split(max(1, _FILLED_AT_ONCE // self.inputs))
        packed = [self._packed(F.pad(part.to(self.device), (0, self.inputs - self.shape[-1]))) for part in parts]
        self.values, self.scales = (torch.cat(each) for each in zip(*packed, strict=True))

    def _packed(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        if self.bits > 8:
            return weight.to(FLOATS[self.bits]), weight.new_zeros(1, dtype=torch.bfloat16)
        levels, scales = (x.flatten(1) for x in reference.levels_and_scales(weight, self.bits, GROUP.value))
        if self.bits == 8:
            return levels.to(torch.int8), scales
        return (levels[:, 0::2] + 8 + 16 * (levels[:, 1::2] + 8)).to(torch.uint8), scales


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    out: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    starts: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    PADDED: tl.constexpr,
    BITS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUPED: tl.constexpr,
) -> None:
    matrix = tl.program_id(2)
    first = tl.program_id(0) * ROWS
    end = rows
    if GROUPED:
        first = first + tl.load(starts + matrix)
        end = tl.load(starts + matrix + 1)
    if first < end:
        row = first + tl.arange(0, ROWS)
        column = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
        line = (matrix.to(tl.int64) * N + tl.minimum(column, N - 1))[:, None]
        total = tl.zeros((ROWS, OUTPUTS), tl.float32)
        for tile in range(PADDED // INPUTS):
            channel = (tl.arange(0, INPUTS) + tile * INPUTS)[None, :]
            inputs = tl.load(x + row[:, None] * x_stride + channel, (row[:, None] < end) & (channel < K), 0.0)
            if BITS == 4:
                first_pair = values + line * (PADDED // 2) + tile * (INPUTS // 2)
                pairs = tl.load(first_pair + tl.arange(0, INPUTS // 2)[None, :])
                weights = tl.interleave(pairs & 15, pairs >> 4).to(tl.float32) - 8
            else:
                weights = tl.load(values + line * PADDED + channel)
            if BITS <= 8:
                group = tl.arange(0, INPUTS // GROUP)[None, :] + tile * (INPUTS // GROUP)
                scale = tl.load(scales + line * (PADDED // GROUP) + group).to(tl.float32)
                grouped = tl.reshape(weights.to(tl.float32), (OUTPUTS, INPUTS // GROUP, GROUP))
                weights = tl.reshape(grouped * scale[:, :, None], (OUTPUTS, INPUTS))
            total = tl.dot(operand(inputs, BITS == 32), tl.trans(operand(weights, BITS == 32)), total, "ieee")
        inside = (row[:, None] < end) & (column[None, :] < N)
        if residual is not None:
            total += tl.load(residual + row[:, None] * residual_stride + column[None, :], inside, 0.0)
        tl.store(out + row[:, None] * N + column[None, :], total, inside)


def _tile_outputs(outputs: int) -> int:
    """Narrow tiles keep every multiprocessor busy on a small matrix."""
    if INTERPRETED:  # which pays by the tile
        return 128
    if outputs <= 4096:
        return 16
    return 32 if outputs <= 16384 else 64


def linear(
    x: Tensor, weight: TiledMatrix, starts: Tensor | None = None, most_rows: int = 0, residual: Tensor | None = None
) -> Tensor:
    """With `starts`, rows starts[e] to starts[e + 1], `most_rows` at most, go to expert e."""
    outputs, inputs = weight.shape[-2:]
    out = x.new_empty(len(x), outputs)
    width = _tile_outputs(outputs)
    grid = triton.cdiv(most_rows or len(x), ROWS.value), triton.cdiv(outputs, width), math.prod(weight.shape[:-2])
    shape = outputs, inputs, weight.inputs, weight.bits, width, starts is not None
    # Memory answers after most of a microsecond, so a program that is alone on its multiprocessor loads far ahead.
    stage_bytes = INPUTS.value * (4 * ROWS.value + width * weight.bits // 8)
    stages = 3 if outputs > 4096 else 1 + _SHARED_BYTES // stage_bytes
    operands = weight.values, weight.scales, residual, 0 if residual is None else residual.stride(0)
    _multiply[grid](out, x, x.stride(0), len(x), starts, *operands, *shape, num_stages=stages)
    return out


def experts(
    x: Tensor,
    scores: Tensor,
    gate_up: TiledMatrix,
    down: TiledMatrix,
    top_k: int,
    renormalize: bool,
    ranking: Tensor | None = None,
    caps: Caps | None = None,
) -> Tensor:
    """No shape here depends on the routing, so a graph can hold it."""
    weights, chosen = reference.route(scores, top_k, renormalize, ranking)
    ranked, order = chosen.flatten().sort(stable=True)
    starts = torch.searchsorted(ranked, torch.arange(scores.shape[1] + 1, device=x.device), out_int32=True)
    projected = linear(x[order // top_k], gate_up, starts, len(x))
    hidden = reference.swiglu(projected, caps) if caps else swiglu(projected)
    outputs = linear(hidden, down, starts, len(x))
    weighted = torch.empty_like(outputs).index_copy_(0, order, outputs).view(len(x), top_k, -1) * weights.unsqueeze(2)
    return sum(weighted.unbind(1)[1:], weighted[:, 0])  # in a fixed order, which `Tensor.sum` does not promise
