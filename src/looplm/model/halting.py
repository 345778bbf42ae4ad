"""Rules that decide from a row's state when it leaves the loop, and what it leaves with.

A rule adds entries to the state. "stop" is 1 for a row that leaves now. "mass", where a rule has it, is the exit
probability used up so far.
"""

import math

import torch
from torch import Tensor

from looplm.model.layers import Part, constant, device_of, normal
from looplm.model.rows import Rows, State
from looplm.spec import ModelSpec
from looplm.spec.axes import halting as rules


def zeros(x: Tensor, rows: Rows) -> Tensor:
    """A float32 column: in bfloat16, a sum of probabilities would reach 1 too early."""
    return rows.ops.total(x[..., :1]) * 0.0


class HaltingModule(Part):
    """Every row runs every loop."""

    def begin(self, x: Tensor, rows: Rows) -> State:
        """The entries that it adds to the state, from the stage's input."""
        return {}

    def update(self, state: State, hidden: Tensor, rows: Rows) -> State:
        """The entries that change, given the state before a loop and that loop's result."""
        return {"hidden": hidden}

    def readout(self, state: State) -> Tensor:
        """What a row leaves with."""
        return state["hidden"]

    def leaving(self, state: State, cutoff: float) -> Tensor:
        """Which rows leave now. It sees whole sequences, [batch, position, ...], and is never recorded."""
        return state["stop"].squeeze(-1).bool()


class Gate(HaltingModule):
    """Ouro and PonderNet: each loop takes a share of the probability left. A row leaves at a quantile of that."""

    initial_bias = 0.0

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.weight = self.declare("weight", (spec.width,), normal(spec.width**-0.5))
        self.bias = self.declare("bias", (1,), constant(self.initial_bias))

    def score(self, hidden: Tensor, rows: Rows) -> Tensor:
        return rows.ops.total(hidden * self.weight) + self.bias

    def probability(self, hidden: Tensor, rows: Rows) -> Tensor:
        return rows.ops.apply("sigmoid", self.score(hidden, rows))

    def begin(self, x: Tensor, rows: Rows) -> State:
        return dict.fromkeys(("mass", "stop"), zeros(x, rows))

    def update(self, state: State, hidden: Tensor, rows: Rows) -> State:
        mass = state["mass"] + (1 - state["mass"]) * self.probability(hidden, rows)
        return {"hidden": hidden, "mass": mass, "stop": mass >= rows.cutoff}


class Act(Gate):
    """Adaptive Computation Time: the output is a mean of the states, and the last one takes the remainder."""

    initial_bias = 1.0

    def begin(self, x: Tensor, rows: Rows) -> State:
        return super().begin(x, rows) | dict.fromkeys(("sum", "output"), x * 0.0)

    def update(self, state: State, hidden: Tensor, rows: Rows) -> State:
        remainder = 1 - state["mass"]
        share = rows.ops.minimum(self.probability(hidden, rows), remainder)
        mass = state["mass"] + share
        sums = {"sum": state["sum"] + share * hidden, "output": state["sum"] + remainder * hidden}
        return {"hidden": hidden, "mass": mass, "stop": mass >= rows.cutoff} | sums

    def readout(self, state: State) -> Tensor:
        return state["output"]


