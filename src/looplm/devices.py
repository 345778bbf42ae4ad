"""Which device to use, and how much of its memory is free."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch

from looplm.errors import LooplmError
from looplm.machine import available_memory

if TYPE_CHECKING:
    from looplm.ops.backend import Backend

_OLDEST_CARD = (8, 0)  # Ampere, the first with bfloat16


def pick_device(device: str | torch.device) -> torch.device:
    if device == "auto":
        return torch.device("cuda" if _runs_our_kernels(0) else "mps" if torch.mps.is_available() else "cpu")
    counts = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.mps.is_available())}
    kind, _, index = str(device).lower().partition(":")
    if kind not in counts or not (index or "0").isdecimal():
        raise LooplmError(f"device must be auto, cpu, cuda, cuda:N or mps, not {device!s:.40}")
    if int(index or 0) >= counts[kind]:
        raise LooplmError(f"device {device} is not there: PyTorch {torch.__version__} finds {counts[kind]} of its kind")
    return torch.device(kind, int(index)) if index and kind == "cuda" else torch.device(kind)


def _runs_our_kernels(card: int) -> bool:
    is_nvidia = torch.cuda.is_available() and torch.version.cuda is not None
    return is_nvidia and torch.cuda.get_device_capability(card) >= _OLDEST_CARD and find_spec("triton") is not None


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":  # PyTorch keeps what it has freed
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    return available_memory()  # Apple's GPU shares it


def open_backend(device: "str | torch.device | Backend", threads: int, quantized: bool) -> "Backend":
    if hasattr(device, "recorder"):
        return device  # type: ignore[return-value]
    chosen = pick_device(device)
    if chosen.type == "mps" and quantized:
        if device != "auto":
            raise LooplmError("quantised weights need device cpu or cuda")
        chosen = torch.device("cpu")
    return _backend(chosen, threads)


def _backend(device: torch.device, threads: int) -> "Backend":
    """Each is imported when needed: Triton may be absent, and Numba is slow to import."""
    if device.type == "cpu":
        from looplm.ops.cpu.backend import CpuBackend

        return CpuBackend(threads)
    if device.type == "mps":
        from looplm.ops.tensor.backend import TensorBackend

        return TensorBackend(device)
    if not _runs_our_kernels(device.index or 0):
        raise LooplmError(f"device {device} needs Triton and an NVIDIA card from Ampere on; use device cpu")
    from looplm.ops.cuda.backend import TritonBackend

    return TritonBackend(device)
