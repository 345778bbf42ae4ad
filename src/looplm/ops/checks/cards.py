"""Which checks a GPU must pass, and what makes their results stale."""

import functools
import hashlib
import platform
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

from looplm.ops.checks.runner import Check, first_fault
from looplm.util.errors import LooplmWarning

PYTORCH = Check("PyTorch's operations", "looplm.ops.checks.libraries:operations")
GROUPED_PRODUCTS = Check("PyTorch's grouped products", "looplm.ops.checks.libraries:grouped_products")
FLA = Check("flash-linear-attention", "looplm.ops.checks.libraries:flash_linear_attention")
_NVIDIA_DRIVER = Path("/proc/driver/nvidia/version")


def triton_checks(bits: int, cache_dtype: str | None = None) -> list[Check]:
    """For an engine whose weights have `bits` each. A quantised one keeps some matrices in floats."""
    module = "looplm.ops.checks.triton_kernels"
    widths = sorted({32, 16, bits}, reverse=True)
    lossy = [Check(f"the {cache_dtype} cache", f"{module}:lossy_cache", (cache_dtype,))] if cache_dtype else []
    return [
        *(Check(f"the {width}-bit linear kernel", f"{module}:linear", (width,)) for width in widths),
        Check("products of many rows", f"{module}:many_rows", (bits,)),
        Check("the kernels for norms, sums and SwiGLU", f"{module}:rowwise"),
        Check("the experts' kernel", f"{module}:experts", (bits,)),
        Check("the attention kernels", f"{module}:attention"),
        Check("attention for long prompts", f"{module}:long_prompts"),
        Check("the DeltaNet kernel", f"{module}:delta_rule"),
        Check("the sampling kernel", f"{module}:sampling"),
        *lossy,
    ]


def card_fault(device: torch.device, checks: Sequence[Check]) -> str | None:
    """Why `device` cannot be trusted with what these check. Nothing runs on it in this process."""
    try:
        with warnings.catch_warnings(action="ignore"):  # PyTorch's own, on a card that it lacks code for, is long
            if device.type == "cuda" and device.index is None:
                device = torch.device("cuda", torch.cuda.current_device())
            name, identity = _hardware(device)
    except (RuntimeError, AssertionError) as error:  # the second from a build without CUDA
        cause = str(error).strip().partition("\n")[0]
        return f"PyTorch cannot open {device}: {cause:.200}"
    fault = first_fault(checks, f"{name} {identity} {_software()}", str(device))
    return fault and f"on {name}, {fault}"


@functools.cache
def trusted(check: Check, device: torch.device) -> bool:
    """For a library's kernel that plain operations can replace."""
    fault = card_fault(device, [check])
    if fault:
        warnings.warn(f"running plain PyTorch operations in its place, since {fault}", LooplmWarning, stacklevel=2)
    return not fault


def _hardware(device: torch.device) -> tuple[str, str]:
    """Its name, and what tells it and its driver from others."""
    if device.type != "cuda":  # Apple's driver comes with the system
        return str(device), f"{platform.node()} {platform.platform()}"
    card = torch.cuda.get_device_properties(device)
    driver = _NVIDIA_DRIVER.read_text() if _NVIDIA_DRIVER.exists() else platform.platform()
    return card.name, f"{card.uuid} {driver}"


@functools.cache
def _software() -> str:
    versions = [str(torch.__version__)]
    for package in ("triton", "fla-core"):
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return f"{versions} {hashlib.sha256(sources).hexdigest()}"
