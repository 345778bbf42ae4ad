"""The part of a block that mixes positions."""

import math

import torch
from torch import Tensor

from looplm.model.layers import Linear, Part, constant, loop_table, normal, split
from looplm.model.rows import Rows
from looplm.spec import axes
from looplm.spec.site import Site


class Attention(Part):
    def __init__(self, spec: axes.Attention, site: Site) -> None:
        super().__init__()
        self.spec = spec
        self.rotary = site.positions.rotary(spec.head_dim)
        self.q_width = spec.q_width
        self.kv_width = spec.kv_width
        self.qkv = site.linear(site.width, spec.q_width + 2 * spec.kv_width, spec.qkv_bias)
        if spec.qk_bias:
            self.qk_bias = self.declare("qk_bias", (spec.q_width + spec.kv_width,), constant(0))
        if spec.norm_widths:
            self.q_norm = site.norm(spec.norm_widths[0])
            self.k_norm = site.norm(spec.norm_widths[1])
        if spec.qk_norm == "unit":
            self.head_norm = site.unit_norm(spec.head_dim)
            self.q_gain = self.declare("q_gain", (spec.q_width,), constant(1))
        self.has_local_window = bool(site.kv.local_window)
        if self.has_local_window:
            self.share_weight = self.declare("share_weight", (spec.q_width,), constant(0))
            self.share_bias = self.declare("share_bias", (spec.heads,), constant(0))
        if spec.output_gate:
            self.gate = site.linear(site.width, spec.q_width)
        if spec.gate_gain:
            self.input_scale = site.input_scale
            self.gate_gain = self.declare("gate_gain", (spec.q_width,), constant(1))
        if spec.unit_output:
            self.output_norm = site.unit_norm(spec.q_width)
        self.out = site.linear(spec.q_width, site.width, spec.out_bias)

    def output_weights(self) -> list[Tensor]:
        return [self.out.weight]

    def forward(self, x: Tensor, rows: Rows) -> Tensor:
        ops = rows.ops
        qk, v = split(self.qkv(x, rows), self.q_width + self.kv_width)
        if self.spec.qk_bias:
            qk = qk + self.qk_bias
        if self.spec.qk_norm == "unit":
            qk = self.head_norm(qk, rows)
        elif self.spec.qk_norm != "none":
            q, k = split(qk, self.q_width)
            qk = ops.concat(self.q_norm(q, rows), self.k_norm(k, rows))
        if self.rotary is not None:
            qk = self.rotary(qk, rows)
        q, k = split(qk, self.q_width)
        if self.spec.qk_norm == "unit":  # the query carries the key's gain too, hence the square
            q = (q * (self.q_gain.float().square() * self.spec.head_dim)).to(k.dtype)
        mixed = rows.attend(q, k, v)
        if self.has_local_window:  # later loops blend the first loop's cache with a window of their own
            shared = ops.apply("sigmoid", ops.total(q * self.share_weight, self.spec.heads) + self.share_bias)
            local = ops.repeat((1 - shared) * loop_table(rows, [0.0, 1.0]), self.spec.head_dim)
            mixed = mixed + local * (rows.attend(q, k, v, local=True) - mixed)
        if self.spec.output_gate:
            mixed = mixed * ops.apply("sigmoid", self._gate_logits(x, rows))
        if self.spec.unit_output:
            mixed = self.output_norm(mixed, rows)
        return self.out(mixed, rows)

    def _gate_logits(self, x: Tensor, rows: Rows) -> Tensor:
        logits = self.gate(x, rows)
        if not self.spec.gate_gain:
            return logits
        return logits * (self.gate_gain.float().square() * self.input_scale).to(logits.dtype)


def _log_uniform_rate(parameter: Tensor) -> None:
    parameter.uniform_(1e-2, 16).log_()


def _inverse_softplus_step(parameter: Tensor) -> None:
    parameter.uniform_(math.log(0.001), math.log(0.1)).exp_().expm1_().log_()


class DeltaNet(Part):
    """Gated DeltaNet: each head keeps a matrix that it decays, corrects toward the new value, and reads."""

    def __init__(self, spec: axes.DeltaNet, site: Site) -> None:
        super().__init__()
        self.heads = spec.heads
        self.inner = spec.heads * spec.head_dim
        self.qkv_gate = site.linear(site.width, 4 * self.inner)
        self.controls = Linear(site.width, 2 * spec.heads, precise=True)  # write strength, then decay
        self.taps = self.declare("taps", (spec.taps, 3 * self.inner), normal(spec.taps**-0.5))
        self.log_rate = self.declare("log_rate", (spec.heads,), _log_uniform_rate)
        self.step_bias = self.declare("step_bias", (spec.heads,), _inverse_softplus_step)
        self.norm = site.norm(spec.head_dim)
        self.out = site.linear(self.inner, site.width)

    def output_weights(self) -> list[Tensor]:
        return [self.out.weight]

    def forward(self, x: Tensor, rows: Rows) -> Tensor:
        ops = rows.ops
        projected = self.qkv_gate(x, rows)
        controls = self.controls(x, rows)
        strength = ops.apply("sigmoid", controls[..., : self.heads])
        step = ops.apply("softplus", controls[..., self.heads :] + self.step_bias)
        log_decay = step * -torch.exp(self.log_rate.float())
        mixed = rows.recur(projected[..., : 3 * self.inner], self.taps, strength, log_decay)
        return self.out(self.norm(mixed, rows) * ops.apply("silu", projected[..., 3 * self.inner :]), rows)
