"""What it means for a kernel to agree with the reference."""

import torch
from torch import Tensor

from looplm.ops.checks.child import Disagreement

# Shares of the largest value. Rounding stays well below them, and a wrong index or mask goes far above.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 4e-2}


def require_close(got: Tensor, want: Tensor, tolerance: float) -> None:
    error = float((got.cpu().float() - want).abs().max() / want.abs().max())
    if not error <= tolerance:  # a NaN fails too
        raise Disagreement(f"it differs from the reference by {error:.2%}")


def require_same_bits(alone: Tensor, in_company: Tensor) -> None:
    if not alone.equal(in_company):
        raise Disagreement("a row's result depends on the other rows")
