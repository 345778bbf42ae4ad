"""The part of a block that mixes positions."""

import math

import torch
from torch import Tensor

from looplm.model.layers import Layers, Linear, Part, constant, loop_table, normal, split
from looplm.model.rope import rotate
from looplm.model.rows import Rows
from looplm.spec import ModelSpec, StageSpec, axes


class Attention(Part):
    def __init__(self, spec: ModelSpec, stage: StageSpec, block: int, mixer: axes.Attention, layers: Layers) -> None:
        super().__init__()
        self.block, self.spec, self.positions = block, mixer, spec.positions
        self.q_width, self.kv_width = mixer.heads * mixer.head_dim, mixer.kv_heads * mixer.head_dim
        self.qkv = layers.linear(spec.width, self.q_width + 2 * self.kv_width)
        if mixer.qk_bias:
            self.qk_bias = self.declare("qk_bias", (self.q_width + self.kv_width,), constant(0))
        if mixer.qk_norm != "none":
            self.q_norm = layers.norm(mixer.head_dim if mixer.qk_norm == "head" else self.q_width)
            self.k_norm = layers.norm(mixer.head_dim if mixer.qk_norm == "head" else self.kv_width)
        self.has_local_window = stage.kv.kind == "shared-window"
        if self.has_local_window:
            self.share_weight = self.declare("share_weight", (self.q_width,), constant(0))
            self.share_bias = self.declare("share_bias", (mixer.heads,), constant(0))
        if mixer.output_gate:
            self.gate = layers.linear(spec.width, self.q_width)
        self.out = layers.linear(self.q_width, spec.width)

    def forward(self, x: Tensor, rows: Rows) -> Tensor:
        ops, mixer = rows.ops, self.spec
        qk, v = split(self.qkv(x, rows), self.q_width + self.kv_width)
        if mixer.qk_bias:
            qk = qk + self.qk_bias
        if mixer.qk_norm != "none":
            q, k = split(qk, self.q_width)
            qk = ops.concat(self.q_norm(q, rows), self.k_norm(k, rows))
        if isinstance(self.positions, axes.Rope):
            qk = rotate(qk, self.positions, mixer.head_dim, rows)
        q, k = split(qk, self.q_width)
        mixed = rows.memory.attend(self.block, q, k, v)
        if self.has_local_window:  # later loops blend the first loop's cache with a window of their own
            shared = ops.apply("sigmoid", ops.total(q * self.share_weight, mixer.heads) + self.share_bias)
            local = ops.repeat((1 - shared) * loop_table(rows, [0.0, 1.0]), mixer.head_dim)
            mixed = mixed + local * (rows.memory.attend(self.block, q, k, v, local=True) - mixed)
        if mixer.output_gate:
            mixed = mixed * ops.apply("sigmoid", self.gate(x, rows))
        return self.out(mixed, rows)


def _log_uniform_rate(parameter: Tensor) -> None:
    parameter.uniform_(1e-2, 16).log_()


def _inverse_softplus_step(parameter: Tensor) -> None:
    parameter.uniform_(math.log(0.001), math.log(0.1)).exp_().expm1_().log_()


class DeltaNet(Part):
    """Gated DeltaNet: each head keeps a matrix that it decays, corrects toward the new value, and reads."""

    def __init__(self, spec: ModelSpec, block: int, mixer: axes.DeltaNet, layers: Layers) -> None:
        super().__init__()
        self.block, self.heads, self.inner = block, mixer.heads, mixer.heads * mixer.head_dim
        self.qkv_gate = layers.linear(spec.width, 4 * self.inner)
        self.controls = Linear(spec.width, 2 * mixer.heads, precise=True)  # write strength, then decay
        self.taps = self.declare("taps", (mixer.taps, 3 * self.inner), normal(mixer.taps**-0.5))
        self.log_rate = self.declare("log_rate", (mixer.heads,), _log_uniform_rate)
        self.step_bias = self.declare("step_bias", (mixer.heads,), _inverse_softplus_step)
        self.norm = layers.norm(mixer.head_dim)
        self.out = layers.linear(self.inner, spec.width)

    def forward(self, x: Tensor, rows: Rows) -> Tensor:
        ops, projected, controls = rows.ops, self.qkv_gate(x, rows), self.controls(x, rows)
        strength = ops.apply("sigmoid", controls[..., : self.heads])
        log_decay = ops.apply("softplus", controls[..., self.heads :] + self.step_bias) * -torch.exp(
            self.log_rate.float()
        )
        mixed = rows.memory.recur(self.block, projected[..., : 3 * self.inner], self.taps, strength, log_decay)
        return self.out(self.norm(mixed, rows) * ops.apply("silu", projected[..., 3 * self.inner :]), rows)


def make_mixer(spec: ModelSpec, stage: StageSpec, block: int, layers: Layers) -> Part:
    mixer = stage.mixers[block]
    if isinstance(mixer, axes.DeltaNet):
        return DeltaNet(spec, block, mixer, layers)
    return Attention(spec, stage, block, mixer, layers)
