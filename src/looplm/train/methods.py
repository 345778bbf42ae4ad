"""The objectives. Each weighs the cross-entropy of some readouts, and adds a cost for each token.

They are choices like a design's, so a subclass of `Objective` with a `kind` of its own can be named in a recipe.
"""

import math
from typing import Annotated, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from looplm.model.halting import Gate
from looplm.model.mlp import balance_loss
from looplm.spec import ModelSpec
from looplm.spec.axes import halting as rules
from looplm.spec.choice import WITH_OWN_FIELDS, Choice, Loops, one_of
from looplm.train.unroll import Unrolled
from looplm.util.errors import LooplmError


class Objective(Choice):
    balance: NonNegativeFloat = 0.01  # the weight of the experts' balance loss, where there are experts

    axis = "objective"
    halting: ClassVar[type[rules.Halting] | None] = None  # the rule that it trains, if it needs one
    reads_every_loop: ClassVar[bool] = False  # or the last alone
    trains_network: ClassVar[bool] = True

    @property
    def last_loop_share(self) -> float | None:
        """If early readouts learn from the last one, and not from the data alone: the share of their loss."""
        return None

    def loops_in_a_step(self, spec: ModelSpec, loops: int) -> int:
        """At a depth of `loops`."""
        return loops

    def exit_threshold(self, spec: ModelSpec) -> float | None:
        """That at which tokens leave the loop, if the objective decides it. The saved model then leaves there too."""
        return None

    def weights(self, run: Unrolled) -> Tensor | float:
        """[batch, position, readout]. They sum to 1 where the readouts are alternatives."""
        return 1.0

    def cost(self, run: Unrolled, losses: Tensor) -> Tensor | float:
        """[batch, position], or [batch, 1] for each token of a sequence. `losses` has no gradient."""
        return 0.0


class Final(Objective):
    kind: Literal["final"] = "final"


class PerLoop(Objective):
    kind: Literal["per-loop"] = "per-loop"

    reads_every_loop = True

    def weights(self, run: Unrolled) -> float:
        return 1 / len(run.states)


class SelfDistill(Objective):
    """The last loop learns the data, and the earlier ones learn to predict as it does, which makes them good drafts."""

    kind: Literal["self-distill"] = "self-distill"
    weight: PositiveFloat = 0.5  # of all the early loops together, against the last one's 1
    labels: Annotated[float, Field(ge=0, le=1)] = 0  # the share of an early loop's loss that comes from the data

    reads_every_loop = True

    @property
    def last_loop_share(self) -> float:
        return 1 - self.labels

    def weights(self, run: Unrolled) -> Tensor:
        early = len(run.states) - 1
        weights = torch.full((early + 1,), self.weight / max(1, early), device=run.ids.device)
        weights[-1] = 1
        return weights


class _ExitWeighted(Objective):
    halting = rules.Gated
    reads_every_loop = True

    def weights(self, run: Unrolled) -> Tensor:
        """The exit distribution. Under truncation the first loop that is read stands for those before it."""
        shares = _exit_weights(run)
        return torch.cat([shares[..., : run.untracked + 1].sum(-1, keepdim=True), shares[..., run.untracked + 1 :]], -1)


class Entropy(_ExitWeighted):
    """Ouro's stage I: the expected loss, less beta times the entropy of the exit distribution."""

    kind: Literal["entropy"] = "entropy"
    beta: NonNegativeFloat = 0.1

    def cost(self, run: Unrolled, losses: Tensor) -> Tensor:
        shares = _exit_weights(run)
        return self.beta * (shares * _log(shares)).sum(-1)


class RealExits(Entropy):
    """Ouro's stage I, but a token does leave at the threshold, so the model learns to read what such tokens leave.

    The loop at which it leaves takes the rest of its weight in the loss. For the entropy that rest is spread over the
    loops that it did not run: otherwise the gate would get no gradient there, and could never send it deeper again.
    """

    kind: Literal["exits"] = "exits"  # type: ignore[assignment]
    threshold: Annotated[float, Field(gt=0, lt=1)] | None = None  # by default the model's, or 0.5 if it never exits

    def exit_threshold(self, spec: ModelSpec) -> float:
        own = spec.halting.default_threshold
        return self.threshold or (own if 0 < own < 1 else 0.5)

    def cost(self, run: Unrolled, losses: Tensor) -> Tensor:
        masses = F.pad(torch.cat(run.masses, -1)[..., :-1], (1, 0))  # a token's stays as it was when it left
        shares = masses.diff(dim=-1)
        rest = 1 - masses[..., -1]
        later_loops = (run.loops - run.depths).clamp(min=1)
        return self.beta * ((shares * _log(shares)).sum(-1) + rest * _log(rest / later_loops))


