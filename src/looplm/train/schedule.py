"""A stage with every default filled in: its rate and its depth at each step."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from looplm.model.network import Network
from looplm.spec import ModelSpec
from looplm.spec.axes import MAX_LOOPS
from looplm.train.methods import Objective, own_method
from looplm.train.settings import Optimising, StageSettings
from looplm.util.errors import LooplmError, LooplmWarning

STEP_TOKENS = 4096
CONTEXT = 256
_WARMUP = 0.03
_SIGMA = 0.5  # of the logarithm of a log-normal-Poisson depth's rate


def rate_share(step: int, steps: int, warmup: float, decay: float, cosine: bool = False, floor: float = 0) -> float:
    """Warm-up, a stable phase, and a decay toward `floor`. `warmup` and `decay` are shares of the steps."""
    rising = (step + 1) / max(1, warmup * steps)
    falling = min(1, (steps - step) / max(1, decay * steps))
    if cosine:
        falling = (1 - math.cos(math.pi * falling)) / 2
    return min(rising, floor + (1 - floor) * falling)


@dataclass(frozen=True)
class Schedule:
    name: str | None
    steps: int
    batch: int
    context: int
    objective: Objective
    loops: int
    depth: str
    max_loops: int
    ramp: float
    ramp_curve: str
    backprop_loops: int
    lr: float
    warmup: float
    decay: float
    weight_decay: float
    clip: float
    schedule: str = "wsd"
    decay_to: float = 0
    minutes: float | None = None  # then `steps` is an estimate, which changes as the stage runs
    average: float = 0
    micro_batch: int = 1
    recompute: bool = False
    regather: bool = False
    teacher_flops: int = 0  # for each token

    def rate(self, step: int) -> float:
        """Steps count from 0 within the stage."""
        return self.lr * rate_share(step, self.steps, self.warmup, self.decay, self.schedule == "cosine", self.decay_to)

    def draw_depth(self, step: int, *key: int) -> int:
        """It depends on `key` and the step alone, so every rank draws the same, before and after resuming."""
        done = min(1, (step + 1) / (self.ramp * self.steps)) if self.ramp else 1
        mean = max(1, math.ceil(self.loops * (done if self.ramp_curve == "linear" else 1 - math.sqrt(1 - done))))
        if self.depth == "fixed":
            return mean
        random = np.random.default_rng([*key, step])
        if self.depth == "poisson":
            drawn = max(1, random.poisson(mean))
        else:
            drawn = 1 + random.poisson(random.lognormal(math.log(mean) - _SIGMA**2 / 2, _SIGMA))
        return min(int(drawn), self.max_loops)

    @property
    def deepest(self) -> int:
        return self.loops if self.depth == "fixed" else self.max_loops


def default_ramps(given: Optimising, warms_up: bool, decay: float) -> dict[str, float]:
    """The rate's `warmup` and `decay`, each shortened to what the other leaves of the stage."""
    warmup = min(_WARMUP if warms_up else 0, 1 - (given.decay or 0))
    used = warmup if given.warmup is None else given.warmup
    if given.schedule == "cosine":  # it has no stable phase
        decay = 1
    return {"warmup": warmup, "decay": min(decay, 1 - used)}


def filled(stage: StageSettings, spec: ModelSpec, defaults: dict[str, Any]) -> StageSettings:
    """`stage` with what it leaves open taken from `defaults`, or else from the design."""
    fields = defaults | {key: getattr(stage, key) for key in stage.model_fields_set}
    loops = fields.setdefault("loops", spec.loops)
    depth = fields.setdefault("depth", spec.carry.training_depth)
    fields.setdefault("max_loops", min(4 * loops, MAX_LOOPS))
    truncated = depth != "fixed" and spec.state_std is not None
    if spec.halting.loops_between_exits > 1:  # as in HRM and TRM, only a segment's last loop takes gradients
        fields.setdefault("backprop_loops", 1)
    fields.setdefault("backprop_loops", min(8, max(4, loops // 2)) if truncated else MAX_LOOPS)
    fields.setdefault("objective", own_method(spec))
    fields.setdefault("batch", max(4, STEP_TOKENS // fields["context"]))
    return StageSettings(**fields)


def scheduled(stage: StageSettings, spec: ModelSpec) -> Schedule:
    """From a filled stage. What cannot be trained is refused."""
    schedule = Schedule(**{key: value for key, value in stage if key in Schedule.__dataclass_fields__})
    method = schedule.objective
    kind = method.kind
    truncated = schedule.backprop_loops < schedule.deepest
    if method.halting and not isinstance(spec.halting, method.halting):
        needed = repr(method.halting.kinds()[0])
        raise LooplmError(f"objective '{kind}' needs halting {needed}, and this model has '{spec.halting.kind}'")
    if spec.shape.order == "sequence" and (method.reads_every_loop or truncated):
        what = "backprop_loops" if truncated else f"objective '{kind}'"
        raise LooplmError(f"{what} needs one loop around the core, but in sequence order each block has its own")
    compares_loops = not method.trains_network or method.last_loop_share is not None
    if compares_loops and min(schedule.deepest, schedule.backprop_loops) < 2:
        raise LooplmError(f"objective '{kind}' compares successive loops, so it needs at least 2")
    if schedule.warmup + schedule.decay > 1:
        raise LooplmError(f"warmup {schedule.warmup} and decay {schedule.decay} are more than the whole stage")
    if truncated and not spec.carry.sees_input_each_loop:
        why = f"carry '{spec.carry.kind}' sees its input in the first loop alone"
        warnings.warn(f"backprop_loops leaves the embedding and any prelude untrained: {why}", LooplmWarning, 2)
    return replace(schedule, backprop_loops=min(schedule.backprop_loops, schedule.deepest))


def trained_spec(spec: ModelSpec, schedules: list[Schedule], fresh: bool) -> ModelSpec:
    """The design as it is saved: it runs at the last stage's depth, and knows the depths that it was trained at."""
    depths = [] if fresh else list(spec.trained_loops or [spec.loops])
    for each in schedules:
        any_depth = each.depth != "fixed" or each.objective.reads_every_loop or each.objective.halting
        depths += [1 if any_depth else each.loops, each.deepest]
        if threshold := each.objective.exit_threshold(spec):
            spec = spec.replace(halting=spec.halting.replace(threshold=threshold))
    moved = spec.replace(loops=schedules[-1].loops)
    if _depends_on_loops(moved) != _depends_on_loops(spec):
        moved = spec
    return moved.replace(trained_loops=(min(depths), max(depths)))


def _depends_on_loops(spec: ModelSpec) -> object:
    """All through which `loops` can be part of a model's function."""
    return [value.shape for value in Network(spec).parameters()], spec.conditioning.branch_scale(spec)
