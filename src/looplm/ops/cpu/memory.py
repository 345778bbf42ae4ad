"""Aligned, lazily resident memory."""

import mmap
import sys
from contextlib import suppress

import numpy as np

HUGE_PAGE = 2 << 20


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def allocate(size: int) -> np.ndarray:
    """Zeroed bytes. Large blocks are on huge pages, which streaming needs."""
    if size >= 2 * HUGE_PAGE:
        alignment = HUGE_PAGE
        spare = np.frombuffer(_mapped(size + alignment), np.uint8)
    else:
        alignment = 64
        spare = np.zeros(size + alignment, np.uint8)
    start = -spare.ctypes.data % alignment
    return spare[start : start + size]


def _mapped(size: int) -> mmap.mmap:
    """Memory straight from the system, which gets it back when it is dropped. `malloc` may keep what is freed."""
    try:
        if sys.platform == "win32":
            return mmap.mmap(-1, size)
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size} bytes: {error.strerror}") from error
    if sys.platform == "linux":
        with suppress(OSError):  # a kernel without huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
