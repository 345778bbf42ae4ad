"""Muon: momentum, made orthogonal. It is `torch.optim.Muon` with `match_rms_adamw`, and tested against it.

PyTorch's takes no stack of experts, and always iterates in bfloat16, which a processor without it only emulates.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
lazy from torch.distributed.tensor import distribute_tensor

from looplm.train.products import product
from looplm.train.ranks import whole

_MOMENTUM = 0.9
_QUINTIC = (3.4445, -4.775, 2.0315)
_NUMBERS_AT_ONCE = 1 << 26  # on a GPU, where each launch costs as much as a small product


def orthogonalized(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """[..., rows, columns], with every singular value moved near 1 by five Newton-Schulz steps."""
    a, b, c = _QUINTIC
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = (matrices / matrices.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)).to(dtype)
    for _ in range(5):
        gram = product(x.mT, x) if tall else product(x, x.mT)
        factor = torch.add(b * gram, product(gram, gram), alpha=c)
        x = (product(x, factor) if tall else product(factor, x)).add_(x, alpha=a)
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
        by_shape = defaultdict(list)
        for matrix in group["params"]:
            if matrix.grad is not None:
                by_shape[matrix.shape].append(matrix)
        for shape, alike in by_shape.items():
            count = _together(alike[0])
            size = 0.2 * max(shape[-2:]) ** 0.5  # that of AdamW's updates, so that one rate serves both
            for start in range(0, len(alike), count):
                matrices = alike[start : start + count]
                torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_add_(matrices, self._updates(matrices), alpha=-group["lr"] * size)

    def _updates(self, matrices: list[Any]) -> list[Tensor]:
        gradients = [each.grad for each in matrices]
        momenta = [self.state[each]["momentum"] for each in matrices]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        nesterov = [whole(each) for each in torch._foreach_lerp(gradients, momenta, _MOMENTUM)]
        updates = orthogonalized(torch.stack(nesterov).squeeze(0), self.dtype).float().view(-1, *matrices[0].shape)
        first = matrices[0]
        if not hasattr(first, "placements"):
            return list(updates)

        # Sharded: each rank keeps its own rows.
        return [distribute_tensor(each, first.device_mesh, first.placements, src_data_rank=None) for each in updates]


def _together(matrix: Tensor) -> int:
    """How many matrices of this shape take one batched step."""
    return 1 if matrix.is_cpu else max(1, _NUMBERS_AT_ONCE // matrix.numel())
