"""Operations on each row alone. PyTorch orders its sums by the number of rows, so sums are made here."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from looplm.ops.cuda.numbers import silu, store_rounded
from looplm.ops.cuda.overlap import OVERLAPS, let_next_start, wait_for_inputs

_TILE = 2048  # numbers


@triton.jit
def _reduce(
    out: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    gain: tl.tensor,
    gain_stride: tl.tensor,
    eps: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    RUNS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_RUNS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    NORM: tl.constexpr,
) -> None:
    let_next_start()
    wait_for_inputs()
    row = tl.program_id(0)
    run = tl.program_id(1) * TILE_RUNS + tl.arange(0, TILE_RUNS)
    channel = tl.arange(0, TILE_WIDTH)[None, :]
    place = run[:, None] * WIDTH + channel
    inside = (run[:, None] < RUNS) & (channel < WIDTH)
    values = tl.load(x + row * x_stride + place, inside, 0.0)
    if NORM:
        scale = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None]
        gains = tl.load(gain + row * gain_stride + channel, channel < WIDTH, 0.0)
        result = values * scale * gains
        if residual is not None:
            result += tl.load(residual + row * residual_stride + place, inside, 0.0)
        store_rounded(out + row * RUNS * WIDTH + place, result, inside)
    else:
        tl.store(out + row * RUNS + run, tl.sum(values, 1), run < RUNS)


def _by_runs(
    out: Tensor, x: Tensor, runs: int, gain: Tensor | None = None, eps: float = 0.0, residual: Tensor | None = None
) -> Tensor:
    width = x.shape[1] // runs
    tile_width = triton.next_power_of_2(width)
    tile_runs = min(triton.next_power_of_2(runs), max(1, _TILE // tile_width))
    gain_stride = gain.stride(0) if gain is not None and len(gain) > 1 else 0
    shape = runs, width, tile_runs, tile_width, gain is not None
    operands = x, x.stride(0), gain, gain_stride, eps, residual, 0 if residual is None else residual.stride(0)
    _reduce[len(x), triton.cdiv(runs, tile_runs)](out, *operands, *shape, num_warps=8, launch_pdl=OVERLAPS)
    return out


def rms_norm(
    x: Tensor, gain: Tensor, eps: float, residual: Tensor | None = None, dtype: torch.dtype = torch.float32
) -> Tensor:
    return _by_runs(x.new_empty(x.shape, dtype=dtype), x, x.shape[1] // gain.shape[1], gain, eps, residual)


def total(x: Tensor, parts: int) -> Tensor:
    return _by_runs(x.new_empty(len(x), parts), x, parts)


@triton.jit
def _swiglu(out: tl.tensor, x: tl.tensor, x_stride: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> None:
    let_next_start()
    wait_for_inputs()
    row = tl.program_id(0)
    channel = tl.program_id(1) * TILE + tl.arange(0, TILE)
    gate = tl.load(x + row * x_stride + channel, channel < WIDTH, 0.0)
    up = tl.load(x + row * x_stride + WIDTH + channel, channel < WIDTH, 0.0)
    tl.store(out + row * WIDTH + channel, silu(gate) * up, channel < WIDTH)


def swiglu(x: Tensor) -> Tensor:
    width = x.shape[1] // 2
    out = x.new_empty(len(x), width)
    _swiglu[len(x), triton.cdiv(width, 512)](out, x, x.stride(0), width, 512, launch_pdl=OVERLAPS)
    return out
