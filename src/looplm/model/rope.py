"""RoPE. Its frequencies come from the spec and are never stored, so no way of loading can leave them unset."""

import functools
import math

import torch
from torch import Tensor

from looplm.model.rows import Rows
from looplm.spec.axes import LinearScaling, Llama3Scaling, PerPairScaling, Rope, Yarn


class Rotary:
    """Turns heads of one size by their position."""

    def __init__(self, rope: Rope, head_dim: int) -> None:
        self.rope = rope
        self.head_dim = head_dim
        self.adjacent = rope.adjacent
        self.key = f"{head_dim} {rope!r}"  # a string, which torch.compile can look up

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rotary) and (self.rope, self.head_dim) == (other.rope, other.head_dim)

    def __hash__(self) -> int:
        return hash((self.rope, self.head_dim))

    def waves(self, rows: Rows) -> Tensor:
        if self.key not in rows.rotations:
            waves = rows.ops.waves(rows.position, frequencies(self.rope, self.head_dim))
            factor = _attention_factor(self.rope)
            rows.rotations[self.key] = waves if factor is None else waves * factor
        return rows.rotations[self.key]

    def __call__(self, x: Tensor, rows: Rows) -> Tensor:
        return rows.ops.rotate(x, self.waves(rows), self.adjacent)


@functools.cache
def frequencies(rope: Rope, size: int) -> Tensor:
    """Radians per position for each pair of `size` channels."""
    pairs = torch.arange(size // 2, dtype=torch.float32, device="cpu")
    plain = 1 / rope.theta ** (2 * pairs / size)
    match rope.scaling:
        case LinearScaling() as linear:
            return plain / linear.factor
        case PerPairScaling() as per_pair:
            return plain * torch.tensor(per_pair.multipliers, dtype=torch.float32, device="cpu")
        case Yarn() as yarn:
            return plain.lerp(plain / yarn.factor, _yarn_ramp(yarn, rope.theta, pairs))
        case Llama3Scaling() as llama:
            turns = llama.original_context * plain / (2 * math.pi)
            band = (llama.high_freq_factor - llama.low_freq_factor) or 1e-6
            return plain.lerp(plain / llama.factor, ((llama.high_freq_factor - turns) / band).clamp(0, 1))
    return plain


def _yarn_ramp(yarn: Yarn, theta: float, pairs: Tensor) -> Tensor:
    """How far each pair is stretched, from 0 to 1."""
    size = 2 * len(pairs)

    def pair_with(turns: float) -> float:
        return size * math.log(yarn.original_context / (2 * math.pi * turns)) / (2 * math.log(theta))

    low = pair_with(yarn.beta_fast)
    high = pair_with(yarn.beta_slow)
    if yarn.truncate:
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, size - 1)
    return ((pairs - low) / ((high - low) or 0.001)).clamp(0, 1)


def _attention_factor(rope: Rope) -> float | None:
    match rope.scaling:
        case Yarn() as yarn:
            return yarn.attention_factor or 1 + 0.1 * math.log(max(1, yarn.factor))
        case PerPairScaling() as per_pair:
            return per_pair.attention_factor
    return None
