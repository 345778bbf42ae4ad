"""The part of a block that works on each token alone."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from pydantic import Field, PositiveFloat

from looplm.spec.choice import Buildable, Size, unused
from looplm.spec.costs import FLOAT_BYTES, NORM_BYTES, Count, Step
from looplm.spec.site import Site
lazy from looplm.model import mlp as modules
lazy from looplm.model.layers import numbers_kept

if TYPE_CHECKING:
    from looplm.spec.model import ModelSpec


class Mlp(Buildable):
    """Its module maps (x, rows) to as many channels."""

    width: Size  # of its hidden layer

    axis = "mlp"

    def activation_bytes(self, site: Site, step: Step) -> int:
        """What a token's visit keeps for the backward pass."""
        return numbers_kept(self.build(site)) * step.number_bytes

    def widened(self, ratio: float) -> Mlp:
        """For a model that is `ratio` times as wide."""
        return self if ratio == 1 else self.replace(width=16 * max(1, round(self.width * ratio / 16)))


class Dense(Mlp):
    kind: Literal["swiglu", "gelu"] = "swiglu"
    bias: bool = Field(default=False, exclude_if=unused)
    up_gain: bool = Field(default=False, exclude_if=unused)  # a learned gain on each channel, before the activation
    unit_hidden: bool = Field(default=False, exclude_if=unused)  # the hidden layer is scaled to length 1

    @property
    def gated(self) -> bool:
        return self.kind == "swiglu"

    @property
    def up_width(self) -> int:
        return 2 * self.width if self.gated else self.width

    def build(self, site: Site) -> modules.Dense:
        return modules.Dense(self, site)

    def parameters(self, site: Site) -> Count:
        up = site.count_linear(site.width, self.up_width, self.bias)
        gain = Count(others=self.up_width if self.up_gain else 0)
        return up + gain + site.count_linear(self.width, site.width, self.bias)

    def activation_bytes(self, site: Site, step: Step) -> int:
        kept = (3 if self.up_gain else 2) * self.up_width * step.number_bytes
        return kept + (self.width * NORM_BYTES if self.unit_hidden else 0)


class Experts(Mlp):
    kind: Literal["experts"] = "experts"
    count: Size
    top_k: Size
    renormalize: bool = True
    sigmoid: bool = Field(default=False, exclude_if=unused)  # weigh by sigmoids, and choose by those plus a fixed bias
    scale: PositiveFloat | None = Field(default=None, exclude_if=unused)  # of the weights
    caps: tuple[PositiveFloat, PositiveFloat] | None = Field(default=None, exclude_if=unused)  # see `ops.Caps`

    def objections(self, spec: ModelSpec) -> Iterator[str]:
        if self.top_k > self.count:
            yield f"top_k {self.top_k} is more than the {self.count} experts"

    def build(self, site: Site) -> modules.Experts:
        return modules.Experts(self, site)

    def parameters(self, site: Site) -> Count:
        expert = 3 * site.width * self.width
        idle = self.count - self.top_k
        router = Count(precise=self.count * site.width, others=self.count if self.sigmoid else 0)
        return router + Count(matrices=self.top_k * expert, idle=idle * expert)

    def activation_bytes(self, site: Site, step: Step) -> int:
        hidden = (7 if self.caps else 4) * self.width
        expert = hidden * step.number_bytes + site.width * (2 * step.number_bytes + FLOAT_BYTES)
        return self.top_k * expert + 3 * self.count * FLOAT_BYTES
