"""Compiles a Python function to a C function with Numba, through a cache on disk.

A kernel is a plain function of integers and pointers, or a function of constants that returns one. It allocates
nothing and calls no Python, so the pool's threads run it without the GIL.
"""

import functools
import hashlib
import logging
from annotationlib import Format, get_annotations
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba import types
from numba.core import event
from numba.core.ccallback import CFunc

from looplm.ops.cpu.kernel_cache import cache_for
from looplm.ops.cpu.target import MACHINE

# A kernel's annotations are its C signature: `int`, or one of these pointers.
type Floats = Any
type Halves = Any  # bfloat16 bit patterns
type Longs = Any
_C_TYPES = {
    "int": types.int64,
    "Floats": types.CPointer(types.float32),
    "Halves": types.CPointer(types.uint16),
    "Longs": types.CPointer(types.int64),
}

# Sums may be reordered into vectors. The order is fixed at compile time, so it is the same for every row.
_OPTIONS = {"error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}
helper = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)

_FOLDER = Path(__file__).parent
_CONSTANTS = [_FOLDER.parent / f"{name}.py" for name in ("backend", "paging", "records", "symbol")]
_SOURCES = b"".join(path.read_bytes() for path in [*sorted(_FOLDER.glob("*.py")), *_CONSTANTS])
# All that a kernel's machine code depends on.
BUILD = repr((hashlib.sha256(_SOURCES).hexdigest(), MACHINE, numba.__version__, llvmlite.__version__))


@functools.cache
def _announce(has_cache: bool) -> None:
    later = "later runs reuse them" if has_cache else "to cache them, set NUMBA_CACHE_DIR to a writable folder"
    logging.getLogger("looplm").warning("Compiling kernels for this processor; %s.", later)


class _Announcer(event.Listener):
    """Numba calls it only when a kernel is not in the cache."""

    def __init__(self, has_cache: bool) -> None:
        self._has_cache = has_cache

    def on_start(self, _: event.Event) -> None:
        _announce(self._has_cache)

    def on_end(self, _: event.Event) -> None:
        pass


@functools.cache
def compiled(function: Callable[..., Any], *constants: float | str) -> Any:
    """Compile `function`, or with `constants` the specialised function that it returns for them."""
    kernel = function(*constants) if constants else function
    # Numba names a kernel's file after its function. With this name it is never stale, nor shared between variants.
    digest = hashlib.sha256(repr((BUILD, function.__module__, constants)).encode()).hexdigest()[:12]
    kernel.__qualname__ = f"{function.__name__}_{digest}"
    annotations = get_annotations(kernel, format=Format.STRING)
    parameters = tuple(_C_TYPES[kind] for name, kind in annotations.items() if name != "return")
    c_function: Any = CFunc(kernel, (parameters, types.void), locals={}, options=_OPTIONS)  # as `numba.cfunc` makes it
    cache = cache_for(kernel)
    if cache:
        c_function._cache = cache
    with event.install_listener("numba:run_pass", _Announcer(cache is not None)):
        c_function.compile()
    return c_function