class Solved(HaltingModule):
    """Each position gives odds that the grid is wrong, and they add up. It leaves when the sum is small enough."""

    def __init__(self, model: ModelSpec, spec: rules.Solved) -> None:
        super().__init__()
        self.spec = spec
        first_bias = constant(-5 if spec.reads == "first" else 0)  # either way, far from halting
        self.weight = self.declare("weight", (model.width,), constant(0))
        self.bias = self.declare("bias", (1,), first_bias)
        if spec.q_learning:
            self.continue_weight = self.declare("continue_weight", (model.width,), constant(0))
            self.continue_bias = self.declare("continue_bias", (1,), first_bias)

    def begin(self, x: Tensor, rows: Rows) -> State:
        return dict.fromkeys(("halt", "continue") if self.spec.q_learning else ("halt",), zeros(x, rows))

    def update(self, state: State, hidden: Tensor, rows: Rows) -> State:
        changes = {"hidden": hidden, "halt": rows.ops.total(hidden * self.weight) + self.bias}
        if self.spec.q_learning:
            changes["continue"] = rows.ops.total(hidden * self.continue_weight) + self.continue_bias
        return changes

    def pooled(self, scores: Tensor) -> Tensor:
        """From [batch, position, 1] to one logit for each grid. That of "halt" is for the whole answer being right."""
        return scores[:, 0, 0] if self.spec.reads == "first" else -(-scores).logsumexp((1, 2))

    def leaving(self, state: State, cutoff: float) -> Tensor:
        logit = self.pooled(state["halt"])
        if self.spec.q_learning:
            logit = logit - self.pooled(state["continue"])
        return logit.sigmoid().unsqueeze(1) > cutoff


class ExpertChoice(HaltingModule):
    """MoR: each loop's router scores the rows, and scales what the loop adds to them.

    In training a loop takes a fixed share of the sequence, which looks at later tokens. Otherwise each row goes on
    while its own score is high enough.
    """

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.routers = self.declare("routers", (spec.loops, spec.width), normal(spec.width**-0.5))

    def begin(self, x: Tensor, rows: Rows) -> State:
        return {"score": rows.ops.total(x * self.routers[0]), "stop": zeros(x, rows)}

    def update(self, state: State, hidden: Tensor, rows: Rows) -> State:
        ops = rows.ops
        hidden = state["hidden"] + 0.1 * ops.apply("sigmoid", state["score"]) * hidden
        score = ops.total(hidden * ops.lookup(self.routers[min(1, len(self.routers) - 1) :], rows.loop))
        stop = 1 - ops.apply("sigmoid", score) >= rows.cutoff
        if self.training and rows.cutoff != math.inf:
            real = torch.ones_like(stop) if rows.real is None else rows.real.unsqueeze(-1)
            ranks = score.masked_fill(state["stop"].bool() | ~real, -math.inf).argsort(1, descending=True).argsort(1)
            taken = real.sum(1, keepdim=True) * (rows.loop_limit - 1 - rows.loop) // rows.loop_limit
            stop = ranks >= taken.clamp(min=1)
        return {"hidden": hidden, "score": score, "stop": stop}


class TokenChoice(HaltingModule):
    """MoR: one router picks each row's depth before the first loop, and its probability scales the result."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.router = self.declare("router", (spec.loops, spec.width), normal(spec.width**-0.5))

    def begin(self, x: Tensor, rows: Rows) -> State:
        scores = rows.ops.concat(*(rows.ops.total(x * direction) for direction in self.router))
        weight = 1 / rows.ops.total(rows.ops.apply("exp", scores - rows.ops.largest(scores)))
        return {"scores": scores, "weight": weight, "start": x, "stop": zeros(x, rows)}

    def update(self, state: State, hidden: Tensor, rows: Rows) -> State:
        ops = rows.ops
        scores = state["scores"]
        here = ops.total(scores * ops.lookup(torch.eye(len(self.router), device=device_of(rows)), rows.loop))
        return {"hidden": hidden, "stop": 1.0 * (here >= ops.largest(scores)) >= rows.cutoff}

    def readout(self, state: State) -> Tensor:
        return state["start"] + state["weight"] * state["hidden"]


class LatentChange(HaltingModule):
    """Huginn's cheapest rule: leave when a loop changes the state by less than a share of its size."""

    def begin(self, x: Tensor, rows: Rows) -> State:
        return {"stop": zeros(x, rows)}

    def update(self, state: State, hidden: Tensor, rows: Rows) -> State:
        ops = rows.ops
        change = hidden - state["hidden"]
        moving = ops.apply("sqrt", ops.total(change * change) / ops.total(hidden * hidden)) >= rows.cutoff
        return {"hidden": hidden, "stop": 1 - 1.0 * moving}
