"""Huginn's training-free exit rules, which compare the predictions of successive loops.

A rule maps (logits [..., vocab], its memo from the loop before or None, cutoff) to (whether to leave, its new memo).
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

type LogitRule = Callable[[Tensor, Tensor | None, float], tuple[Tensor, Tensor]]


def _wide(x: Tensor) -> Tensor:
    return x.float() if x.is_mps else x.double()  # MPS has no float64


def entropy_change(logits: Tensor, before: Tensor | None, cutoff: float) -> tuple[Tensor, Tensor]:
    entropy = torch.special.entr(logits.softmax(-1)).sum(-1)
    return (entropy - (math.inf if before is None else before)).abs() < cutoff, entropy


def divergence(logits: Tensor, before: Tensor | None, cutoff: float) -> tuple[Tensor, Tensor]:
    now = _wide(logits).log_softmax(-1)  # the cutoffs lie near float32's rounding of this sum
    before = torch.full_like(now, -math.log(now.shape[-1])) if before is None else before
    return (before.exp() * (before - now)).sum(-1).clamp(min=0) < cutoff, now


def min_p_divergence(logits: Tensor, before: Tensor | None, cutoff: float) -> tuple[Tensor, Tensor]:
    probabilities = _wide(logits).softmax(-1)
    unlikely = probabilities < 0.1 * probabilities.amax(-1, keepdim=True)
    return divergence(probabilities.masked_fill(unlikely, 1 / logits.shape[-1]).log(), before, cutoff)


def stable_argmax(logits: Tensor, before: Tensor | None, cutoff: float) -> tuple[Tensor, Tensor]:
    token = logits.argmax(-1)
    steady = torch.zeros_like(token) if before is None else (before[..., 1] + 1) * (before[..., 0] == token)
    return steady >= cutoff, torch.stack([token, steady], -1)
