"""A carry of your own: each loop moves the state only part of the way, x <- x + (F(x) - x) / steps."""

from typing import Literal

from pydantic import PositiveInt

from looplm import parts


class Damped(parts.Carry):
    kind: Literal["damped"] = "damped"
    steps: PositiveInt = 4

    def build(self, spec):
        return DampedModule(self.steps)


class DampedModule(parts.CarryModule):
    def __init__(self, steps):
        super().__init__()
        self.share = 1 / steps

    def leave(self, state, hidden, rows):
        return state["hidden"] + self.share * (hidden - state["hidden"])
