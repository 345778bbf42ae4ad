"""Attention over the paged cache, for rows at any mix of loops.

Blocks of positions are dealt to SPLITS programs in turn, so a long context fills the card, one graph serves every
length, and the order of a row's sums depends on its own position alone. `_attend` keeps a running softmax over its
split's blocks, and `_combine` merges the splits, as Flash-Decoding does.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from looplm.ops.cuda import records
from looplm.ops.cuda.cache_write import Heads
from looplm.ops.cuda.numbers import (
    LOWEST,
    POSITION,
    SETTLED,
    TABLE,
    TAIL,
    TEAM_FIRST,
    TEAM_SIZE,
    WORDS,
    only_if,
    operand,
    store_rounded,
)
from looplm.ops.cuda.overlap import OVERLAPS, let_next_start, wait_for_inputs
from looplm.ops.paging import TEAM_ROWS

QUERIES = tl.constexpr(16)  # of a tile
KEYS = tl.constexpr(32)  # of a block
SPLITS = tl.constexpr(16)


@triton.jit
def _slots(view: tl.tensor, position: tl.tensor, oldest: tl.tensor, newest: tl.tensor, settled: tl.tensor) -> tl.tensor:
    table = tl.load(view + TABLE).to(tl.pointer_type(tl.int64))
    tail = tl.load(view + TAIL).to(tl.pointer_type(tl.int64))
    seen = (position >= oldest) & (position <= newest)
    in_table = tl.load(table + position, seen & (position < settled), 0)
    return in_table + tl.load(tail + (position - settled), seen & (position >= settled), 0)


@triton.jit(do_not_specialize=["offset", "later_offset"])
def _attend(
    sums: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    q: tl.tensor,
    views: tl.tensor,
    differences: tl.tensor,
    offset: tl.tensor,
    later_offset: tl.tensor,
    states: tl.tensor,
    profiles: tl.tensor,
    RANK: tl.constexpr,
    EXTENT: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    SCALE: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    """One split of one KV head, for QUERIES of a team's queries."""
    let_next_start()
    wait_for_inputs()
    PRECISE: tl.constexpr = BITS == 32
    team = views + tl.program_id(0) * WORDS
    split = tl.program_id(1)
    head = tl.program_id(2) % KV_HEADS
    first_query = tl.program_id(2) // KV_HEADS * QUERIES
    first = tl.load(team + TEAM_FIRST).to(tl.int32)
    size = tl.load(team + TEAM_SIZE).to(tl.int32)
    if first_query >= size * GROUP:
        return
    query = first_query + tl.arange(0, QUERIES)
    real = query < size * GROUP
    row = first + tl.minimum(query // GROUP, size - 1)
    own = tl.load(views + row * WORDS + POSITION).to(tl.int32)
    latest = tl.max(own)
    if split * KEYS > latest:
        return
    settled = tl.load(views + row * WORDS + SETTLED).to(tl.int32)
    earliest = tl.maximum(tl.min(own) + 1 - WINDOW, 0)
    first_unsettled = tl.min(tl.where(settled <= own, settled, latest + 1))
    channel = tl.arange(0, TILE)[None, :]
    index = (row * KV_HEADS + head) * GROUP + query % GROUP
    queries = operand(tl.load(q + index[:, None] * DIM + channel, channel < DIM, 0.0), PRECISE)
    total = tl.zeros((QUERIES, TILE), tl.float32)
    peak = tl.full((QUERIES,), LOWEST, tl.float32)
    mass = tl.zeros((QUERIES,), tl.float32)

    start = (earliest // (SPLITS * KEYS) * SPLITS + split) * KEYS
    while start <= latest:
        position = start + tl.arange(0, KEYS)
        # Where all rows read the table, one read serves them. Guesses have slots of their own, so they take turns.
        together = tl.minimum(start + KEYS - 1, latest) < first_unsettled
        reader = tl.min(row)
        last_reader = tl.where(together, tl.min(row), tl.max(row))
        while reader <= last_reader:
            view = views + reader * WORDS
            newest = tl.where(together, latest, tl.load(view + POSITION).to(tl.int32))
            in_table = tl.where(together, latest + 1, tl.load(view + SETTLED).to(tl.int32))
            slots = _slots(view, position, earliest, newest, in_table)
            later = tl.zeros_like(slots)
            if differences is not None:
                later = _slots(differences + reader * WORDS, position, earliest, newest, in_table)
            keys, values = records.keys_and_values(slots, later, offset, later_offset, head, channel, DIM, BITS)
            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE
            distance = own[:, None] - position[None, :]
            for profile in tl.static_range(RANK):
                near = (distance >= 0) & (distance < EXTENT)
                share = tl.load(states + index * RANK + profile)[:, None]
                scores += share * tl.load(profiles + profile * EXTENT + distance, near, 0.0)
            visible = (
                (distance >= 0)
                & (distance < WINDOW)
                & (slots != 0)[None, :]
                & (tl.where(together, row, reader) == row)[:, None]
            )
            scores = tl.where(visible, scores, float("-inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights = tl.exp(scores - higher[:, None])
            shrink = tl.exp(peak - higher)
            mixed = tl.dot(operand(weights, PRECISE), values, total * shrink[:, None], "ieee")
            # A row that sees nothing here must keep its bits, whatever these slots hold.
            total = tl.where((tl.max(visible.to(tl.int32), 1) > 0)[:, None], mixed, total)
            peak = higher
            mass = mass * shrink + tl.sum(weights, 1)
            reader += 1
        start += SPLITS * KEYS

    part = index * SPLITS + split
    tl.store(sums + part[:, None] * TILE + channel, total, real[:, None])
    tl.store(peaks + part, peak, real)
    tl.store(masses + part, mass, real)


@triton.jit
def _combine(
    out: tl.tensor,
    sums: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    views: tl.tensor,
    sinks: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    let_next_start()
    wait_for_inputs()
    row = tl.program_id(0)
    split = tl.arange(0, SPLITS)
    channel = tl.arange(0, TILE)
    index = row * HEADS + tl.program_id(1)
    is_real = tl.load(views + row * WORDS + TABLE) != 0
    part = index * SPLITS + split
    used = only_if(is_real, split * KEYS <= tl.load(views + row * WORDS + POSITION))
    peak = tl.load(peaks + part, used, LOWEST)
    shares = tl.exp(peak - tl.max(peak))
    mass = tl.sum(shares * tl.load(masses + part, used, 0.0))
    if sinks is not None:
        mass += tl.exp(tl.load(sinks + index) - tl.max(peak))
    total = tl.sum(shares[:, None] * tl.load(sums + part[:, None] * TILE + channel[None, :], used[:, None], 0.0), 0)
    store_rounded(out + index * DIM + channel, total / tl.where(mass == 0, 1.0, mass), channel < DIM)


def attend(
    q: Tensor,
    views: Tensor,
    differences: Tensor | None,
    kv_heads: int,
    window: int,
    heads: Heads,
    *bias: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    """`bias` is the fields of a `ScoreBias`, if there is one."""
    states, profiles, sinks = [x.contiguous() for x in bias] if bias else (None, None, None)
    bias_shape = (0, 0) if profiles is None else profiles.shape
    rows = len(q)
    dim = heads.dim
    count = q.shape[1] // heads.dim
    group = count // kv_heads
    tile = max(16, triton.next_power_of_2(dim))
    parts = rows * count * SPLITS.value
    out = q.new_empty(q.shape, dtype=dtype)
    partial = (q.new_empty(parts, tile), q.new_empty(parts), q.new_empty(parts))
    grid = rows, SPLITS.value, kv_heads * triton.cdiv(min(rows, TEAM_ROWS) * group, QUERIES.value)
    shape = min(window, 1 << 30), kv_heads, group, dim, tile, dim**-0.5, heads.bits
    cache = views, differences, *heads.offsets
    _attend[grid](*partial, q, *cache, states, profiles, *bias_shape, *shape, launch_pdl=OVERLAPS)
    _combine[rows, count](out, *partial, views, sinks, count, dim, tile, launch_pdl=OVERLAPS)
    return out
