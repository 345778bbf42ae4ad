"""Which device to use: one that is there, that passes its checks, and whose memory is enough.

Under `auto`, a GPU that falls short is passed over for the CPU, with a warning. One that was asked for is refused.
"""

import os
import re
import shutil
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import cast

import torch

from looplm.ops.backend import Backend
from looplm.ops.checks.cards import PYTORCH, card_fault, triton_checks
from looplm.util.errors import LooplmError, LooplmWarning
from looplm.util.machine import available_memory, in_words, parse_bytes
lazy from looplm.ops.cpu.backend import CpuBackend
lazy from looplm.ops.cuda.backend import TritonBackend
lazy from looplm.ops.tensor.backend import TensorBackend

CPU = torch.device("cpu")
_OLDEST_CARD = (8, 0)  # Ampere, the first with bfloat16
SMALLER_WEIGHTS = {"dtype bfloat16": 16, "quantize int8": 8, "quantize int4": 4}


def named_device(device: str | torch.device) -> torch.device:
    """The device that a name stands for, unchecked."""
    counts = {
        "cuda": torch.cuda.device_count() if torch.cuda.is_available() else 0,
        "mps": int(torch.mps.is_available()),
        "cpu": 1,
    }
    if _is_auto(device):
        return torch.device(next(kind for kind, count in counts.items() if count))
    kind, _, index = str(device).lower().partition(":")
    if kind not in counts or not re.fullmatch(r"[0-9]{0,9}", index):
        raise LooplmError(f"device must be auto, cpu, cuda, cuda:N or mps, not {device!s:.40}")
    if int(index or 0) >= counts[kind]:
        raise LooplmError(f"device {device} is not there: PyTorch {torch.__version__} finds {counts[kind]} of its kind")
    return torch.device(kind, int(index)) if index and kind == "cuda" else torch.device(kind)


def pick_device(device: str | torch.device) -> torch.device:
    """For PyTorch's own operations."""
    chosen = named_device(device)
    fault = None if chosen == CPU else card_fault(chosen, [PYTORCH])
    return _cpu_instead(device, fault) if fault else chosen


def _is_auto(device: object) -> bool:
    return str(device).lower() == "auto"


def _cpu_instead(device: str | torch.device, cause: str, advice: str = "use device cpu") -> torch.device:
    if not _is_auto(device):
        raise LooplmError(f"{cause}; {advice}")
    warnings.warn(f"running on the CPU, since {cause}", LooplmWarning, stacklevel=4)
    return CPU


def describe(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        # PyTorch keeps what it has freed. Of that, the graphs' workspaces only look idle, and they stay.
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    if device.type == "mps":  # it shares the machine's memory, and may use only a part
        return min(available_memory(), torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    return available_memory()


def place_model(device: str | torch.device, size: int, smaller: dict[str, int]) -> torch.device:
    """Where a model of `size` bytes goes. `smaller` is its size under each option that shrinks it, mildest first."""
    return _with_room(device, pick_device(device), size, smaller)


def _with_room(device: str | torch.device, chosen: torch.device, size: int, smaller: dict[str, int]) -> torch.device:
    free = free_memory(chosen)
    if size <= free:
        return chosen
    where = f" on {chosen}" if chosen.type == "cuda" else ""
    shortage = f"the model needs {in_words(size)} of memory{where}, and {in_words(free)} is free"
    for option, needed in smaller.items():
        if needed <= free:
            shortage += f"; with {option} it needs {in_words(needed)}"
            break
    if size > available_memory() or chosen.type != "cuda":
        raise LooplmError(shortage)
    return _cpu_instead(device, shortage, "it fits on device cpu")


@contextmanager
def explaining_memory(advice: str) -> Iterator[None]:
    """Turn a GPU's running out of memory into one line, which ends in `advice`."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "out of memory" not in str(error):  # as MPS says it
            raise
        sizes = ""
        asked = re.search(r"Tried to allocate ([\d.]+ [KMG]iB).*? of which ([\d.]+ [KMG]iB) is free", str(error))
        if asked:
            more, free = (torch.cuda.memory_allocated() + parse_bytes(size) for size in asked.groups())
            sizes = f": this needs at least {in_words(more)}, and can have {in_words(free)}"
        raise LooplmError(f"the GPU is out of memory{sizes}; {advice}") from error


def can_compile(device: torch.device) -> bool:
    """Whether torch.compile has its tools. On a card so must Triton, which builds its launcher from C."""
    if device.type == "cpu":
        usual = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
        compilers = [os.environ.get("CXX", usual)]
    elif device.type == "cuda" and find_spec("triton"):
        compilers = [os.environ.get("CC", "gcc"), "clang"]
    else:
        return False
    return any(map(shutil.which, compilers)) and Path(sysconfig.get_path("include"), "Python.h").exists()


def open_backend(
    device: str | torch.device | Backend,
    threads: int,
    quantized: bool,
    numbers: int = 0,
    bits: int = 32,
    cache_dtype: str | None = None,
) -> Backend:
    """For the engine, with `numbers` weights of `bits` each."""
    if hasattr(device, "recorder"):
        return cast(Backend, device)
    device = str(device)
    chosen = named_device(device)
    if chosen.type == "cuda":
        chosen = _card_for_engine(device, chosen, numbers, bits, cache_dtype)
    elif chosen.type == "mps":
        if _is_auto(device):  # the CPU's kernels speculate and quantise, and MPS does neither
            chosen = CPU
        elif quantized:
            raise LooplmError("quantised weights need device cpu or cuda")
        else:
            chosen = pick_device(device)
    return _backend(chosen, threads)


def _card_for_engine(
    device: str | torch.device, card: torch.device, numbers: int, bits: int, cache_dtype: str | None
) -> torch.device:
    """`card`, or else the CPU, whose kernels keep rows apart and speculate where PyTorch's operations would not."""
    fault = card_fault(card, [PYTORCH]) or _lack(card) or card_fault(card, triton_checks(bits, cache_dtype))
    if fault:
        return _cpu_instead(device, fault)
    smaller = {option: packed_bytes(numbers, each) for option, each in SMALLER_WEIGHTS.items()}
    return _with_room(device, card, packed_bytes(numbers, bits), smaller)


def packed_bytes(numbers: int, bits: int) -> int:
    scale_bits = 0.5 if bits <= 8 else 0
    return int(numbers * (bits + scale_bits) / 8)


def _lack(card: torch.device) -> str | None:
    is_nvidia = torch.version.cuda is not None
    if is_nvidia and torch.cuda.get_device_capability(card) >= _OLDEST_CARD and can_compile(card):
        return None
    return "generating on a card needs an NVIDIA one from Ampere on, Triton, a C compiler and Python's headers"


def _backend(device: torch.device, threads: int) -> Backend:
    """Each is imported when needed: Triton may be absent, and Numba is slow to import."""
    if device.type == "cpu":
        return CpuBackend(threads)
    if device.type == "mps":
        return TensorBackend(device)
    return TritonBackend(device)
