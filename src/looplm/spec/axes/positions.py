"""How a model knows where a token stands."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from looplm.spec.choice import Choice, Frozen, Size
lazy from looplm.model.grid_positions import cell_vectors
lazy from looplm.model.rope import Rotary

if TYPE_CHECKING:
    from torch import Tensor

    from looplm.spec.model import ModelSpec


class Positions(Choice):
    axis = "positions"
    has_table: ClassVar[bool] = False  # whether a learned vector for each position is added to the embedding

    def table_rows(self, length: int) -> int:
        return length if self.has_table else 0

    def vectors(self, table: Tensor, length: int) -> Tensor:
        """[position, width], from the learned table."""
        return table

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


class GridPositions(Positions):
    """A cell's vector is the sum of its column's, its row's and its box's. Attention soon finds who shares one."""

    kind: Literal["grid"] = "grid"
    columns: Size
    box: Size | None = None  # the side of a square box, if the grid has boxes

    has_table = True

    def _counts(self, length: int) -> list[int]:
        """Of columns, rows and boxes, whose vectors stand in the table in that order."""
        rows = math.ceil(length / self.columns)
        boxes = math.ceil(rows / self.box) * math.ceil(self.columns / self.box) if self.box else 0
        return [self.columns, rows, boxes]

    def table_rows(self, length: int) -> int:
        return sum(self._counts(length))

    def vectors(self, table: Tensor, length: int) -> Tensor:
        return cell_vectors(table, self._counts(length), self.box, length)

    def objections(self, spec: ModelSpec) -> Iterator[str]:
        if spec.scratch:
            yield "positions 'grid' are for cells, and scratch positions have no row or column"


class NoPositions(Positions):
    kind: Literal["none"] = "none"
