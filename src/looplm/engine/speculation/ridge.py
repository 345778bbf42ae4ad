"""A linear map from an early state to the last one, fitted in closed form."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_SHARPENING = 1.3  # a regression shrinks toward the mean, and its flatter logits would lose to the sampler's noise


class StateMap(NamedTuple):
    """last ~ weight @ ((early - centre) * scale) + kept * early + bias"""

    weight: Tensor
    centre: Tensor
    scale: Tensor
    kept: Tensor
    bias: Tensor

    def __call__(self, x: Any, product: Callable[[Any], Any] | None = None) -> Any:
        """`product` stands for the multiplication by `weight`."""
        standard = (x - self.centre) * self.scale
        return (product(standard) if product else F.linear(standard, self.weight)) + x * self.kept + self.bias


def fit(early: Tensor, last: Tensor) -> StateMap:
    """Ridge regression between states [token, width]. With few tokens it stays near a multiple of the identity."""
    (count, width), centre, target = early.shape, early.mean(0), last.mean(0)
    x, y = early - centre, last - target
    kept = (x * y).sum() / x.square().sum().clamp(min=1e-20)
    spread = x.square().mean(0).sqrt()
    scale = 1 / (spread + 0.01 * spread.mean()).clamp(min=1e-10)
    x, y = x * scale, y - kept * x
    gram = x @ x.T if count < width else x.T @ x  # the smaller of two systems with the same solution
    gram.diagonal().add_(1e-6 + gram.trace() / count)
    factor = torch.linalg.cholesky_ex(gram).L
    weight = torch.cholesky_solve(y, factor).T @ x if count < width else torch.cholesky_solve(x.T @ y, factor).T
    weight, kept = (_SHARPENING * weight).contiguous(), _SHARPENING * kept.view(1)
    return StateMap(weight, centre, scale, kept, target - kept * centre)


def ranks(logits: Tensor, tokens: Tensor) -> Tensor:
    """How many words each row scores above its token. A row that is not finite ranks it last."""
    return (~(logits <= logits.gather(1, tokens[:, None]))).sum(1)
