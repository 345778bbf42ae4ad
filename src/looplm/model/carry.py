"""How the state passes from one loop to the next."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from looplm.model.layers import Linear, Norm, Part, PlainNorm, UnitNorm, constant, normal
from looplm.model.rows import Rows, State
from looplm.spec import ModelSpec


class CarryModule(Part):
    """The next loop starts where the last one ended. Other carries override some of these steps."""

    def begin(self, x: Tensor, noise: Tensor, rows: Rows) -> State:
        """The state before the first loop, from the stage's input. `noise` is for a `RandomStateCarry` alone."""
        return {"hidden": x}

    def enter(self, state: State, rows: Rows) -> Tensor:
        """The first block's input."""
        return state["hidden"]

    def leave(self, state: State, hidden: Tensor, rows: Rows) -> Tensor:
        """The new "hidden", given the state before the loop and the last block's output."""
        return hidden

    def update(self, state: State, hidden: Tensor, rows: Rows) -> State:
        """Likewise, but every entry that changes."""
        return {"hidden": self.leave(state, hidden, rows)}

    def finish(self, hidden: Tensor, rows: Rows) -> Tensor:
        """The stage's output."""
        return hidden


class NormCarry(CarryModule):
    """Nanbeige and Ouro: the final norm after every loop."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.norm = Norm(spec.width, spec.norm_eps)

    def leave(self, state: State, hidden: Tensor, rows: Rows) -> Tensor:
        return self.norm(hidden, rows)


class InputCarry(CarryModule):
    """The stage's input is added before every loop."""

    def begin(self, x: Tensor, noise: Tensor, rows: Rows) -> State:
        return {"hidden": x * 0.0, "source": x}

    def enter(self, state: State, rows: Rows) -> Tensor:
        return state["source"] + state["hidden"]


class ShiftCarry(InputCarry):
    """PLT: a loop continues the previous token's last loop, so all of a token's loops can run at once."""

    def enter(self, state: State, rows: Rows) -> Tensor:
        return state["source"] + rows.memory.previous(state["hidden"])


class NormedInputCarry(InputCarry):
    """The state is normed after every loop, so the input counts for as much at any depth."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.norm = PlainNorm(spec.width, spec.norm_eps)

    def leave(self, state: State, hidden: Tensor, rows: Rows) -> Tensor:
        return self.norm(hidden, rows)


class UnitInputCarry(CarryModule):
    """Dory: the loop starts from its input, which is added before every loop. Both have length 1."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.norm = UnitNorm(spec.width, spec.norm_eps)

    def begin(self, x: Tensor, noise: Tensor, rows: Rows) -> State:
        return dict.fromkeys(("hidden", "source"), self.norm(x, rows))

    def enter(self, state: State, rows: Rows) -> Tensor:
        return state["source"] + state["hidden"]

    def leave(self, state: State, hidden: Tensor, rows: Rows) -> Tensor:
        return self.norm(hidden, rows)


class RestartCarry(CarryModule):
    """Every loop starts from the stage's input."""

    def begin(self, x: Tensor, noise: Tensor, rows: Rows) -> State:
        return dict.fromkeys(("hidden", "source"), x)

    def enter(self, state: State, rows: Rows) -> Tensor:
        return state["source"]


class GatedCarry(CarryModule):
    """LT2: a learned share of each loop's input skips over it."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.gates = self.declare("gates", (spec.loops, spec.width), constant(0))

    def leave(self, state: State, hidden: Tensor, rows: Rows) -> Tensor:
        return hidden + rows.ops.lookup(self.gates, rows.loop) * state["hidden"]


class PartialCarry(CarryModule):
    """Smaller steps of the same flow, which a model that was never trained to loop takes far better than whole ones."""

    def __init__(self, step: float) -> None:
        super().__init__()
        self.step = step

    def leave(self, state: State, hidden: Tensor, rows: Rows) -> Tensor:
        return state["hidden"] + (hidden - state["hidden"]) * self.step


class SlowCarry(CarryModule):
    """HRM and TRM: "hidden" is the slow state, which each loop renews from both. An inner loop renews "fast"."""

    def __init__(self, spec: ModelSpec, inject_input: bool) -> None:
        super().__init__()
        self.inject_input = inject_input
        self.norm = PlainNorm(spec.width, spec.norm_eps)
        self.fast_start = self.declare("fast_start", (spec.width,), normal(1.0))
        if inject_input:
            self.slow_start = self.declare("slow_start", (spec.width,), normal(1.0))
        self.slowed = dict.fromkeys(self.initializers, 0.0)  # the starts are drawn once, and never trained

    def begin(self, x: Tensor, noise: Tensor, rows: Rows) -> State:
        zero = x * 0.0
        if self.inject_input:
            return {"hidden": zero + self.slow_start, "fast": zero + self.fast_start, "source": x}
        return {"hidden": x, "fast": zero + self.fast_start}

    def leave(self, state: State, hidden: Tensor, rows: Rows) -> Tensor:
        return self.norm(hidden, rows)


class FastCarry(CarryModule):
    """The inner loop under a `SlowCarry`. It hands on the sum of both states."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.norm = PlainNorm(spec.width, spec.norm_eps)

    def begin(self, x: Tensor, noise: Tensor, rows: Rows) -> State:
        return {"hidden": x, "slow": x}

    def enter(self, state: State, rows: Rows) -> Tensor:
        both = state["fast"] + state["slow"]
        return both + state["source"] if "source" in state else both

    def update(self, state: State, hidden: Tensor, rows: Rows) -> State:
        fast = self.norm(hidden, rows)
        return {"fast": fast, "hidden": fast + state["slow"]}


class AdapterCarry(CarryModule):
    """Huginn: a linear map of the state and the input together. It has no residual, so it is never quantised."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.adapter = Linear(2 * spec.width, spec.width, precise=True)

    def begin(self, x: Tensor, noise: Tensor, rows: Rows) -> State:
        return {"hidden": noise, "source": x}

    def enter(self, state: State, rows: Rows) -> Tensor:
        return self.adapter(rows.ops.concat(state["hidden"], state["source"]), rows)


class DecayCarry(CarryModule):
    """Parcae: the state decays channel by channel, which keeps the loop stable, and the input is added."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.norm = Norm(spec.width, spec.norm_eps)
        self.log_rate = self.declare("log_rate", (spec.width,), constant(0))
        self.step = self.declare("step", (spec.width,), constant(math.log(math.sqrt(5) - 1)))  # a decay of sqrt(0.2)
        self.write = Linear(spec.width, spec.width, nn.init.eye_, precise=True)
        self.read = Linear(spec.width, spec.width, precise=True)

    def begin(self, x: Tensor, noise: Tensor, rows: Rows) -> State:
        return {"hidden": noise, "source": self.write(self.norm(x, rows), rows) * F.softplus(self.step)}

    def enter(self, state: State, rows: Rows) -> Tensor:
        return state["hidden"] * torch.exp(-F.softplus(self.step) * self.log_rate.exp()) + state["source"]

    def finish(self, hidden: Tensor, rows: Rows) -> Tensor:
        return self.read(hidden, rows)
