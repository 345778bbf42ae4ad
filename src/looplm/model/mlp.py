"""The part of a block that works on each row alone."""

import torch
from torch import Tensor

from looplm.model.layers import Linear, Part, constant, fan_in
from looplm.model.rows import Rows
from looplm.ops.interface import Ops
from looplm.spec import axes
from looplm.spec.site import Site


class Dense(Part):
    def __init__(self, spec: axes.Dense, site: Site) -> None:
        super().__init__()
        self.spec = spec
        self.up = site.linear(site.width, spec.up_width, spec.bias)  # a gate's rows come first
        if spec.up_gain:
            self.input_scale = site.input_scale
            self.up_gain = self.declare("up_gain", (spec.up_width,), constant(1))
        if spec.unit_hidden:
            self.hidden_norm = site.unit_norm(spec.width)
        self.down = site.linear(spec.width, site.width, spec.bias)

    def output_weights(self) -> list[Tensor]:
        return [self.down.weight]

    def forward(self, x: Tensor, rows: Rows) -> Tensor:
        up = self.up(x, rows)
        if self.spec.up_gain:
            up = up * (self.up_gain.float() * self.input_scale).to(up.dtype)
        hidden = rows.ops.swiglu(up) if self.spec.gated else rows.ops.apply("gelu", up)
        if self.spec.unit_hidden:
            hidden = self.hidden_norm(hidden, rows)
        return self.down(hidden, rows)


class Experts(Part):
    matrices = ("up", "down")

    def __init__(self, spec: axes.Experts, site: Site) -> None:
        super().__init__()
        self.spec = spec
        self.router = Linear(site.width, spec.count, precise=True)
        if spec.sigmoid:
            self.bias = self.declare("bias", (spec.count,), constant(0))
        self.up = self.declare("up", (spec.count, 2 * spec.width, site.width), fan_in(site.width))
        self.down = self.declare("down", (spec.count, site.width, spec.width), fan_in(spec.width))

    def output_weights(self) -> list[Tensor]:
        return [self.down]

    def forward(self, x: Tensor, rows: Rows) -> Tensor:
        spec = self.spec
        scores = self.router(x, rows)
        ranking = None
        if spec.sigmoid:
            ranking = self.ranking(scores, rows.ops)
            # A softmax of these is each sigmoid over their sum. The bias only chooses, so its gradient is 0.
            scores = self.bias * 0.0 - rows.ops.apply("softplus", -scores.to(torch.float32))
        if rows.note_balance_loss:
            rows.note_balance_loss(balance_loss(scores, spec.top_k, rows.real, ranking))
        mixed = rows.ops.experts(x, scores, self.up, self.down, spec.top_k, spec.renormalize, ranking, spec.caps)
        return mixed * spec.scale if spec.scale else mixed

    def ranking(self, scores: Tensor, ops: Ops) -> Tensor:
        """From the router's output, what the experts are chosen by."""
        return ops.apply("sigmoid", scores.to(torch.float32)) + self.bias if self.spec.sigmoid else scores


def balance_loss(scores: Tensor, top_k: int, real: Tensor | None, ranking: Tensor | None = None) -> Tensor:
    """choices * sum(share of picks * mean probability), which is 1 when the load is even.

    There is one for each sequence, so it does not depend on how a batch is split over steps or ranks.
    """
    probabilities = scores.float().softmax(-1)
    chosen = (probabilities if ranking is None else ranking).topk(top_k).indices
    picks = torch.zeros_like(probabilities).scatter(-1, chosen, 1 / top_k)
    counted = torch.ones_like(picks[..., :1]) if real is None else real.unsqueeze(-1)
    tokens = counted.sum(-2).clamp(min=1)
    shares = (picks * counted).sum(-2) / tokens
    means = (probabilities * counted).sum(-2) / tokens
    return scores.shape[-1] * (shares * means).sum(-1)
