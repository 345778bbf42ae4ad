"""Stores each row's keys and values in its slot. `size` is the bytes of a cached number: see `ops.records`."""

from collections.abc import Callable

import numpy as np

from looplm.ops.cpu.kernel import Floats, Longs, helper
from looplm.ops.cpu.scalar import ahead, bits_of, f32, from_bits, narrow, pointer
from looplm.ops.paging import SLOT
from looplm.ops.records import PAGE_SLOTS, record_bytes


@helper
def _store_levels(levels: int, scale: int, source: Floats, count: int) -> None:
    largest = np.int32(0)
    for i in range(count):  # ordered as integers, and a NaN wins
        largest = max(largest, np.int32(bits_of(source[i]) & 0x7FFFFFFF))
    step = from_bits(largest) / f32(127)
    inverse = f32(1) / max(step, f32(1e-30))
    pointer(scale, np.float32)[0] = step
    for i in range(count):
        pointer(levels, np.int8)[i] = np.int32(np.rint(source[i] * inverse))


def write(head_dim: int, size: int) -> Callable[..., None]:
    head_bytes = PAGE_SLOTS * record_bytes(head_dim, size)

    def kernel(view: Longs, k: Floats, v: Floats, offset: int, heads: int) -> None:
        for head in range(heads if view[SLOT] else 0):
            record = view[SLOT] + offset + head * head_bytes
            for part in range(2):
                source = ahead(v if part else k, head * head_dim)
                if size == 1:
                    _store_levels(record + part * head_dim, record + 2 * head_dim + 4 * part, source, head_dim)
                    continue
                for i in range(head_dim):
                    if size == 4:
                        pointer(record, np.float32)[part * head_dim + i] = source[i]
                    else:
                        pointer(record, np.uint16)[part * head_dim + i] = narrow(source[i])

    return kernel
