"""Chooses the linear kernel. The one on AMX is used only after it has matched the plain one on this very machine."""

import ctypes
import faulthandler
import functools
import logging
import os
import sys
from collections.abc import Callable
from timeit import repeat
from typing import Any

import numpy as np

from looplm.ops.cpu import linear
from looplm.ops.cpu.amx import AMX_ROWS
from looplm.ops.cpu.kernel import compiled
from looplm.ops.cpu.linear_tile import input_group_bytes
from looplm.ops.cpu.packing import GROUP, PANEL, group_bytes
from looplm.ops.cpu.target import HAS_AMX

GOOD, SLOWER, WRONG = range(3)
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18
_GROUPS, _ROWS = 35, 3 * AMX_ROWS


@functools.cache
def multiplier(bits: int) -> Any:
    plain, log = compiled(linear.multiply, bits), logging.getLogger("looplm")
    if not HAS_AMX or bits == 32 or not _permitted():
        return plain
    tiled = compiled(linear.multiply, bits, 1)
    verdict = apart(trial(bits, plain, tiled))
    if verdict == GOOD:
        log.info("%d-bit weights run on AMX.", bits)
    elif verdict != SLOWER:
        log.warning("The AMX kernel for %d-bit weights failed its check, so AVX-512 runs them.", bits)
    return tiled if verdict == GOOD else plain


def _permitted() -> bool:
    """Linux lets a process use the tile registers once it has asked."""
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*request) == 0


def trial(bits: int, plain: Any, tiled: Any) -> Callable[[], int]:
    """A function that runs both kernels and judges the second. It compiles nothing, and needs no other thread."""
    random, stride = np.random.default_rng(0), _GROUPS * input_group_bytes(bits)
    # Ordinary bfloat16 numbers are valid as weights, as levels and as scales.
    numbers = random.standard_normal(_GROUPS * group_bytes(bits) // 2, np.float32)
    panel, inputs = (numbers.view(np.uint32) >> 16).astype(np.uint16), np.zeros((_ROWS, stride), np.uint8)
    rounder = compiled(linear.round_inputs, bits).ctypes
    for row, x in zip(inputs, random.standard_normal((_ROWS, _GROUPS * GROUP), np.float32), strict=True):
        rounder(row.ctypes.data, x.ctypes.data_as(rounder.argtypes[1]), len(x), _GROUPS)

    def product(kernel: Any, first: int = 0, count: int = _ROWS) -> np.ndarray:
        out, segment = np.zeros((_ROWS, PANEL), np.float32), (ctypes.c_int64 * 3)(0, first, count)
        kernel.ctypes(0, segment, panel.ctypes.data, 1, _GROUPS, inputs.ctypes.data, stride, out.ctypes.data, 4 * PANEL)
        return out

    def judge() -> int:
        got = product(tiled)
        if not np.allclose(got, product(plain), rtol=0, atol=1e-3 if bits == 16 else 0):
            return WRONG
        for count in range(1, AMX_ROWS + 2):  # a row must not depend on its company, and no other may be written
            rows = np.arange(_ROWS)[:, None]
            if not np.array_equal(product(tiled, 3, count), np.where((rows >= 3) & (rows < 3 + count), got, 0)):
                return WRONG
        if bits == 16:  # its results differ in the last bit, and those must not depend on a timing
            return GOOD
        ours, theirs = (
            min(repeat(functools.partial(product, kernel), number=1, repeat=9)) for kernel in (tiled, plain)
        )
        return GOOD if ours < theirs else SLOWER

    return judge


def apart(judge: Callable[[], int]) -> int:
    """Judge in a child process, where an illegal instruction harms nothing."""
    import resource  # which Windows lacks

    try:
        if not (child := os.fork()):
            try:
                faulthandler.disable()
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                os._exit(judge())
            finally:
                os._exit(WRONG)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    except OSError:
        return WRONG
