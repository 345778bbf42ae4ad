"""Aligned, lazily resident memory."""

import numpy as np

HUGE_PAGE = 2 << 20


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def allocate(size: int) -> np.ndarray:
    """Zeroed bytes. NumPy asks for huge pages from 4 MB up, which streaming needs, and they must be aligned."""
    alignment = HUGE_PAGE if size >= 2 * HUGE_PAGE else 64
    spare = np.zeros(size + alignment, np.uint8)
    start = -spare.ctypes.data % alignment
    return spare[start : start + size]
