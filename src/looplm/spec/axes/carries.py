"""How the state passes from one loop to the next."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field, PositiveFloat

from looplm.spec.choice import Buildable, Size
from looplm.spec.costs import Count
lazy from looplm.model import carry as modules

if TYPE_CHECKING:
    from looplm.spec.model import ModelSpec


class Carry(Buildable):
    """Its module is a `CarryModule`."""

    axis = "carry"
    is_identity: ClassVar[bool] = False  # whether a loop just starts where the last one ended
    ends_in_norm: ClassVar[bool] = False  # whether its module's `norm` ends each loop, and may be the final norm
    sees_input_each_loop: ClassVar[bool] = False
    starts_from_noise: ClassVar[bool] = False
    from_previous_position: ClassVar[bool] = False  # whether a loop continues the token before, and not this one
    training_depth: ClassVar[str] = "fixed"  # how training draws the depth, unless it is told
    state_copies: ClassVar[int] = 2  # that each loop keeps for the backward pass

    @property
    def message_rank(self) -> int:
        """Of the gates through which each block reads the loop before, if it does."""
        return 0

    def parameters_before_loop(self, spec: ModelSpec) -> Count:
        """Those of its parameters that only `begin` uses."""
        return Count()

    def parameters_after_loop(self, spec: ModelSpec) -> Count:
        """Those that only `finish` uses, which runs for each read of the logits."""
        return Count()

    def objections(self, spec: ModelSpec) -> Iterator[str]:
        if spec.shape.order == "sequence" and (self.starts_from_noise or self.from_previous_position):
            why = "in sequence order each block has a loop of its own"
            yield f"carry '{self.kind}' needs one loop around the core, but {why}"
        if self.from_previous_position:
            why = f"carry '{self.kind}' runs all of a token's loops at once"
            if spec.halting.can_exit:
                yield f"{why}, so halting '{spec.halting.kind}' has nothing to skip"
            if spec.kv.overwrites:
                yield f"{why}, so they cannot overwrite one slot as kv '{spec.kv.kind}' does"

    def objections_as_inner(self, spec: ModelSpec) -> Iterator[str]:
        """Why it has no meaning in an inner loop of that design, if so."""
        if self.starts_from_noise or self.from_previous_position:
            yield f"carry '{self.kind}' is for the outer loop alone"


class NoCarry(Carry):
    kind: Literal["none"] = "none"

    is_identity = True
    state_copies = 0

    def build(self, spec: ModelSpec) -> modules.CarryModule:
        return modules.CarryModule()

    def parameters(self, spec: ModelSpec) -> Count:
        return Count()


class NormCarry(Carry):
    kind: Literal["norm"] = "norm"

    ends_in_norm = True

    def build(self, spec: ModelSpec) -> modules.CarryModule:
        return modules.NormCarry(spec)

    def parameters(self, spec: ModelSpec) -> Count:
        return Count(others=spec.width)


class InputCarry(Carry):
    kind: Literal["input"] = "input"

    sees_input_each_loop = True
    state_copies = 0

    def build(self, spec: ModelSpec) -> modules.CarryModule:
        return modules.InputCarry()

    def parameters(self, spec: ModelSpec) -> Count:
        return Count()


class ShiftCarry(InputCarry):
    kind: Literal["shift"] = "shift"  # type: ignore[assignment]

    from_previous_position = True

    def build(self, spec: ModelSpec) -> modules.CarryModule:
        return modules.ShiftCarry()

    def parameters(self, spec: ModelSpec) -> Count:
        return Count()


class NormedInputCarry(InputCarry):
    kind: Literal["normed-input"] = "normed-input"  # type: ignore[assignment]

    state_copies = 2

    def build(self, spec: ModelSpec) -> modules.CarryModule:
        return modules.NormedInputCarry(spec)


class UnitInputCarry(Carry):
    kind: Literal["unit-input"] = "unit-input"

    sees_input_each_loop = True

    def build(self, spec: ModelSpec) -> modules.CarryModule:
        return modules.UnitInputCarry(spec)

    def parameters(self, spec: ModelSpec) -> Count:
        return Count()


class GatedCarry(Carry):
    kind: Literal["gated"] = "gated"

    state_copies = 1

    def build(self, spec: ModelSpec) -> modules.CarryModule:
        return modules.GatedCarry(spec)

    def parameters(self, spec: ModelSpec) -> Count:
        return Count(others=spec.loops * spec.width)


class PartialCarry(Carry):
    """Each loop goes only part of the way that its blocks would take the state: x + step (blocks(x) - x).

    It is a damped loop. The kind 'damped' is left free, because users' checkpoints have it from the manual's example.
    """

    kind: Literal["partial"] = "partial"
    step: Annotated[float, Field(gt=0, le=1)] = 0.5

    state_copies = 0

    def build(self, spec: ModelSpec) -> modules.CarryModule:
        return modules.PartialCarry(self.step)

    def parameters(self, spec: ModelSpec) -> Count:
        return Count()


class SlowCarry(Carry):
    """Two states: slow = N blocks(slow + fast), after an inner loop with carry 'fast'. N has no gain."""

    kind: Literal["slow"] = "slow"
    inject_input: bool = False  # add the input at each fast step. Without that, the slow state starts from it.

    ends_in_norm = True

    @property
    def sees_input_each_loop(self) -> bool:  # type: ignore[override]
        return self.inject_input

    def objections(self, spec: ModelSpec) -> Iterator[str]:
        if not any(isinstance(loop.carry, FastCarry) for loop in spec.shape.inner):
            yield "carry 'slow' needs an inner loop with carry 'fast'"

    def objections_as_inner(self, spec: ModelSpec) -> Iterator[str]:
        yield "carry 'slow' is for the outer loop alone"

    def build(self, spec: ModelSpec) -> modules.CarryModule:
        return modules.SlowCarry(spec, self.inject_input)

    def parameters(self, spec: ModelSpec) -> Count:
        return self.parameters_before_loop(spec)

    def parameters_before_loop(self, spec: ModelSpec) -> Count:
        return Count(others=(1 + self.inject_input) * spec.width)


class FastCarry(Carry):
    """fast = N blocks(fast + slow). The fast state lasts from one outer loop to the next."""

    kind: Literal["fast"] = "fast"

    def objections(self, spec: ModelSpec) -> Iterator[str]:
        yield "carry 'fast' is for an inner loop, under carry 'slow'"

    def objections_as_inner(self, spec: ModelSpec) -> Iterator[str]:
        if not isinstance(spec.carry, SlowCarry):
            yield from self.objections(spec)

    def build(self, spec: ModelSpec) -> modules.CarryModule:
        return modules.FastCarry(spec)

    def parameters(self, spec: ModelSpec) -> Count:
        return Count()


class MessageCarry(Carry):
    """Inkling: each loop starts again from its input. The blocks hold the gates for messages from the loop before."""

    kind: Literal["messages"] = "messages"
    rank: Size = 64

    sees_input_each_loop = True
    state_copies = 0

    @property
    def message_rank(self) -> int:
        return self.rank

    def objections(self, spec: ModelSpec) -> Iterator[str]:
        if not spec.pooled_blocks:
            yield "carry 'messages' pools the sums of the loop before, so it needs pooled_blocks"

    def objections_as_inner(self, spec: ModelSpec) -> Iterator[str]:
        yield "carry 'messages' is for the outer loop alone"

    def build(self, spec: ModelSpec) -> modules.CarryModule:
        return modules.RestartCarry()

    def parameters(self, spec: ModelSpec) -> Count:
        return Count()


class RandomStateCarry(Carry):
    """The loop refines a state that starts as noise, and sees its input afresh each time."""

    state_std: PositiveFloat | None = None  # by default `usual_std`
    initial_state: Literal["random", "zeros"] = "random"
    norm_output: bool = False  # put the model's final norm before the coda too

    starts_from_noise = True
    sees_input_each_loop = True
    training_depth = "poisson"  # a loop that starts from noise is for any depth

    def usual_std(self, width: int) -> float:
        return math.sqrt(2 / 5 / width)

    def noise_std(self, width: int) -> float:
        if self.initial_state == "zeros":
            return 0.0
        return self.state_std or self.usual_std(width)


class AdapterCarry(RandomStateCarry):
    kind: Literal["adapter"] = "adapter"

    training_depth = "log-normal-poisson"

    def usual_std(self, width: int) -> float:
        return math.sqrt(2 / 5)

    def build(self, spec: ModelSpec) -> modules.CarryModule:
        return modules.AdapterCarry(spec)

    def parameters(self, spec: ModelSpec) -> Count:
        return Count(precise=2 * spec.width**2)


class DecayCarry(RandomStateCarry):
    kind: Literal["decay"] = "decay"

    state_copies = 1

    def build(self, spec: ModelSpec) -> modules.CarryModule:
        return modules.DecayCarry(spec)

    def parameters(self, spec: ModelSpec) -> Count:
        return self.parameters_before_loop(spec) + Count(others=2 * spec.width) + self.parameters_after_loop(spec)

    def parameters_before_loop(self, spec: ModelSpec) -> Count:
        return Count(precise=spec.width**2, others=spec.width)

    def parameters_after_loop(self, spec: ModelSpec) -> Count:
        return Count(precise=spec.width**2)
