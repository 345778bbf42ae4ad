"""Packs and unpacks the records of the residual cache, whose layout is in `ops.records`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from looplm.ops.cpu.emit import F32, I8, I32, I64, Emitter, filled, vector
from looplm.ops.cpu.kernel import Floats, Longs, helper
from looplm.ops.cpu.scalar import address_of, ahead, f32, narrow, on_stack, pointer, widen
from looplm.ops.paging import SLOT
from looplm.ops.records import (
    ANCHOR,
    ANCHOR_STEP,
    DIFFERENCE,
    DIFFERENCE_STEP,
    PAGE_SLOTS,
    mixed_together,
    record_bytes,
)

_TINY = 1e-30  # a divisor in place of 0


@helper
def mix(x: Floats, count: int, together: int) -> None:
    """Multiply each run of `together` numbers by the Hadamard matrix, which is its own inverse."""
    span = 1
    while span < together:
        for pair in range(count // 2):
            low = pair + (pair & -span)
            first = x[low]
            second = x[low + span]
            x[low] = first + second
            x[low + span] = first - second
        span *= 2
    for i in range(count):
        x[i] *= f32(together**-0.5)


@helper
def _dot(x: Floats, y: Floats, count: int) -> Any:
    total = f32(0)
    for i in range(count):
        total += x[i] * y[i]
    return total


@helper
def _round(packed: Any, x: Floats, count: int, bits: int, deviations: float) -> Any:
    """Write the levels of `x`, in steps of that many standard deviations. Returns the step to read them by."""
    size = count * bits // 8
    top = f32((1 << bits) - 1)
    squares = _dot(x, x, count)
    inverse = f32(1) / max(f32(deviations) * np.sqrt(squares / f32(count)), f32(_TINY))
    for i in range(size):
        packed[i] = 0
    overlap = f32(0)
    for part in range(8 // bits):
        for i in range(size):
            number = x[part * size + i]
            level = np.rint(min(max(number * inverse + top / f32(2), f32(0)), top))
            packed[i] |= np.int32(level) << (part * bits)
            overlap += (level - top / f32(2)) * number
    # The step of least error would shorten every key, and so flatten attention. This one keeps products unbiased.
    return narrow(squares / max(overlap, f32(_TINY)))


def write(head_dim: int) -> Callable[..., None]:
    """A row with a slot among the differences finds its anchor written, at an earlier loop."""
    anchor_bytes = PAGE_SLOTS * record_bytes(head_dim, ANCHOR)
    difference_bytes = PAGE_SLOTS * record_bytes(head_dim, DIFFERENCE)
    together = mixed_together(head_dim)
    record_floats = 2 * head_dim

    def kernel(view: Longs, later: Longs, k: Floats, v: Floats, offset: int, later_offset: int, heads: int) -> None:
        x = on_stack(head_dim, np.float32)
        unpacked = on_stack(record_floats, np.float32)
        for head in range(heads if view[SLOT] else 0):
            anchor = view[SLOT] + offset + head * anchor_bytes
            difference = later[SLOT] + later_offset + head * difference_bytes
            if later[SLOT]:
                unpack(head_dim, address_of(unpacked), anchor, 0)
            for part in range(2):
                source = ahead(v if part else k, head * head_dim)
                for i in range(head_dim):
                    x[i] = source[i]
                mix(x, head_dim, together)
                if not later[SLOT]:
                    levels = pointer(anchor + part * head_dim // 2, np.uint8)
                    pointer(anchor + head_dim, np.uint16)[part] = _round(levels, x, head_dim, 4, ANCHOR_STEP)
                    continue
                base = ahead(unpacked, part * head_dim)
                multiple = narrow(_dot(x, base, head_dim) / max(_dot(base, base, head_dim), f32(_TINY)))
                for i in range(head_dim):
                    x[i] -= widen(multiple) * base[i]
                levels = pointer(difference + part * head_dim // 4, np.uint8)
                scales = pointer(difference + head_dim // 2, np.uint16)
                scales[part] = _round(levels, x, head_dim, 2, DIFFERENCE_STEP)
                scales[2 + part] = multiple

    return kernel


def _emit_unpack(e: Emitter, head_dim: int, out: ir.Value, anchor: ir.Value, difference: ir.Value | None) -> None:
    b = e.b
    lanes = head_dim // 4

    def scale(record: ir.Value, at: int) -> ir.Value:
        return b.extract_element(e.load_floats(1, 2, record, at), I32(0))

    def plus_levels(total: ir.Value, record: ir.Value, at: int, bits: int, shift: int, step: ir.Value) -> ir.Value:
        """The levels are left where they lie in their bytes, and the step makes up for that."""
        packed = b.zext(e.load(vector(I8, lanes), record, at), vector(I32, lanes))
        levels = b.sitofp(b.and_(packed, filled(packed.type, ((1 << bits) - 1) << shift)), total.type)
        return e.math("fmuladd", levels, e.splat(e.product(step, F32(2.0**-shift)), lanes), total)

    for part in range(2):
        step = scale(anchor, head_dim + 2 * part)
        lowest = e.product(step, F32(-7.5))
        if difference:
            multiple = scale(difference, head_dim // 2 + 4 + 2 * part)
            fine_step = scale(difference, head_dim // 2 + 2 * part)
            step = e.product(step, multiple)
            lowest = e.math("fmuladd", lowest, multiple, e.product(fine_step, F32(-1.5)))
        for quarter in range(4):
            at = (2 * part + quarter % 2) * lanes
            numbers = plus_levels(e.splat(lowest, lanes), anchor, at, 4, 4 * (quarter // 2), step)
            if difference:
                numbers = plus_levels(numbers, difference, part * lanes, 2, 2 * quarter, fine_step)
            e.store(numbers, out, 4 * (4 * part + quarter) * lanes)


@intrinsic(prefer_literal=True)
def unpack(_: Any, head_dim: Any, out: Any, anchor: Any, difference: Any) -> Any:
    """Write a record in float32, still mixed. All three are addresses, and a `difference` of 0 stands for none."""

    def emit(_context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> None:
        _, target, base, change = args
        with b.if_else(b.icmp_signed("!=", change, I64(0))) as branches:
            for branch, record in zip(branches, (change, None), strict=True):
                with branch:
                    _emit_unpack(Emitter(b), head_dim.literal_value, target, base, record)

    return types.void(head_dim, types.int64, types.int64, types.int64), emit
