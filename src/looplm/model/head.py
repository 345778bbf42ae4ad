"""From the last stage's output to the logits."""

from collections.abc import Callable

import torch
from torch import Tensor

from looplm.model.layers import Linear, Norm, Part, UnitNorm, constant
from looplm.model.rows import Rows
from looplm.spec import ModelSpec


def final_norm(spec: ModelSpec) -> Part | None:
    if spec.ends_in_norm:
        return None
    return UnitNorm(spec.width, spec.norm_eps) if spec.unit_head else Norm(spec.width, spec.norm_eps)


class Head(Linear):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec.width, spec.vocab_size)
        self.cap = spec.logit_cap
        self.has_gain = spec.unit_head
        if self.has_gain:  # it starts where the logits are as large as after an RMSNorm
            self.gain = self.declare("gain", (spec.vocab_size,), constant(spec.width**0.5))

    def forward(self, x: Tensor, rows: Rows) -> Tensor:
        logits = super().forward(x, rows)
        return self.capped(logits * self.gain.float() if self.has_gain else logits, rows)

    def capped(self, logits: Tensor, rows: Rows) -> Tensor:
        return rows.ops.apply("tanh", logits.to(torch.float32) / self.cap) * self.cap if self.cap else logits

    def matrix(self) -> Tensor:
        """The whole map but for the cap, for a loss that multiplies by it itself."""
        return _with_gain(self.weight, self.gain) if self.has_gain else self.weight


def head_matrix(spec: ModelSpec, read: Callable[[str], Tensor]) -> Tensor:
    """`Head.matrix`, from stored parameters."""
    weight = read("embedding" if spec.tied_head else "head.weight")
    return _with_gain(weight, read("head.gain")) if spec.unit_head else weight


def _with_gain(weight: Tensor, gain: Tensor) -> Tensor:
    return weight * gain.to(weight.dtype).unsqueeze(1)
