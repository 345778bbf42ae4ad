"""What lies between a block's first matrix and its attention: each head's norm, RoPE, and the write to the cache."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from looplm.ops.cuda import records
from looplm.ops.cuda.numbers import SLOT, WORDS, only_if
from looplm.ops.cuda.overlap import OVERLAPS, let_next_start, wait_for_inputs
from looplm.ops.records import difference_offset

HEADS = tl.constexpr(8)  # of a tile


class Heads(NamedTuple):
    dim: int
    bits: int  # of a number in the cache
    offset: int  # of this block, in bytes from a slot
    adjacent: bool = False
    gains: tuple[Tensor, Tensor] | None = None  # of the norms of q and k
    eps: float = 0.0

    @property
    def offsets(self) -> tuple[int, int]:
        """Of this block's records, and of its differences in a residual cache."""
        return self.offset, difference_offset(self.offset, self.dim) if self.bits == 4 else 0


@triton.jit
def _prepared(
    x: tl.tensor,
    inside: tl.tensor,
    channel: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    waves: tl.tensor,
    DIM: tl.constexpr,
    ADJACENT: tl.constexpr,
) -> tl.tensor:
    """`x` points to each head's first channel."""
    if ADJACENT:
        partner = channel ^ 1
        pair = channel // 2
        is_first = channel % 2 == 0
    else:
        partner = (channel + DIM // 2) % DIM
        pair = channel % (DIM // 2)
        is_first = channel < DIM // 2
    own = tl.load(x + channel, inside, 0.0)
    other = tl.load(x + partner, inside, 0.0)
    if gain is not None:
        scale = tl.rsqrt(tl.sum(own * own, 1) / DIM + eps)[:, None]
        own = own * scale * tl.load(gain + channel, channel < DIM, 0.0)
        other = other * scale * tl.load(gain + partner, channel < DIM, 0.0)
    if waves is not None:
        cos = tl.load(waves + pair, channel < DIM, 0.0)
        sin = tl.load(waves + DIM // 2 + pair, channel < DIM, 0.0)
        own = own * cos + other * tl.where(is_first, -sin, sin)
    return own


@triton.jit(do_not_specialize=["offset", "later_offset"])
def _write(
    out: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    views: tl.tensor,
    differences: tl.tensor,
    offset: tl.tensor,
    later_offset: tl.tensor,
    waves: tl.tensor,
    q_gain: tl.tensor,
    k_gain: tl.tensor,
    eps: tl.tensor,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    ADJACENT: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    let_next_start()
    wait_for_inputs()
    row = tl.program_id(0)
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    channel = tl.arange(0, TILE)[None, :]
    slot = tl.load(views + row * WORDS + SLOT)
    if waves is not None:
        waves += row * DIM
    inside = (head < Q_HEADS) & (channel < DIM)
    queries = _prepared(q + row * q_stride + head * DIM, inside, channel, q_gain, eps, waves, DIM, ADJACENT)
    if BITS == 4:
        queries = records.mix(queries, channel, DIM)
    tl.store(out + (row * Q_HEADS + head) * DIM + channel, queries, inside)
    wanted = only_if(slot != 0, head < KV_HEADS)
    inside = wanted & (channel < DIM)
    keys = _prepared(k + row * k_stride + head * DIM, inside, channel, k_gain, eps, waves, DIM, ADJACENT)
    values = tl.load(v + row * v_stride + head * DIM + channel, inside, 0.0)
    later = 0 * slot if differences is None else tl.load(differences + row * WORDS + SLOT)
    record, difference = records.addresses(slot + offset, later + later_offset, head, DIM, BITS)
    records.write(record, wanted, difference, later != 0, keys, channel, 0, DIM, BITS)
    records.write(record, wanted, difference, later != 0, values, channel, 1, DIM, BITS)


def write(
    q: Tensor, k: Tensor, v: Tensor, views: Tensor, differences: Tensor | None, waves: Tensor | None, heads: Heads
) -> Tensor:
    """Returns the queries, normed and rotated."""
    out = q.new_empty(q.shape)
    dim = heads.dim
    strides = q.stride(0), k.stride(0), v.stride(0)
    shape = q.shape[1] // dim, k.shape[1] // dim, dim, triton.next_power_of_2(dim), heads.adjacent, heads.bits
    grid = len(q), triton.cdiv(shape[0], HEADS.value)
    gains = heads.gains or (None, None)
    cache = views, differences, *heads.offsets
    _write[grid](out, q, k, v, *strides, *cache, waves, *gains, heads.eps, *shape, launch_pdl=OVERLAPS)
    return out
