"""Inkling's attention. Nothing is rotated: a query weighs each distance itself, and keys see their neighbours."""

import torch
from torch import Tensor

from looplm.model.layers import Part, PlainNorm, constant, normal, split, split_into
from looplm.model.rows import Rows
from looplm.model.short_filter import ShortFilter
from looplm.ops.interface import ScoreBias
from looplm.spec import axes
from looplm.spec.site import Site

_CLIP_EPS = 1e-6


class _Filtered(Part):
    """The keys or the values, before their norm."""

    def __init__(self, spec: axes.RelativeAttention, site: Site) -> None:
        super().__init__()
        self.spec = spec
        self.linear = site.linear(site.width, spec.kv_outputs)
        self.filter = ShortFilter(spec.kv_width, spec.taps)

    def forward(self, x: Tensor, rows: Rows) -> Tensor:
        projected = self.linear(x, rows)
        if not self.spec.dynamic_taps:
            return self.filter(projected, rows)
        values, own_taps = split(projected, self.spec.kv_width)
        return self.filter(values, rows, own_taps)


class RelativeAttention(Part):
    def __init__(self, spec: axes.RelativeAttention, site: Site) -> None:
        super().__init__()
        self.spec = spec
        self.qk_clip = spec.qk_clip or 2 * spec.head_dim**0.5
        self.mix_clip = spec.mix_clip or 2 * spec.rank**0.5
        self.queries = site.linear(site.width, sum(spec.query_widths))
        self.keys = _Filtered(spec, site)
        self.values = _Filtered(spec, site)
        self.value_norm = PlainNorm(spec.head_dim, site.norm_eps)
        self.q_gain = self.declare("q_gain", (spec.q_width,), constant(1))
        self.mix_gain = self.declare("mix_gain", (spec.heads * spec.rank,), constant(1))
        self.profiles = self.declare("profiles", (spec.rank, spec.extent), normal(0.02))
        self.out = site.linear(spec.q_width, site.width)

    def output_weights(self) -> list[Tensor]:
        return [self.out.weight]

    def forward(
        self, x: Tensor, rows: Rows, for_keys: Tensor | None = None, for_values: Tensor | None = None
    ) -> Tensor:
        spec = self.spec
        ops = rows.ops
        q, mixes, gate, sinks = split_into(self.queries(x, rows), spec.query_widths)
        q = _clipped(q * self.q_gain.float(), rows, spec.heads, self.qk_clip)
        mixes = _clipped(mixes * self.mix_gain.float(), rows, spec.heads, self.mix_clip)
        if spec.log_scale:
            shortfall = ops.apply("log", spec.log_scale.start / (ops.column(rows.position) + 1.0))
            sharpness = 1 - spec.log_scale.strength * ops.minimum(shortfall, 0.0)
            q = q * sharpness
            mixes = mixes * sharpness
        k = _clipped(self.keys(x if for_keys is None else for_keys, rows), rows, spec.kv_heads, self.qk_clip)
        v = self.value_norm(self.values(x if for_values is None else for_values, rows), rows)
        mixed = rows.attend(q.to(gate.dtype), k, v, bias=ScoreBias(mixes, self.profiles, sinks))
        return self.out(mixed * ops.apply("sigmoid", gate), rows)


def _clipped(x: Tensor, rows: Rows, heads: int, longest: float) -> Tensor:
    """Each head is shortened to `longest`, if it is longer."""
    ops = rows.ops
    length = ops.apply("sqrt", ops.total(x * x, heads) + torch.finfo().eps ** 2)  # at 0 a root has no gradient
    return x * ops.repeat(ops.minimum(longest / (length + _CLIP_EPS), 1.0), x.shape[-1] // heads)
