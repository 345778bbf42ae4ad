"""Lets a kernel start before the one in front has ended, which cards can from Hopper on.

A block is a dozen short kernels, and between two of them memory would stand idle. A kernel that is launched with
`launch_pdl=OVERLAPS` must call `wait_for_inputs` in every program, before it writes or reads anything but weights.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from looplm.ops.cuda.numbers import INTERPRETED

CAPABILITIES = [] if INTERPRETED else [torch.cuda.get_device_capability(at) for at in range(torch.cuda.device_count())]
OVERLAPS = min(CAPABILITIES, default=(0, 0)) >= (9, 0)
_OVERLAPS = tl.constexpr(OVERLAPS)
LINE_BYTES = tl.constexpr(128)  # of the L2 cache


@triton.jit
def let_next_start() -> None:
    if _OVERLAPS:
        gdc_launch_dependents()


@triton.jit
def wait_for_inputs() -> None:
    """Until every earlier kernel has ended."""
    if _OVERLAPS:
        gdc_wait()


@triton.jit
def prefetch(addresses: tl.tensor) -> None:
    """Bring these lines into the L2 cache."""
    if _OVERLAPS:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [addresses], tl.int32, False, 1)
