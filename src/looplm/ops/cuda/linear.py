"""A few rows times a matrix, or each expert's rows times its own.

A program computes a tile of ROWS rows and OUTPUTS outputs, walking the inputs INPUTS at a time. Integer weights are
widened as they are read, so memory moves only their packed bytes. For experts, rows are sorted by expert first.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from looplm.ops import reference
from looplm.ops.cuda.numbers import INTERPRETED, operand, silu, store_rounded
from looplm.ops.cuda.overlap import CAPABILITIES, LINE_BYTES, OVERLAPS, let_next_start, prefetch, wait_for_inputs
from looplm.ops.interface import Caps
from looplm.ops.tensor.backend import FLOATS, Matrix

GROUP = tl.constexpr(32)  # inputs that share a scale
_PADDING = 128  # inputs
_PREFETCHED_BYTES = 16 << 20  # of a matrix, which is about a third of Hopper's L2 cache
# Tiles of 64 rows take other instructions. Up to Hopper those sum bfloat16 in the same order as the small ones.
_WIDE_TILES_SUM_ALIKE = all(major <= 9 for major, _ in CAPABILITIES)
_FILLED_AT_ONCE = 1 << 24  # weights; rounding makes several float32 copies


class TiledMatrix(Matrix):
    """[outputs, inputs], with the inputs padded to whole tiles. An int4 byte holds two neighbours, each plus 8."""

    scales: Tensor

    @property
    def inputs(self) -> int:
        return triton.cdiv(self.shape[-1], _PADDING) * _PADDING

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


@triton.jit
def _weights(
    values: tl.tensor,
    scales: tl.tensor,
    line: tl.tensor,
    tile: tl.tensor,
    PADDED: tl.constexpr,
    BITS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """[OUTPUTS, INPUTS], as `tl.dot` takes them."""
    if BITS == 4:
        pairs = tl.load(values + line * (PADDED // 2) + tile * (INPUTS // 2) + tl.arange(0, INPUTS // 2)[None, :])
        weights = tl.interleave(pairs & 15, pairs >> 4).to(tl.int8) - 8
    else:
        weights = tl.load(values + line * PADDED + tile * INPUTS + tl.arange(0, INPUTS)[None, :])
    if BITS <= 8:
        group = tile * (INPUTS // GROUP) + tl.arange(0, INPUTS // GROUP)[None, :]
        scale = operand(tl.load(scales + line * (PADDED // GROUP) + group), False)
        grouped = tl.reshape(operand(weights, False), (OUTPUTS, INPUTS // GROUP, GROUP))
        weights = tl.reshape(grouped * scale[:, :, None], (OUTPUTS, INPUTS))
    return operand(weights, BITS == 32)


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
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    matrix = tl.program_id(2)
    column = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    line = tl.minimum(column, N - 1)
    if GATED:  # each gate beside its value
        line = line // 2 + line % 2 * (N // 2)
    line = (matrix.to(tl.int64) * N + line)[:, None]
    if AHEAD > 0:
        first_byte = values.to(tl.pointer_type(tl.uint8)) + line * (PADDED * BITS // 8)
        prefetch(first_byte + tl.minimum(tl.arange(0, AHEAD) * LINE_BYTES, PADDED * BITS // 8 - 1)[None, :])
    wait_for_inputs()
    let_next_start()  # only now, or every later product would prefetch at once, and crowd out this one's weights
    first = tl.program_id(0) * ROWS
    end = rows
    if starts is not None:
        first = first + tl.load(starts + matrix)
        end = tl.load(starts + matrix + 1)
    if first < end:
        row = (first + tl.arange(0, ROWS))[:, None]
        total = tl.zeros((ROWS, OUTPUTS), tl.float32)
        for tile in range(PADDED // INPUTS):
            channel = (tl.arange(0, INPUTS) + tile * INPUTS)[None, :]
            inputs = operand(tl.load(x + row * x_stride + channel, (row < end) & (channel < K), 0.0), BITS == 32)
            weights = _weights(values, scales, line, tile, PADDED, BITS, OUTPUTS, INPUTS)
            total = tl.dot(inputs, tl.trans(weights), total, "ieee")
        if GATED:
            gate, up = tl.split(tl.reshape(total, (ROWS, OUTPUTS // 2, 2)))
            pair = (tl.program_id(1) * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2))[None, :]
            store_rounded(out + row * (N // 2) + pair, silu(gate) * up, (row < end) & (pair < N // 2))
        else:
            inside = (row < end) & (column[None, :] < N)
            if residual is not None:
                total += tl.load(residual + row * residual_stride + column[None, :], inside, 0.0)
            store_rounded(out + row * N + column[None, :], total, inside)


class Tiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int  # loads in flight


def tiling(rows: int, weight: TiledMatrix, x: Tensor) -> Tiling:
    """The fastest of many that were timed on an H200, among those that give the same bits."""
    outputs = weight.shape[-2]
    if INTERPRETED:  # which pays by the tile
        return Tiling(16, 128, _PADDING, 4, 1)
    if weight.bits == 32 or weight.inputs == _PADDING:
        return Tiling(16, 16, _PADDING, 4, 3)
    all_bfloat16 = weight.bits == 16 and x.dtype == torch.bfloat16
    if rows > 16 and all_bfloat16 and _WIDE_TILES_SUM_ALIKE:
        # The widest tile that still gives each multiprocessor a program.
        width = next((width for width in (128, 64) if triton.cdiv(rows, 64) * outputs >= 128 * width), 32)
        return Tiling(64, width, 128 if width == 32 else 64, 4, 6 if width == 64 else 4)
    if rows > 32:
        return Tiling(32, 64, _PADDING, 4, 3)
    is_narrow = all_bfloat16 and outputs <= 16384
    inputs = 512 if is_narrow else 256
    # A loop of one step would be compiled to another order of sums.
    while weight.inputs % inputs or weight.inputs == inputs:
        inputs //= 2
    if is_narrow:
        return Tiling(16, 16, inputs, 2, 3)
    return Tiling(16, 32, inputs, 4, 4 if x.dtype == torch.bfloat16 else 3)


def linear(
    x: Tensor,
    weight: TiledMatrix,
    residual: Tensor | None = None,
    *,
    starts: Tensor | None = None,
    most_rows: int = 0,
    gated: bool = False,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """With `starts`, rows starts[e] to starts[e + 1], `most_rows` at most, go to expert e. `gated` applies SwiGLU."""
    outputs, inputs = weight.shape[-2:]
    rows = most_rows or len(x)
    out = x.new_empty(len(x), outputs // 2 if gated else outputs, dtype=dtype)
    tile = tiling(rows, weight, x)
    grid = triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.outputs), math.prod(weight.shape[:-2])
    operands = weight.values, weight.scales, residual, 0 if residual is None else residual.stride(0)
    ahead = _lines_ahead(weight) if OVERLAPS and starts is None and rows <= tile.rows else 0
    shape = outputs, inputs, weight.inputs, weight.bits, gated, tile.rows, tile.outputs, tile.inputs, ahead
    options = {"num_warps": tile.warps, "num_stages": tile.stages, "launch_pdl": OVERLAPS}
    _multiply[grid](out, x, x.stride(0), len(x), starts, *operands, *shape, **options)
    return out


def _lines_ahead(weight: TiledMatrix) -> int:
    """How many cache lines of each output's weights are fetched before the inputs are ready: a power of two, or 0."""
    lines = triton.cdiv(weight.inputs * weight.bits // 8, LINE_BYTES.value)
    room = _PREFETCHED_BYTES // (weight.shape[0] * LINE_BYTES.value)
    return min(triton.next_power_of_2(lines), triton.next_power_of_2(room + 1) // 2)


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
    hidden = linear(x[order // top_k], gate_up, starts=starts, most_rows=len(x), gated=not caps)
    if caps:
        hidden = reference.swiglu(hidden, caps)
    outputs = linear(hidden, down, starts=starts, most_rows=len(x))
    weighted = torch.empty_like(outputs).index_copy_(0, order, outputs).view(len(x), top_k, -1) * weights.unsqueeze(2)
    return sum(weighted.unbind(1)[1:], weighted[:, 0])  # in a fixed order, which `Tensor.sum` does not promise
