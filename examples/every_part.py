"""One part of each kind. every_part.toml puts them all in one design:

looplm --import examples/every_part.py train examples/every_part.toml --data book.txt --out run
"""

from typing import Literal

import torch

from looplm import parts

# A carry that keeps a second entry in the state


class Momentum(parts.Carry):
    """A loop's step is added to a velocity, and the velocity to the state."""

    kind: Literal["momentum"] = "momentum"
    keep: float = 0.5

    def build(self, spec):
        return MomentumModule(spec.width, self.keep)


class MomentumModule(parts.CarryModule):
    def __init__(self, width, keep):
        super().__init__()
        self.keep = self.declare("keep", (width,), parts.constant(keep))

    def begin(self, x, noise, rows):
        return {"hidden": x, "velocity": x * 0.0}

    def update(self, state, hidden, rows):
        velocity = self.keep * state["velocity"] + (hidden - state["hidden"])
        return {"hidden": state["hidden"] + velocity, "velocity": velocity}


# A mixer


class KeysAsValues(parts.Mixer):
    """Attention with one map for both the keys and the values."""

    kind: Literal["keys-as-values"] = "keys-as-values"
    heads: int
    head_dim: int

    def cache(self):
        return parts.KeysAndValues(heads=self.heads, kv_heads=self.heads, head_dim=self.head_dim)

    def build(self, site):
        return KeysAsValuesModule(self, site)


class KeysAsValuesModule(parts.Part):
    def __init__(self, choice, site):
        super().__init__()
        inner = choice.heads * choice.head_dim
        self.query = site.linear(site.width, inner)
        self.key = site.linear(site.width, inner)
        self.out = site.linear(inner, site.width)
        self.rotary = site.positions.rotary(choice.head_dim)

    def forward(self, x, rows):
        q = self.query(x, rows)
        v = self.key(x, rows)
        if self.rotary is None:
            return self.out(rows.attend(q, v, v), rows)
        return self.out(rows.attend(self.rotary(q, rows), self.rotary(v, rows), v), rows)


# An MLP


class SquaredRelu(parts.Mlp):
    kind: Literal["squared-relu"] = "squared-relu"

    def build(self, site):
        return SquaredReluModule(self, site)


class SquaredReluModule(parts.Part):
    def __init__(self, choice, site):
        super().__init__()
        self.up = site.linear(site.width, choice.width)
        self.down = site.linear(choice.width, site.width)

    def forward(self, x, rows):
        up = self.up(x, rows)
        return self.down(up * up * (up >= 0.0), rows)


# A halting rule


class Confidence(parts.Halting):
    """A probe says how likely a loop's prediction is to be good. A token leaves once that reaches the threshold."""

    kind: Literal["confidence"] = "confidence"

    usual_threshold = 1.0  # never, unless a request gives `exit_threshold`
    predicts_at_every_loop = True  # so no token leaves in training
    objective = "calibrated"

    def build(self, spec):
        return ConfidenceModule(spec.width)


class ConfidenceModule(parts.HaltingModule):
    def __init__(self, width):
        super().__init__()
        self.probe = self.declare("probe", (width,), parts.normal(width**-0.5))

    def begin(self, x, rows):
        return {"confidence": parts.zeros(x, rows), "stop": parts.zeros(x, rows)}

    def update(self, state, hidden, rows):
        confidence = rows.ops.apply("sigmoid", rows.ops.total(hidden * self.probe))
        return {"hidden": hidden, "confidence": confidence, "stop": confidence >= rows.cutoff}


# An objective


class Calibrated(parts.Objective):
    """Every loop learns to predict, and its probe to give the probability that it gave the right token."""

    kind: Literal["calibrated"] = "calibrated"
    strength: float = 0.1

    halting = Confidence
    reads_every_loop = True

    def weights(self, run):
        return 1 / len(run.states)

    def cost(self, run, losses):
        confidences = torch.cat([state["confidence"] for state in run.states], -1)  # [batch, position, loop]
        return self.strength * (confidences - torch.exp(-losses)).square().mean(-1)
