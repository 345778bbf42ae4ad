"""Muon: momentum, made orthogonal. It is `torch.optim.Muon` with `match_rms_adamw`, and tested against it.

PyTorch's takes no stack of experts, and always iterates in bfloat16, which a processor without it only emulates.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from looplm.train.ranks import whole

_MOMENTUM = 0.9
_QUINTIC = (3.4445, -4.775, 2.0315)


def orthogonalized(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """[..., rows, columns], with every singular value moved near 1."""
    a, b, c = _QUINTIC
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = (matrices / matrices.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)).to(dtype)
    for _ in range(5):
        gram = x.mT @ x if tall else x @ x.mT
        factor = torch.add(b * gram, gram @ gram, alpha=c)
        x = (x @ factor if tall else factor @ x).add_(x, alpha=a)
    return x


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[Tensor], dtype: torch.dtype) -> None:
        super().__init__([{"params": list(matrices)}], {"lr": 0.0, "weight_decay": 0.0})
        self.dtype = dtype
        for matrix in self.param_groups[0]["params"]:
            self.state[matrix] = {"momentum": torch.zeros_like(matrix)}

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for matrix in group["params"]:
            if matrix.grad is None:
                continue
            momentum = self.state[matrix]["momentum"].lerp_(matrix.grad, 1 - _MOMENTUM)
            update = orthogonalized(whole(matrix.grad.lerp(momentum, _MOMENTUM)), self.dtype)
            if hasattr(matrix, "placements"):  # sharded: each rank keeps its own rows
                from torch.distributed.tensor import distribute_tensor

                update = distribute_tensor(update, matrix.device_mesh, matrix.placements, src_data_rank=None)
            size = 0.2 * max(matrix.shape[-2:]) ** 0.5  # that of AdamW's updates, so that one rate serves both
            matrix.mul_(1 - group["lr"] * group["weight_decay"]).add_(update, alpha=-group["lr"] * size)
