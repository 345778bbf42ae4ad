"""Which device to use, and whether its memory is enough."""

import os
import re
import shutil
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import torch

from looplm.util.errors import LooplmError, LooplmWarning
from looplm.util.machine import available_memory, in_words, parse_bytes
lazy from looplm.ops.backend import Backend
lazy from looplm.ops.cpu.backend import CpuBackend
lazy from looplm.ops.cuda.backend import TritonBackend
lazy from looplm.ops.tensor.backend import TensorBackend

CPU = torch.device("cpu")
_OLDEST_CARD = (8, 0)  # Ampere, the first with bfloat16


def pick_device(device: str | torch.device) -> torch.device:
    """For PyTorch's own operations, which any card runs."""
    counts = {"cuda": torch.cuda.device_count() * torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": 1}
    if _is_auto(device):
        return torch.device(next(kind for kind, count in counts.items() if count))
    kind, _, index = str(device).lower().partition(":")
    if kind not in counts or not re.fullmatch(r"[0-9]{0,9}", index):
        raise LooplmError(f"device must be auto, cpu, cuda, cuda:N or mps, not {device!s:.40}")
    if int(index or 0) >= (count := int(counts[kind])):
        raise LooplmError(f"device {device} is not there: PyTorch {torch.__version__} finds {count} of its kind")
    return torch.device(kind, int(index)) if index and kind == "cuda" else torch.device(kind)


def _is_auto(device: object) -> bool:
    return str(device).lower() == "auto"


def describe(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        # PyTorch keeps what it has freed. Of that, the graphs' workspaces only look idle, and they stay.
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return available_memory()  # Apple's GPU shares it


def place_model(device: str | torch.device, size: int, smaller: dict[str, int]) -> torch.device:
    """Where a model of `size` bytes goes. `smaller` is its size under each option that shrinks it, mildest first."""
    chosen = pick_device(device)
    if size <= (free := free_memory(chosen)):
        return chosen
    where = f" on {chosen}" * (chosen.type == "cuda")
    shortage = f"the model needs {in_words(size)} of memory{where}, and {in_words(free)} is free"
    shortage += next((f"; with {option} it needs {in_words(n)}" for option, n in smaller.items() if n <= free), "")
    if size > available_memory() or chosen.type != "cuda":
        raise LooplmError(shortage)
    if not _is_auto(device):
        raise LooplmError(f"{shortage}; it fits on device cpu")
    return _cpu_instead(shortage)


def _cpu_instead(cause: str) -> torch.device:
    warnings.warn(f"running on the CPU, since {cause}", LooplmWarning, 4)
    return CPU


@contextmanager
def explaining_memory(advice: str) -> Iterator[None]:
    """Turn a GPU's running out of memory into one line, which ends in `advice`."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "out of memory" not in str(error):  # as MPS says it
            raise
        sizes = ""
        if asked := re.search(r"Tried to allocate ([\d.]+ [KMG]iB).*? of which ([\d.]+ [KMG]iB) is free", str(error)):
            more, free = (torch.cuda.memory_allocated() + parse_bytes(size) for size in asked.groups())
            sizes = f": this needs at least {in_words(more)}, and can have {in_words(free)}"
        raise LooplmError(f"the GPU is out of memory{sizes}; {advice}") from error


def can_compile(device: torch.device) -> bool:
    """Whether torch.compile has its tools. On a card so must Triton, which builds its launcher from C."""
    names = [os.environ.get("CXX", "g++")] if device.type == "cpu" else [os.environ.get("CC", "gcc"), "clang"]
    tools = any(map(shutil.which, names)) and Path(sysconfig.get_path("include"), "Python.h").exists()
    return tools and (device.type == "cpu" or (device.type == "cuda" and find_spec("triton") is not None))


def _runs_our_kernels(card: torch.device) -> bool:
    is_nvidia = torch.version.cuda is not None
    return is_nvidia and torch.cuda.get_device_capability(card) >= _OLDEST_CARD and can_compile(card)


def open_backend(
    device: str | torch.device | Backend, threads: int, quantized: bool, numbers: int = 0, bits: int = 32
) -> Backend:
    """For the engine, with `numbers` weights of `bits` each."""
    if hasattr(device, "recorder"):
        return device  # type: ignore[return-value]
    chosen = pick_device(device)
    if chosen.type == "mps" and _is_auto(device):  # the CPU's kernels speculate and quantise, and MPS does neither
        chosen = CPU
    elif chosen.type == "mps" and quantized:
        raise LooplmError("quantised weights need device cpu or cuda")
    elif chosen.type == "cuda" and not _runs_our_kernels(chosen):
        lack = "generating on a card needs an NVIDIA one from Ampere on, Triton, a C compiler and Python's headers"
        if not _is_auto(device):
            raise LooplmError(f"{lack}; use device cpu")
        chosen = _cpu_instead(lack)
    elif chosen.type == "cuda":
        sizes = {each: int(numbers * (each + 0.5 * (each <= 8)) / 8) for each in (32, 16, 8, 4)}  # with their scales
        options = {16: "dtype bfloat16", 8: "quantize int8", 4: "quantize int4"}
        chosen = place_model(device, sizes[bits], {name: sizes[each] for each, name in options.items()})
    return _backend(chosen, threads)


def _backend(device: torch.device, threads: int) -> Backend:
    """Each is imported when needed: Triton may be absent, and Numba is slow to import."""
    if device.type == "cpu":
        return CpuBackend(threads)
    if device.type == "mps":
        return TensorBackend(device)

    return TritonBackend(device)
