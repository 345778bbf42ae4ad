"""A loss through the head, a chunk of rows at a time, so that only one chunk's logits ever exist."""

import functools
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from looplm.ops.reference import soft_cap
from looplm.plan.training import logit_rows
from looplm.train.products import product


def _softmax(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    logs = logits.log_softmax(-1, dtype=torch.float32)
    return -logs.gather(1, targets), logs.exp().to(logits.dtype)


def _accumulate(total: Tensor, part: Tensor) -> None:
    total += part


@functools.cache
def _kernels(compiled: bool) -> list[Any]:
    return [torch.compile(kernel, dynamic=True) if compiled else kernel for kernel in (_softmax, _accumulate)]


class Criterion(Protocol):
    @property
    def group(self) -> int:
        """So many successive rows always share a chunk."""

    def __call__(self, logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        """The loss of each of `rows`, and its gradient in that row's logits."""


@dataclass(frozen=True)
class _CrossEntropy:
    targets: Tensor
    compiled: bool
    group: int = 1

    def __call__(self, logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        softmax, _ = _kernels(self.compiled)
        wanted = self.targets[rows, None].clone()
        loss, slope = softmax(logits, wanted)
        slope.scatter_(1, wanted, torch.expm1(-loss).to(slope.dtype))  # p - 1, exact even where p rounds to 1
        return loss.squeeze(1), slope


class _HeadLoss(torch.autograd.Function):
    """The weights are known beforehand, so each chunk's gradients are taken while its logits are at hand."""

    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        head: Tensor,
        weights: Tensor,
        criterion: Criterion,
        compiled: bool,
        cap: float | None,
    ) -> Any:
        _, accumulate = _kernels(compiled)
        for_hidden, for_head = context.needs_input_grad[:2]
        losses = torch.empty_like(weights)
        hidden_slope = torch.empty_like(hidden) if for_hidden else None
        head_slope = torch.zeros_like(head, dtype=torch.float32) if for_head else None
        step = criterion.group * max(1, logit_rows(len(head), on_gpu=not head.is_cpu) // criterion.group)
        for rows in (slice(start, start + step) for start in range(0, len(hidden), step)):
            weight = weights[rows, None]
            logits = product(hidden[rows].to(head.dtype), head.T)
            if cap:
                logits = soft_cap(logits, cap)
            losses[rows], slope = criterion(logits, rows)
            if cap:
                slope *= 1 - (logits / cap).square()
            if hidden_slope is not None:
                hidden_slope[rows] = product(slope, head) * weight
            if head_slope is not None:
                accumulate(head_slope, product(slope.T, (hidden[rows] * weight).to(head.dtype)))
        context.save_for_backward(hidden_slope, None if head_slope is None else head_slope.to(head.dtype), losses)
        shown = losses.clone()
        context.mark_non_differentiable(shown)
        return (losses * weights).sum(), shown

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> Any:
        return *(None if slope is None else slope * outer[0] for slope in context.saved_tensors), None, None, None


def through_head(
    hidden: Tensor,
    head: Tensor,
    criterion: Criterion,
    weights: Tensor,
    compiled: bool = False,
    cap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """sum(weights * losses), and the losses without a gradient. `hidden` is [row, width], and `head` [vocab, width]."""
    if not torch.is_grad_enabled():
        hidden = hidden.detach()
        head = head.detach()
    return _HeadLoss.apply(hidden, head, weights.float(), criterion, compiled, cap)


def head_loss(
    hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor, compiled: bool = False, cap: float | None = None
) -> tuple[Tensor, Tensor]:
    """`through_head`, for the cross-entropy of each row's target."""
    return through_head(hidden, head, _CrossEntropy(targets, compiled), weights, compiled, cap)