class Ponder(_ExitWeighted):
    """PonderNet: the expected loss, plus beta times the divergence from a geometric prior."""

    kind: Literal["ponder"] = "ponder"
    beta: NonNegativeFloat = 0.01
    prior: Annotated[float, Field(gt=0, lt=1)] = 0.2

    def cost(self, run: Unrolled, losses: Tensor) -> Tensor:
        shares = _exit_weights(run)
        prior = (torch.arange(run.loops, device=shares.device) * math.log1p(-self.prior)).log_softmax(0)
        return self.beta * (shares * (_log(shares) - prior)).sum(-1)


class GateOnly(_ExitWeighted):
    """Ouro's stage II: the gate alone learns to go on where the last loop lowered the loss by more than `margin`."""

    kind: Literal["gate"] = "gate"
    margin: NonNegativeFloat = 0.005
    sharpness: PositiveFloat = 50

    trains_network = False

    def cost(self, run: Unrolled, losses: Tensor) -> Tensor:
        gate = run.stages[run.coda - 1].halting
        if not isinstance(gate, Gate):
            raise LooplmError(f"objective 'gate' needs the scores of a Gate, which {type(gate).__name__} is not")
        scores = torch.cat([gate.score(state["hidden"], run.rows) for state in run.states], -1)[..., 1:]
        go_on = torch.sigmoid(self.sharpness * ((-losses.diff(dim=-1)).clamp(min=0) - self.margin))
        return F.binary_cross_entropy_with_logits(scores, 1 - go_on, reduction="none").sum(-1) / len(run.states)


class Act(Objective):
    """Adaptive Computation Time: tau times the loops run, plus the remainder that the last one took."""

    kind: Literal["act"] = "act"
    tau: NonNegativeFloat = 0.01

    halting = rules.Act

    def cost(self, run: Unrolled, losses: Tensor) -> Tensor:
        return self.tau * (run.depths + _exit_weights(run).gather(-1, run.depths.unsqueeze(-1) - 1).squeeze(-1))


class ExpertChoice(Objective):
    """MoR: each router learns to tell from a token alone whether its loop will take that token, as decoding needs."""

    kind: Literal["expert-choice"] = "expert-choice"
    predictor: NonNegativeFloat = 0.001

    halting = rules.ExpertChoice

    def cost(self, run: Unrolled, losses: Tensor) -> Tensor:
        scores = torch.cat([state["score"] for state in run.states], -1)[..., :-1]  # each is for the next loop
        ran = torch.arange(run.untracked + 1, run.loops, device=scores.device)
        depths = run.depths.unsqueeze(-1)
        errors = F.binary_cross_entropy_with_logits(scores, (depths > ran).float(), reduction="none")
        return self.predictor * (errors * (depths >= ran)).sum(-1)


class TokenChoice(Objective):
    """MoR: the router is kept from sending all tokens to one depth, and its scores from growing."""

    kind: Literal["token-choice"] = "token-choice"
    depth_balance: NonNegativeFloat = 0.1
    z_loss: NonNegativeFloat = 1e-5

    halting = rules.TokenChoice

    def cost(self, run: Unrolled, losses: Tensor) -> Tensor:
        scores = run.states[-1]["scores"]
        uneven = balance_loss(scores, 1, run.rows.real).unsqueeze(-1)
        return self.depth_balance * uneven + self.z_loss * scores.logsumexp(-1).square()


class Segments(Objective):
    """HRM's and TRM's deep supervision, in `segments.py`. A step runs only some of a puzzle's loops."""

    kind: Literal["segments"] = "segments"
    per_step: Loops = 1  # segments. Each ends in a loss
    halting_weight: NonNegativeFloat = 0.5
    exploration: Annotated[float, Field(ge=0, le=1)] = 0.1  # how often a puzzle may be kept from halting
    stablemax: bool = True

    halting = rules.Solved

    def loops_in_a_step(self, spec: ModelSpec, loops: int) -> int:
        return min(self.per_step * spec.halting.loops_between_exits, loops)


MethodChoice = Annotated[Objective, one_of(Objective), WITH_OWN_FIELDS]


def own_method(spec: ModelSpec) -> Objective:
    return Objective.parse(spec.halting.objective)


def _exit_weights(run: Unrolled) -> Tensor:
    shares = run.exit_weights()
    if shares is None:
        raise LooplmError("this objective needs exit probabilities, and the halting rule's state has no entry 'mass'")
    return shares


def _log(shares: Tensor) -> Tensor:
    return shares.clamp(min=1e-12).log()  # a gate that saturates gives shares of exactly 0
