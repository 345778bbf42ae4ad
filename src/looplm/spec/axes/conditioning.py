"""How shared blocks know which loop they are in."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import PositiveFloat

from looplm.spec.choice import Buildable, Size
from looplm.spec.costs import FLOAT_BYTES, Count, Step
lazy from looplm.model import conditioning as modules

if TYPE_CHECKING:
    from torch import Tensor

    from looplm.model.rows import Rows
    from looplm.spec.model import ModelSpec

CODE_WIDTH = 256  # of the sinusoids that modulation starts from


class Conditioning(Buildable):
    """What it builds and counts is for each block."""

    axis = "conditioning"
    is_identity: ClassVar[bool] = False
    scales_branches: ClassVar[bool] = False

    @property
    def lora_rank(self) -> int:
        return 0

    def branch_scale(self, spec: ModelSpec) -> float | None:
        """What each residual branch is multiplied by."""
        return None

    def mark(self, hidden: Tensor, rows: Rows) -> Tensor:
        """The state, as the first block of a loop sees it."""
        return hidden

    def build(self, spec: ModelSpec) -> modules.Modulation | None:
        return None

    def parameters(self, spec: ModelSpec) -> Count:
        return Count()

    def activation_bytes(self, spec: ModelSpec, step: Step) -> int:
        return 0


class NoConditioning(Conditioning):
    kind: Literal["none"] = "none"

    is_identity = True


class StepCode(Conditioning):
    kind: Literal["step-code"] = "step-code"

    def objections(self, spec: ModelSpec) -> Iterator[str]:
        if spec.width % 2:
            yield "the step code needs an even width"

    def mark(self, hidden: Tensor, rows: Rows) -> Tensor:
        return modules.add_step_code(hidden, rows)


class Modulation(Conditioning):
    kind: Literal["modulation"] = "modulation"

    scales_branches = True

    def build(self, spec: ModelSpec) -> modules.Modulation:
        return modules.Modulation(spec.width)

    def parameters(self, spec: ModelSpec) -> Count:
        """It depends on the loop alone, so no token is multiplied by its matrices."""
        return Count(others=(CODE_WIDTH + 5 * spec.width + 6) * spec.width)

    def activation_bytes(self, spec: ModelSpec, step: Step) -> int:
        return 2 * spec.width * (FLOAT_BYTES + step.number_bytes)


class Lora(Conditioning):
    """Its factors belong to the linear maps, which `Site` makes and counts."""

    kind: Literal["lora"] = "lora"
    rank: Size = 8

    @property
    def lora_rank(self) -> int:
        return self.rank

    def activation_bytes(self, spec: ModelSpec, step: Step) -> int:
        return 4 * spec.loops * self.rank * step.number_bytes


class ResidualScale(Conditioning):
    kind: Literal["residual-scale"] = "residual-scale"
    strength: PositiveFloat = 1

    scales_branches = True

    def branch_scale(self, spec: ModelSpec) -> float:
        return self.strength / (spec.loops * math.sqrt(spec.shape.core))
