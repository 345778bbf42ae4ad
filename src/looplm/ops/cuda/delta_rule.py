"""Gated DeltaNet over paged states, by the formula of `cpu.delta_rule`.

One program runs a head's rows in order, since one may continue another. A row whose target is 0 only pads the pass.
"""

import triton
import triton.language as tl
from torch import Tensor

from looplm.ops.cuda.numbers import floats_at, only_if, silu


@triton.jit
def _filtered(
    x: tl.tensor,
    filters: tl.tensor,
    past: tl.tensor,
    future: tl.tensor,
    inside: tl.tensor,
    continues: tl.tensor,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """The causal filter of q, k or v. Its inputs move one step on, from `past` to `future`, which may be the same."""
    total = tl.zeros(inside.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        value = tl.load(x, inside, 0.0) if tap == TAPS - 1 else tl.load(past + tap * 3 * DIM, continues, 0.0)
        total += value * tl.load(filters + tap * CHANNELS, inside, 0.0)
        if tap > 0:
            tl.debug_barrier()
            tl.store(future + (tap - 1) * 3 * DIM, value, inside)
    return silu(total)


@triton.jit(do_not_specialize=["rows", "offset"])
def _recur(
    out: tl.tensor,
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    gates: tl.tensor,
    filters: tl.tensor,
    links: tl.tensor,
    rows: tl.tensor,
    offset: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    channel = tl.arange(0, TILE)
    inside = channel < DIM
    column = head * DIM + channel
    cell = channel[:, None] * DIM + channel[None, :]
    square = inside[:, None] & inside[None, :]
    row = 0
    WIDTH: tl.constexpr = HEADS * DIM
    while row < rows:
        source = tl.load(links + 2 * row)
        target = tl.load(links + 2 * row + 1)
        result = tl.zeros((TILE,), tl.float32)
        if target != 0:
            start = offset + head * (4 * DIM * (DIM + 3 * (TAPS - 1)))
            before = floats_at(source + start, True)
            after = floats_at(target + start, True)
            continues = only_if(source != 0, inside)
            x = qkv + row * qkv_stride + column
            taps = filters + column
            past = before + DIM * DIM + channel
            future = after + DIM * DIM + channel
            q = _filtered(x, taps, past, future, inside, continues, 3 * WIDTH, DIM, TAPS)
            k = _filtered(x + WIDTH, taps + WIDTH, past + DIM, future + DIM, inside, continues, 3 * WIDTH, DIM, TAPS)
            x = x + 2 * WIDTH
            taps = taps + 2 * WIDTH
            past = past + 2 * DIM
            future = future + 2 * DIM
            v = _filtered(x, taps, past, future, inside, continues, 3 * WIDTH, DIM, TAPS)
            q = q * tl.rsqrt((tl.sum(q * q) + 1e-6) * DIM)
            k = k * tl.rsqrt(tl.sum(k * k) + 1e-6)
            strength = tl.load(gates + row * 2 * HEADS + head)
            log_decay = tl.load(gates + (row * 2 + 1) * HEADS + head)
            state = tl.exp(log_decay) * tl.load(before + cell, only_if(source != 0, square), 0.0)
            state += k[:, None] * (strength * (v - tl.sum(k[:, None] * state, 0)))[None, :]
            tl.debug_barrier()  # several threads may hold a cell of a small state, which is updated in place
            tl.store(after + cell, state, square)
            result = tl.sum(q[:, None] * state, 0)
            tl.debug_barrier()
        tl.store(out + row * WIDTH + column, result, inside)
        row += 1


def delta_rule(qkv: Tensor, filters: Tensor, gates: Tensor, links: Tensor, offset: int) -> Tensor:
    """`gates` is each head's strength, then each head's log decay."""
    out = qkv.new_empty(len(qkv), qkv.shape[1] // 3)
    heads = gates.shape[1] // 2
    dim = out.shape[1] // heads
    shape = heads, dim, triton.next_power_of_2(dim), len(filters)
    _recur[(heads,)](out, qkv, qkv.stride(0), gates, filters, links, len(qkv), offset, *shape, num_warps=8)
    return out
