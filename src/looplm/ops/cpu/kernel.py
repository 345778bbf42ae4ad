"""Compiles a Python function to a C function with Numba, through its cache on disk."""

import functools
import hashlib
import logging
from annotationlib import Format, get_annotations
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core import event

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


@functools.cache
def _announce() -> None:
    logging.getLogger("looplm").warning("Compiling kernels for this processor; later runs reuse them.")


class _Announcer(event.Listener):
    def on_start(self, _: event.Event) -> None:
        _announce()

    def on_end(self, _: event.Event) -> None:
        pass


@functools.cache
def compiled(function: Callable[..., Any], *constants: int | str) -> Any:
    """Compile `function`, or with `constants` the specialised function that it returns for them."""
    kernel = function(*constants) if constants else function
    # Numba watches only the kernel's own file, and names its cache after the function. A name that covers the helpers'
    # files too is never stale, and processes that compile different variants never write the same file.
    digest = hashlib.sha256(_SOURCES + repr((constants, MACHINE)).encode()).hexdigest()[:12]
    kernel.__qualname__ = f"{function.__name__}_{digest}"
    annotations = get_annotations(kernel, format=Format.STRING)
    parameters = [_C_TYPES[kind] for name, kind in annotations.items() if name != "return"]
    with event.install_listener("numba:run_pass", _Announcer()):
        return numba.cfunc(types.void(*parameters), cache=True, **_OPTIONS)(kernel)
