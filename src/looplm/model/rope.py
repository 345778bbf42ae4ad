"""RoPE frequencies. They come from the spec and are never stored, so no way of loading can leave them unset."""

import functools
import math

import torch
from torch import Tensor

from looplm.model.rows import Rows
from looplm.spec.axes import LinearScaling, Llama3Scaling, Rope, Yarn


@functools.cache
def frequencies(rope: Rope, size: int) -> Tensor:
    """Radians per position for each pair of `size` channels."""
    pairs, scaling = torch.arange(size // 2, dtype=torch.float32, device="cpu"), rope.scaling
    plain = 1 / rope.theta ** (2 * pairs / size)
    if isinstance(scaling, LinearScaling):
        return plain / scaling.factor
    if isinstance(scaling, Yarn):
        low, high = (
            size * math.log(scaling.original_context / (2 * math.pi * turns)) / (2 * math.log(rope.theta))
            for turns in (scaling.beta_fast, scaling.beta_slow)
        )
        low, high = (math.floor(low), math.ceil(high)) if scaling.truncate else (low, high)
        low, high = max(low, 0), min(high, size - 1)
        stretched = ((pairs - low) / ((high - low) or 0.001)).clamp(0, 1)
    elif isinstance(scaling, Llama3Scaling):
        turns = scaling.original_context * plain / (2 * math.pi)
        band = (scaling.high_freq_factor - scaling.low_freq_factor) or 1e-6
        stretched = ((scaling.high_freq_factor - turns) / band).clamp(0, 1)
    else:
        return plain
    return plain.lerp(plain / scaling.factor, stretched)


def rotation(rope: Rope, head_dim: int, rows: Rows) -> Tensor:
    if head_dim not in rows.rotations:
        waves = rows.ops.waves(rows.position, frequencies(rope, head_dim))
        if isinstance(rope.scaling, Yarn):
            waves = waves * (rope.scaling.attention_factor or 1 + 0.1 * math.log(max(1, rope.scaling.factor)))
        rows.rotations[head_dim] = waves
    return rows.rotations[head_dim]


def rotate(x: Tensor, rope: Rope, head_dim: int, rows: Rows) -> Tensor:
    return rows.ops.rotate(x, rotation(rope, head_dim, rows), rope.adjacent)
