"""What a mixer or an MLP knows of the block that it stands in."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from looplm.spec.costs import Count
lazy from looplm.model.layers import Linear, Norm, PlainNorm, RelaxedLinear, UnitNorm

if TYPE_CHECKING:
    from looplm.spec.axes import Kv, Positions


@dataclass(frozen=True)
class Site:
    """Linear maps and norms that are made here follow the design: under `lora`, each loop has a part of its own."""

    width: int
    norm_eps: float
    positions: Positions
    kv: Kv
    loops: int
    lora_rank: int = 0
    input_scale: float = 1  # brings the channels of a part's input to a size of about 1
    plain_norms: bool = False

    def linear(self, inputs: int, outputs: int, bias: bool = False) -> Linear:
        if self.lora_rank:
            return RelaxedLinear(inputs, outputs, self.loops, self.lora_rank, bias)
        return Linear(inputs, outputs, bias=bias)

    def norm(self, width: int) -> Norm | PlainNorm:
        if self.plain_norms:
            return PlainNorm(width, self.norm_eps)
        return Norm(width, self.norm_eps, self.loops if self.lora_rank else None)

    def unit_norm(self, width: int) -> UnitNorm:
        return UnitNorm(width, self.norm_eps)

    def count_linear(self, inputs: int, outputs: int, bias: bool = False) -> Count:
        factors = self.loops * self.lora_rank * (inputs + outputs)
        return Count(matrices=inputs * outputs + factors, others=self._count_vector(outputs) if bias else 0)

    def count_norm(self, width: int) -> Count:
        return Count(others=0 if self.plain_norms else self._count_vector(width))

    def _count_vector(self, width: int) -> int:
        return self.loops * width if self.lora_rank else width
