"""What a model may do to its activations.

Activations are [..., width], one row for each leading index. Besides these operations a model may slice the last
dimension, and use + - * / and >= between activations, parameters and numbers, where a width of 1 broadcasts. It may
not branch on an activation. Whatever is written this way runs eagerly on `reference`, and any backend can record it.
"""

from typing import Literal, NamedTuple, Protocol

from torch import Tensor

Function = Literal["exp", "gelu", "log", "sigmoid", "silu", "softplus", "sqrt", "tanh"]
type Caps = tuple[float, float]  # soft limits on SwiGLU's gate, outside its sigmoid, and on its other half


class ScoreBias(NamedTuple):
    """What attention adds to its scores. A key that lies d back gets states . profiles[:, d], and 0 past their end."""

    states: Tensor  # [..., heads * rank]
    profiles: Tensor  # a parameter, [rank, extent]
    sinks: Tensor  # [..., heads]: the score of one more key, whose value is 0


class Ops(Protocol):
    def lookup(self, table: Tensor, index: Tensor) -> Tensor: ...
    def column(self, index: Tensor) -> Tensor: ...
    def linear(self, x: Tensor, weight: Tensor) -> Tensor: ...
    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor: ...
    def swiglu(self, x: Tensor) -> Tensor: ...
    def apply(self, function: Function, x: Tensor) -> Tensor: ...
    def minimum(self, x: Tensor, y: Tensor | float) -> Tensor: ...
    def total(self, x: Tensor, parts: int = 1) -> Tensor: ...
    def largest(self, x: Tensor) -> Tensor: ...
    def repeat(self, x: Tensor, times: int) -> Tensor: ...
    def concat(self, *parts: Tensor) -> Tensor: ...
    def waves(self, index: Tensor, frequencies: Tensor) -> Tensor: ...
    def rotate(self, x: Tensor, waves: Tensor, adjacent: bool) -> Tensor: ...
    def experts(
        self,
        x: Tensor,
        scores: Tensor,
        gate_up: Tensor,
        down: Tensor,
        top_k: int,
        renormalize: bool,
        ranking: Tensor | None = None,
        caps: Caps | None = None,
    ) -> Tensor: ...
