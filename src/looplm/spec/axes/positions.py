"""How a model knows where a token stands."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from looplm.spec.choice import Choice, Frozen, Size
lazy from looplm.model.rope import Rotary


class Positions(Choice):
    axis = "positions"
    has_table: ClassVar[bool] = False  # whether a learned vector for each position is added to the embedding

    def rotary(self, head_dim: int) -> Rotary | None:
        """What turns the queries and keys, if anything does."""
        return None

    def objections_to_heads(self, head_dim: int) -> Iterator[str]:
        yield from ()


class Yarn(Frozen):
    kind: Literal["yarn"] = "yarn"
    factor: PositiveFloat
    original_context: Size
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    attention_factor: PositiveFloat | None = None
    truncate: bool = True


class Llama3Scaling(Frozen):
    kind: Literal["llama3"] = "llama3"
    factor: PositiveFloat
    original_context: Size
    low_freq_factor: PositiveFloat
    high_freq_factor: PositiveFloat


class LinearScaling(Frozen):
    kind: Literal["linear"] = "linear"
    factor: PositiveFloat


class PerPairScaling(Frozen):
    kind: Literal["per-pair"] = "per-pair"
    multipliers: tuple[NonNegativeFloat, ...]  # of each pair's frequency
    attention_factor: PositiveFloat = 1


class Rope(Positions):
    kind: Literal["rope"] = "rope"
    theta: Annotated[float, Field(gt=1)] = 10000
    adjacent: bool = False  # pair channel 2i with 2i + 1, not i with i + head_dim / 2
    scaling: Annotated[Yarn | Llama3Scaling | LinearScaling | PerPairScaling, Field(discriminator="kind")] | None = None

    def rotary(self, head_dim: int) -> Rotary:
        return Rotary(self, head_dim)

    def objections_to_heads(self, head_dim: int) -> Iterator[str]:
        if isinstance(self.scaling, PerPairScaling) and 2 * len(self.scaling.multipliers) != head_dim:
            yield f"RoPE's scaling has {len(self.scaling.multipliers)} multipliers for {head_dim // 2} pairs"


class LearnedPositions(Positions):
    kind: Literal["learned"] = "learned"

    has_table = True


class NoPositions(Positions):
    kind: Literal["none"] = "none"
