"""Keeps the C allocator from handing memory back between training steps."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# The settings of glibc's `mallopt`.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4

_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
_USUAL = {_TRIM_THRESHOLD: 64 << 20, _MMAP_THRESHOLD: 32 << 20, _MMAP_MAX: 65536}  # where glibc's own values settle


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """glibc hands large blocks back to the system, which then clears every page of them again at the next step."""
    _configure(_KEEPING)
    try:
        yield
    finally:
        _configure(_USUAL)


def _configure(settings: dict[int, int]) -> None:
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    for setting, value in settings.items():
        libc.mallopt(setting, value)
    libc.malloc_trim(0)
