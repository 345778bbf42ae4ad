"""How the state passes from one loop to the next."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from looplm.model.layers import Linear, Norm, Part, constant
from looplm.model.rows import Rows, State
from looplm.spec import ModelSpec


class Carry(Part):
    """The next loop starts where the last one ended."""

    from_previous_position = False  # whether a loop continues the token before, and not this token's last loop

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()

    def begin(self, x: Tensor, noise: Tensor, rows: Rows) -> State:
        return {"hidden": x}

    def enter(self, state: State, rows: Rows) -> Tensor:
        return state["hidden"]

    def leave(self, state: State, hidden: Tensor, rows: Rows) -> Tensor:
        return hidden

    def finish(self, hidden: Tensor, rows: Rows) -> Tensor:
        return hidden


class NormCarry(Carry):
    """Nanbeige and Ouro: the final norm after every loop."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.norm = Norm(spec.width, spec.norm_eps)

    def leave(self, state: State, hidden: Tensor, rows: Rows) -> Tensor:
        return self.norm(hidden, rows)


class InputCarry(Carry):
    """The stage's input is added before every loop."""

    def begin(self, x: Tensor, noise: Tensor, rows: Rows) -> State:
        return {"hidden": x * 0.0, "source": x}

    def enter(self, state: State, rows: Rows) -> Tensor:
        return state["source"] + state["hidden"]


class ShiftCarry(InputCarry):
    """PLT: a loop continues the previous token's last loop, so all of a token's loops can run at once."""

    from_previous_position = True

    def enter(self, state: State, rows: Rows) -> Tensor:
        return state["source"] + rows.memory.previous(state["hidden"])


class GatedCarry(Carry):
    """LT2: a learned share of each loop's input skips over it."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.gates = self.declare("gates", (spec.loops, spec.width), constant(0))

    def leave(self, state: State, hidden: Tensor, rows: Rows) -> Tensor:
        return hidden + rows.ops.lookup(self.gates, rows.loop) * state["hidden"]


class AdapterCarry(Carry):
    """Huginn: a linear map of the state and the input together. It has no residual, so it is never quantised."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.adapter = Linear(2 * spec.width, spec.width, precise=True)

    def begin(self, x: Tensor, noise: Tensor, rows: Rows) -> State:
        return {"hidden": noise, "source": x}

    def enter(self, state: State, rows: Rows) -> Tensor:
        return self.adapter(rows.ops.concat(state["hidden"], state["source"]), rows)


class DecayCarry(Carry):
    """Parcae: the state decays channel by channel, which keeps the loop stable, and the input is added."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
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


CARRIES: dict[str, type[Carry]] = {
    "none": Carry,
    "norm": NormCarry,
    "input": InputCarry,
    "shift": ShiftCarry,
    "gated": GatedCarry,
    "adapter": AdapterCarry,
    "decay": DecayCarry,
}
