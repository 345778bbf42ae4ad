"""The part of a block that works on each row alone."""

import torch
from torch import Tensor

from looplm.model.layers import Layers, Linear, Part, fan_in
from looplm.model.rows import Rows
from looplm.spec import ModelSpec, axes


class Dense(Part):
    def __init__(self, width: int, mlp: axes.Dense, layers: Layers) -> None:
        super().__init__()
        self.gated = mlp.kind == "swiglu"
        self.up = layers.linear(width, 2 * mlp.width if self.gated else mlp.width)  # a gate's rows come first
        self.down = layers.linear(mlp.width, width)

    def forward(self, x: Tensor, rows: Rows) -> Tensor:
        up = self.up(x, rows)
        return self.down(rows.ops.swiglu(up) if self.gated else rows.ops.apply("gelu", up), rows)


class Experts(Part):
    matrices = ("up", "down")

    def __init__(self, width: int, mlp: axes.Experts) -> None:
        super().__init__()
        self.spec = mlp
        self.router = Linear(width, mlp.count, precise=True)
        self.up = self.declare("up", (mlp.count, 2 * mlp.width, width), fan_in(width))
        self.down = self.declare("down", (mlp.count, width, mlp.width), fan_in(mlp.width))

    def forward(self, x: Tensor, rows: Rows) -> Tensor:
        scores = self.router(x, rows)
        if rows.balance_losses is not None:
            rows.balance_losses.append(balance_loss(scores, self.spec.top_k, rows.real))
        return rows.ops.experts(x, scores, self.up, self.down, self.spec.top_k, self.spec.renormalize)


def balance_loss(scores: Tensor, top_k: int, real: Tensor | None) -> Tensor:
    """choices * sum(share of picks * mean probability), which is 1 when the load is even.

    There is one for each sequence, so it does not depend on how a batch is split over steps or ranks.
    """
    probabilities = scores.float().softmax(-1)
    picks = torch.zeros_like(probabilities).scatter(-1, probabilities.topk(top_k).indices, 1 / top_k)
    counted = torch.ones_like(picks[..., :1]) if real is None else real.unsqueeze(-1)
    shares, means = ((x * counted).sum(-2) / counted.sum(-2).clamp(min=1) for x in (picks, probabilities))
    return scores.shape[-1] * (shares * means).sum(-1)


def make_mlp(spec: ModelSpec, layers: Layers) -> Part:
    return Experts(spec.width, spec.mlp) if isinstance(spec.mlp, axes.Experts) else Dense(spec.width, spec.mlp, layers)
