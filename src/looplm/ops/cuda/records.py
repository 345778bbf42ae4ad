"""Reads and writes the cache's records, whose layout is in `ops.records`. BITS is the size of a number in one.

Here `record` is a column of addresses and `channel` a row, so each line of a tile is one head's key or value.
"""

import triton
import triton.language as tl
from torch import Tensor

from looplm.ops import records
from looplm.ops.cuda.numbers import floats_at, operand, store_rounded

_ANCHOR_STEP = tl.constexpr(records.ANCHOR_STEP)
_DIFFERENCE_STEP = tl.constexpr(records.DIFFERENCE_STEP)
_TINY = tl.constexpr(1e-30)  # a divisor in place of 0
_HEADS = tl.constexpr(8)  # of a tile
_SLOTS = tl.constexpr(records.PAGE_SLOTS)
_record_bytes = triton.constexpr_function(records.record_bytes)
_mixed_together = triton.constexpr_function(records.mixed_together)


@triton.jit
def addresses(
    slot: tl.tensor, later_slot: tl.tensor, head: tl.tensor, DIM: tl.constexpr, BITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Of a head's record, and of its difference in a residual cache, given those of a block's first head."""
    if BITS == 4:
        later_slot += head * _SLOTS * _record_bytes(DIM, 2 / 8)
    return slot + head * _SLOTS * _record_bytes(DIM, BITS / 8), later_slot


@triton.jit
def _from_channels(x: tl.tensor, channel: tl.tensor) -> tl.tensor:
    return tl.gather(x, tl.broadcast_to(channel % x.shape[1], x.shape), 1)


@triton.jit
def mix(x: tl.tensor, channel: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Multiply by the Hadamard matrix, which is its own inverse."""
    TOGETHER: tl.constexpr = _mixed_together(DIM)
    for butterfly in tl.static_range(16):
        if 1 << butterfly < TOGETHER:
            other = _from_channels(x, channel ^ (1 << butterfly))
            x = tl.where(channel & (1 << butterfly) == 0, other + x, other - x)
    return x * TOGETHER**-0.5


@triton.jit
def _scale(address: tl.tensor, present: tl.tensor) -> tl.tensor:
    return tl.load(floats_at(address, False), present, 0.0).to(tl.float32)


@triton.jit
def _read_levels(
    record: tl.tensor, present: tl.tensor, channel: tl.tensor, PART: tl.constexpr, DIM: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    SIZE: tl.constexpr = DIM * BITS // 8
    TOP: tl.constexpr = (1 << BITS) - 1
    packed = tl.load(record.to(tl.pointer_type(tl.uint8)) + PART * SIZE + channel % SIZE, present, 0)
    levels = (packed.to(tl.int32) >> (channel % DIM // SIZE * BITS)) & TOP
    step = _scale(record + 2 * SIZE + 2 * PART, present)
    return tl.where(channel < DIM, (levels.to(tl.float32) - TOP / 2) * step, 0.0)


@triton.jit
def _write_levels(
    record: tl.tensor,
    x: tl.tensor,
    wanted: tl.tensor,
    channel: tl.tensor,
    PART: tl.constexpr,
    DIM: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    """As `cpu.residual_cache` rounds them."""
    SIZE: tl.constexpr = DIM * BITS // 8
    TOP: tl.constexpr = (1 << BITS) - 1
    DEVIATIONS: tl.constexpr = _ANCHOR_STEP if BITS == 4 else _DIFFERENCE_STEP
    squares = tl.sum(x * x, 1, keep_dims=True)
    step = tl.maximum(DEVIATIONS * tl.sqrt(squares / DIM), _TINY)
    levels = tl.clamp(tl.floor(x / step + (TOP + 1) / 2), 0.0, TOP)
    overlap = tl.sum((levels - TOP / 2) * x, 1, keep_dims=True)
    packed = levels.to(tl.int32)
    for place in tl.static_range(1, 8 // BITS):
        packed |= _from_channels(levels, channel + place * SIZE).to(tl.int32) << (place * BITS)
    tl.store(record.to(tl.pointer_type(tl.uint8)) + PART * SIZE + channel, packed, wanted & (channel < SIZE))
    store_rounded(floats_at(record + 2 * SIZE + 2 * PART, False), squares / tl.maximum(overlap, _TINY), wanted)


@triton.jit
def _read(
    record: tl.tensor,
    present: tl.tensor,
    difference: tl.tensor,
    differs: tl.tensor,
    channel: tl.tensor,
    PART: tl.constexpr,
    DIM: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """Keys (PART 0) or values, as `tl.dot` takes them. `difference` counts only where it `differs`."""
    inside = present & (channel < DIM)
    if BITS == 4:
        x = _read_levels(record, present, channel, PART, DIM, 4)
        multiple = _scale(difference + DIM // 2 + 4 + 2 * PART, differs)
        x = tl.where(differs, multiple * x + _read_levels(difference, differs, channel, PART, DIM, 2), x)
    elif BITS == 8:
        levels = tl.load(record.to(tl.pointer_type(tl.int8)) + PART * DIM + channel, inside, 0)
        x = levels.to(tl.float32) * tl.load(floats_at(record + 2 * DIM + 4 * PART, True), present, 0.0)
    else:
        first = (
            tl.multiple_of(floats_at(record, BITS == 32), [16, 16]) if DIM % 8 == 0 else floats_at(record, BITS == 32)
        )
        x = tl.load(first + PART * DIM + channel, inside, 0.0)
    return operand(x, BITS == 32)


@triton.jit
def keys_and_values(
    slots: tl.tensor,
    later_slots: tl.tensor,
    offset: tl.tensor,
    later_offset: tl.tensor,
    head: tl.tensor,
    channel: tl.tensor,
    DIM: tl.constexpr,
    BITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A line for each slot, with zeros where that is 0. `later_slots` are those of the differences."""
    present = (slots != 0)[:, None]
    differs = (later_slots != 0)[:, None]
    record, difference = addresses(slots[:, None] + offset, later_slots[:, None] + later_offset, head, DIM, BITS)
    keys = _read(record, present, difference, differs, channel, 0, DIM, BITS)
    return keys, _read(record, present, difference, differs, channel, 1, DIM, BITS)


@triton.jit
def write(
    record: tl.tensor,
    wanted: tl.tensor,
    difference: tl.tensor,
    differs: tl.tensor,
    x: tl.tensor,
    channel: tl.tensor,
    PART: tl.constexpr,
    DIM: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    """If the row `differs`, `record` is an anchor that an earlier loop wrote, and only `difference` is written."""
    inside = wanted & (channel < DIM)
    if BITS == 4:
        x = mix(x, channel, DIM)
        if differs:
            anchor = _read_levels(record, wanted, channel, PART, DIM, 4)
            length = tl.maximum(tl.sum(anchor * anchor, 1, keep_dims=True), _TINY)
            multiple = operand(tl.sum(x * anchor, 1, keep_dims=True) / length, False).to(tl.float32)
            store_rounded(floats_at(difference + DIM // 2 + 4 + 2 * PART, False), multiple, wanted)
            _write_levels(difference, x - multiple * anchor, wanted, channel, PART, DIM, 2)
        else:
            _write_levels(record, x, wanted, channel, PART, DIM, 4)
    elif BITS == 8:
        step = tl.max(tl.abs(x), 1, keep_dims=True) / 127 + 0 * tl.sum(x, 1, keep_dims=True)  # a NaN must show
        levels = tl.floor(x / tl.maximum(step, _TINY) + 0.5)
        tl.store(record.to(tl.pointer_type(tl.int8)) + PART * DIM + channel, levels, inside)
        tl.store(floats_at(record + 2 * DIM + 4 * PART, True), step, wanted)
    else:
        store_rounded(floats_at(record, BITS == 32) + PART * DIM + channel, x, inside)


@triton.jit
def _unmix(out: tl.tensor, x: tl.tensor, heads: tl.tensor, DIM: tl.constexpr, TILE: tl.constexpr) -> None:
    head = (tl.program_id(0) * _HEADS + tl.arange(0, _HEADS))[:, None]
    channel = tl.arange(0, TILE)[None, :]
    inside = (head < heads) & (channel < DIM)
    mixed = tl.load(x + head * DIM + channel, inside, 0.0)
    tl.store(out + head * DIM + channel, mix(mixed, channel, DIM), inside)


def unmix(x: Tensor, dim: int) -> Tensor:
    """Attention over a residual cache sums values that are still mixed."""
    out = x.new_empty(x.shape)
    heads = x.numel() // dim
    _unmix[(triton.cdiv(heads, _HEADS.value),)](out, x, heads, dim, triton.next_power_of_2(dim))
    return out
