"""When a token leaves the loop."""

import math
from collections.abc import Iterator
from numbers import Real
from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import NonNegativeFloat

from looplm.spec.choice import Buildable, Loops
from looplm.spec.costs import Count
from looplm.util.errors import LooplmError
lazy from looplm.model import halting as modules
lazy from looplm.model import logit_rules

if TYPE_CHECKING:
    from looplm.spec.model import ModelSpec


class Halting(Buildable):
    """A rule that is trained with the model. It exits when its confidence reaches the threshold, and never at 1.

    Its module is a `HaltingModule`.
    """

    threshold: NonNegativeFloat | None = None  # by default `usual_threshold`

    axis = "halting"
    usual_threshold: ClassVar[float] = 0.5
    never_threshold: ClassVar[float] = 1.0  # at which no token leaves
    can_exit: ClassVar[bool] = True
    training_free: ClassVar[bool] = False  # whether it is for inference alone
    reads_logits: ClassVar[bool] = False
    judges_grid: ClassVar[bool] = False  # whether it is for all positions of an in-place model together
    predicts_at_every_loop: ClassVar[bool] = False  # whether training runs every loop, and weighs their losses
    objective: ClassVar[str] = "final"  # that trains it, unless another is asked for
    state_copies: ClassVar[int] = 1  # that each loop keeps for the backward pass

    @property
    def learned(self) -> bool:
        return self.can_exit and not self.training_free

    @property
    def loops_between_exits(self) -> int:
        return 1

    @property
    def default_threshold(self) -> float:
        return self.usual_threshold if self.threshold is None else self.threshold

    def cutoff(self, exit_threshold: float | None) -> float:
        """What its module compares with. The threshold that means "never" gives one that nothing reaches."""
        threshold = _checked(self.default_threshold if exit_threshold is None else exit_threshold, most=1)
        return math.inf if threshold == self.never_threshold else threshold

    def logit_rule(self) -> logit_rules.LogitRule | None:
        return None

    def objections(self, spec: ModelSpec) -> Iterator[str]:
        if self.can_exit and spec.shape.order == "sequence":
            why = "in sequence order each block has a loop of its own"
            yield f"halting '{self.kind}' needs one loop to leave, but {why}"
        if not self.training_free and self.default_threshold > 1:
            yield "a halting threshold is at most 1"


class Fixed(Halting):
    kind: Literal["fixed"] = "fixed"

    usual_threshold = 1.0
    can_exit = False
    state_copies = 0

    def cutoff(self, exit_threshold: float | None) -> float:
        if super().cutoff(exit_threshold) != math.inf:
            rules = "latent, entropy, kl, minp-kl, argmax"
            raise LooplmError(f"this model has no exit gate, so exit_threshold needs a halting rule: one of {rules}")
        return math.inf

    def build(self, spec: ModelSpec) -> modules.HaltingModule:
        return modules.HaltingModule()

    def parameters(self, spec: ModelSpec) -> Count:
        return Count()


class Gated(Halting):
    """A gate gives each loop a share of the probability that is left. Its module keeps the sum so far as "mass"."""

    predicts_at_every_loop = True
    objective = "entropy"

    def build(self, spec: ModelSpec) -> modules.HaltingModule:
        return modules.Gate(spec)

    def parameters(self, spec: ModelSpec) -> Count:
        return Count(others=spec.width + 1)


class Gate(Gated):
    kind: Literal["gate"] = "gate"

    usual_threshold = 1.0


class Ponder(Gated):
    kind: Literal["ponder"] = "ponder"

    objective = "ponder"


class Act(Halting):
    kind: Literal["act"] = "act"

    usual_threshold = 0.99
    objective = "act"
    state_copies = 4

    def build(self, spec: ModelSpec) -> modules.HaltingModule:
        return modules.Act(spec)

    def parameters(self, spec: ModelSpec) -> Count:
        return Count(others=spec.width + 1)


