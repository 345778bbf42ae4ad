"""What one run's folder says of it: its figures at each step, with the FLOPs and the time spent by then."""

import functools
import hashlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from looplm.experiments.evaluation import stored_results
from looplm.plan import parameters
from looplm.spec import ModelSpec
from looplm.spec.recipe_file import Table
from looplm.train.budget import step_flops
from looplm.train.folder import LOG
from looplm.train.logs import Entry, Logs
from looplm.train.record import RunRecord, read_record, recorded_spec, stage_settings
from looplm.train.schedule import Schedule, scheduled
from looplm.train.settings import StageSettings
from looplm.train.stages import checked
from looplm.util.errors import LooplmError, LooplmWarning
from looplm.util.files import reading


class Point(NamedTuple):
    """A step. What it has spent counts from the start of this run, and not of the model that it began with."""

    steps: int
    tokens: int
    flops: int | None
    seconds: float
    figures: dict[str, float]  # "training_loss" or "training_reward", and any of "loss", "bits_per_byte" and "reward"


@dataclass
class History:
    folder: Path
    points: list[Point]
    finished: bool = False
    parameters: int | None = None
    tokenizer: str | None = None  # a digest
    data: str | None = None  # the fingerprint of the last stage's, for training and validation
    evaluations: list[Table] = field(default_factory=list)

    def measured(self, figure: str) -> list[Point]:
        return [point for point in self.points if figure in point.figures]


def read_history(folder: Path) -> History:
    """A run that has not saved yet has only its log, from which its size and its FLOPs cannot be told."""
    record = read_record(folder)
    spec = _spec(record, folder) if record else None
    flops = _flops_counter(record, spec) if record and spec else None
    with reading(folder / LOG):
        history = History(folder, _points(Logs(folder), flops))
    if not record or not history.points:
        return history
    stages = [stage_settings(record, number) for number in range(1, len(record["defaults"]) + 1)]
    history.finished = history.points[-1].steps >= sum(stage["steps"] for stage in stages)
    history.parameters = parameters(spec).total if spec else None
    history.data = stages[-1]["data"]
    history.evaluations = stored_results(folder)
    tokenizer = folder / "tokenizer.json"
    if tokenizer.is_file():
        with reading(tokenizer):
            history.tokenizer = hashlib.sha256(tokenizer.read_bytes()).hexdigest()
    return history


def _spec(record: RunRecord, folder: Path) -> ModelSpec | None:
    try:
        return recorded_spec(record["identity"])
    except LooplmError as error:  # such as for a user's part that is not loaded
        warnings.warn(f"{folder}: its parameters and FLOPs are left out: {error}", LooplmWarning, 2)
        return None


def _flops_counter(record: RunRecord, spec: ModelSpec) -> Callable[[int, int], int] | None:
    """The FLOPs of a step, from its stage's number and its depth. RL's depend on what it sampled."""
    schedules = {}
    for number in range(1, len(record["defaults"]) + 1):
        stored = stage_settings(record, number)
        if "objective" not in stored:
            return None
        fields = {key: value for key, value in stored.items() if key in Schedule.__dataclass_fields__}
        try:
            with warnings.catch_warnings(action="ignore"):  # they were given when it trained
                schedule = scheduled(checked(StageSettings, fields), spec)
        except LooplmError:  # a user's objective that is not loaded
            return None
        schedules[number] = replace(schedule, teacher_flops=record.get("teacher_flops", {}).get(number, 0))
    return functools.cache(lambda number, loops: step_flops(spec, schedules[number], loops))


def _points(logs: Logs, count_flops: Callable[[int, int], int] | None) -> list[Point]:
    points = []
    tokens = 0
    flops = 0
    seconds = 0.0
    for entry in logs.entries():
        tokens += round(entry["tokens_per_second"] * entry["seconds"])
        seconds += entry["seconds"]
        if count_flops:
            flops += count_flops(entry["stage"], entry["loops"])
        points.append(Point(entry["step"], tokens, flops if count_flops else None, seconds, _figures(entry)))
    return points


def _figures(entry: Entry) -> dict[str, float]:
    validation = entry.get("validation", {})
    figures = {
        "training_loss": entry.get("loss"),
        "loss": validation.get("loss"),
        "bits_per_byte": validation.get("bits_per_byte"),
        "training_reward": entry.get("reward"),
        "reward": entry.get("validation_reward"),
    }
    return {name: value for name, value in figures.items() if value is not None}
