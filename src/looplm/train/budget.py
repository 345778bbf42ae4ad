"""How many steps a stage takes, when its budget is in tokens, FLOPs, epochs or minutes.

The first three are turned into steps before the run starts. Minutes cannot be: a `Clock` times the steps, and keeps
the stage's length at the number that fit. The rate follows the share of that length, so it ends its decay on time.
"""

import functools
import math
from dataclasses import replace
from statistics import fmean

import torch

from looplm.plan import training_flops
from looplm.spec import ModelSpec
from looplm.train.ranks import Ranks
from looplm.train.schedule import Schedule
from looplm.train.settings import MAX_STEPS, StageSettings
from looplm.util.errors import LooplmError

_DEPTHS_SAMPLED = 4096
_SHORTEST_STEP = 0.01  # seconds, assumed until a step is timed; too long a guess would cut the warm-up short


def step_flops(spec: ModelSpec, schedule: Schedule, loops: int) -> int:
    """Of a step at that depth, with every token in every loop, nothing recomputed, and any teacher's forward pass."""
    objective = schedule.objective
    loops = objective.loops_in_a_step(spec, loops)

    def forward(depth: int) -> int:
        return training_flops(spec, schedule.context, depth, depth if objective.reads_every_loop else 1) // 3

    tracked = min(loops, schedule.backprop_loops)
    backward = 2 * forward(tracked) if objective.trains_network else 0
    return schedule.batch * schedule.context * (forward(loops) + backward + schedule.teacher_flops)


def _mean_step_flops(spec: ModelSpec, schedule: Schedule) -> float:
    sample = replace(schedule, steps=_DEPTHS_SAMPLED)
    at_depth = functools.cache(functools.partial(step_flops, spec, schedule))
    return fmean(at_depth(sample.draw_depth(step)) for step in range(sample.steps))


def budget_steps(stage: StageSettings, schedule: Schedule, spec: ModelSpec, epoch_rows: int | None) -> int:
    """The nearest whole number. For minutes it is a first guess."""
    unit, amount = stage.budget
    if unit == "tokens":
        each_step = float(schedule.batch * schedule.context)
    elif unit == "flops":
        each_step = _mean_step_flops(spec, schedule)
    elif unit == "minutes":
        return max(2, _steps_within(amount, _SHORTEST_STEP))
    elif unit == "epochs":
        if not epoch_rows:
            raise LooplmError("this data has no end, so it has no epochs; give steps, tokens, flops or minutes")
        each_step = schedule.batch / epoch_rows
    else:
        return stage.steps
    steps = amount / each_step
    if steps < 0.5:
        raise LooplmError(f"a budget of {amount:g} {unit} is less than one step, which takes {each_step:.4g}")
    if steps > MAX_STEPS:
        raise LooplmError(f"a budget of {amount:g} {unit} is more than {MAX_STEPS:,} steps")
    return math.floor(steps + 0.5)


def _steps_within(minutes: float, step_seconds: float) -> int:
    return round(min(MAX_STEPS, 60 * minutes / step_seconds))


class Clock:
    """The time in each stage's steps. It is saved with the training state, so a resumed run has only the rest."""

    def __init__(self, schedules: list[Schedule], ranks: Ranks) -> None:
        self._minutes = [schedule.minutes for schedule in schedules]
        self._ranks = ranks
        self._readings = torch.zeros(len(schedules), 3, dtype=torch.float64)  # steps taken, steps timed, seconds
        self._running: int | None = None  # the stage of this process's last step
        self.is_needed = any(self._minutes)
        self.state = {"clock": self._readings} if self.is_needed else {}

    @property
    def has_timed_a_step(self) -> bool:
        return bool(self._readings[:, 1].any())

    def count(self, index: int, seconds: float) -> None:
        """A step of that stage. Its first in a process may compile, so it counts as a step of the usual length."""
        seconds = self._ranks.on_first(lambda: seconds)  # or the ranks would end at different steps
        reading = [1, 1, seconds] if index == self._running else [1, 0, 0]
        self._readings[index] += torch.tensor(reading, dtype=torch.float64)
        self._running = index

    def lengths(self) -> dict[int, int]:
        """The steps of the stages that have minutes, by index. One not yet timed goes by the pace before it."""
        lengths = {}
        pace = None
        for index, (taken, timed, seconds) in enumerate(self._readings.tolist()):
            if timed:
                pace = seconds / timed
            minutes = self._minutes[index]
            if minutes:
                fewest = int(taken) if timed else max(2, int(taken) + 1)  # it goes on until it has been timed
                lengths[index] = max(fewest, _steps_within(minutes, pace or _SHORTEST_STEP))
        return lengths