class Solved(Halting):
    """HRM's and TRM's: the model says how likely it is that its whole answer is right."""

    kind: Literal["solved"] = "solved"
    reads: Literal["all", "first"] = "all"  # positions
    segment: Loops = 1  # it judges after every so many loops
    q_learning: bool = False  # HRM: its odds are against a learned value of going on

    judges_grid = True
    objective = "segments"

    @property
    def loops_between_exits(self) -> int:
        return self.segment

    def objections(self, spec: ModelSpec) -> Iterator[str]:
        yield from super().objections(spec)
        if not spec.in_place:
            yield "halting 'solved' judges a whole grid, so it needs in_place"

    def build(self, spec: ModelSpec) -> modules.HaltingModule:
        return modules.Solved(spec, self)

    def parameters(self, spec: ModelSpec) -> Count:
        return Count(others=(1 + self.q_learning) * (spec.width + 1))


class _Routed(Halting):
    def objections(self, spec: ModelSpec) -> Iterator[str]:
        yield from super().objections(spec)
        if spec.carry.starts_from_noise:
            why = f"halting '{self.kind}' routes and adds to the token's own state"
            yield f"{why}, but carry '{spec.carry.kind}' starts from noise"


class ExpertChoice(_Routed):
    kind: Literal["expert-choice"] = "expert-choice"

    objective = "expert-choice"
    state_copies = 3

    def build(self, spec: ModelSpec) -> modules.HaltingModule:
        return modules.ExpertChoice(spec)

    def parameters(self, spec: ModelSpec) -> Count:
        return Count(others=spec.loops * spec.width)


class TokenChoice(_Routed):
    kind: Literal["token-choice"] = "token-choice"

    objective = "token-choice"

    def build(self, spec: ModelSpec) -> modules.HaltingModule:
        return modules.TokenChoice(spec)

    def parameters(self, spec: ModelSpec) -> Count:
        return Count(others=spec.loops * spec.width)


class TrainingFreeHalting(Halting):
    """A rule for any checkpoint. It exits when a change falls below the threshold, and so never at 0."""

    never_threshold = 0.0
    training_free = True
    state_copies = 0

    def cutoff(self, exit_threshold: float | None) -> float:
        return _checked(self.default_threshold if exit_threshold is None else exit_threshold, most=math.inf)


class LatentChange(TrainingFreeHalting):
    kind: Literal["latent"] = "latent"

    usual_threshold = 0.03

    def build(self, spec: ModelSpec) -> modules.HaltingModule:
        return modules.LatentChange()

    def parameters(self, spec: ModelSpec) -> Count:
        return Count()


class LogitHalting(TrainingFreeHalting):
    """A rule that compares the predictions of successive loops, by its `logit_rule`. It leaves the state as it is."""

    usual_threshold = 1e-3
    reads_logits = True

    def logit_rule(self) -> logit_rules.LogitRule:
        raise LooplmError(f"halting '{self.kind}' needs a logit_rule method")

    def build(self, spec: ModelSpec) -> modules.HaltingModule:
        return modules.HaltingModule()

    def parameters(self, spec: ModelSpec) -> Count:
        return Count()


class EntropyChange(LogitHalting):
    kind: Literal["entropy"] = "entropy"

    def logit_rule(self) -> logit_rules.LogitRule:
        return logit_rules.entropy_change


class Divergence(LogitHalting):
    kind: Literal["kl"] = "kl"

    def logit_rule(self) -> logit_rules.LogitRule:
        return logit_rules.divergence


class MinPDivergence(LogitHalting):
    kind: Literal["minp-kl"] = "minp-kl"

    usual_threshold = 1e-5

    def logit_rule(self) -> logit_rules.LogitRule:
        return logit_rules.min_p_divergence


class StableArgmax(LogitHalting):
    """Its threshold counts the loops for which the best token has stood."""

    kind: Literal["argmax"] = "argmax"

    usual_threshold = 5.0

    def cutoff(self, exit_threshold: float | None) -> float:
        return super().cutoff(exit_threshold) or math.inf

    def logit_rule(self) -> logit_rules.LogitRule:
        return logit_rules.stable_argmax


def _checked(threshold: float, most: float) -> float:
    if not isinstance(threshold, Real) or not 0 <= threshold <= most:
        raise LooplmError(f"exit_threshold must be a number from 0 to {most}, not {threshold!r}")
    return float(threshold)
