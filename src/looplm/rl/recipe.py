"""What a run may be told, in a recipe, on the command line and in Python alike. docs/rl.md says what each does."""

import os
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field, PositiveInt

from looplm.train.recipe import MAX_STAGES, checked, read_toml, sharing, suggesting
from looplm.train.settings import Optimising, RunSettings, Steps
from looplm.util.errors import LooplmError

_Clip = Annotated[float, Field(gt=0, lt=1)]
_NOT_HERE = ("tokenizer", "compile")  # the model has the one, and rollouts have no fixed shape for the other


class RlStage(Optimising):
    task: Any = None  # `problems.py` checks these three
    validation: Any = None
    reward: Any = None
    chat: bool | None = None
    test_seconds: Annotated[float, Field(gt=0, le=600)] = 10
    test_megabytes: Annotated[int, Field(ge=64, le=1 << 16)] = 1024

    steps: Steps = 200
    batch: Annotated[int, Field(gt=0, le=1 << 14)] = 32  # groups whose rewards differ, over all ranks
    group: Annotated[int, Field(ge=2, le=1024)] = 8
    max_groups: Annotated[int, Field(gt=0, le=1 << 18)] | None = None  # sampled in a step, to find those
    max_tokens: Annotated[int, Field(gt=0, le=1 << 24)] | None = None
    temperature: Annotated[float, Field(ge=0.05, le=10)] = 1
    exit_threshold: float | None = None

    updates: Annotated[int, Field(gt=0, le=1024)] = 2  # each on its own part of the batch
    clip_low: _Clip = 3e-4
    clip_high: _Clip = 4e-4


class RlRun(RunSettings):
    cache_bytes: PositiveInt | None = None


class Recipe(NamedTuple):
    run: RlRun
    stages: list[RlStage]


def read_recipe(path: str | os.PathLike[str] | None, given: dict[str, Any]) -> Recipe:
    """`given` replaces the file's `[rl]` table, but not what a stage sets. Its `steps` are the whole run's."""
    given = {key: value for key, value in given.items() if value is not None}
    with suggesting(""):
        _split(given)
    fields = {} if path is None else read_toml(Path(path).expanduser())
    table, own = fields.pop("rl", {}), fields.pop("stages", [{}])
    with suggesting("" if path is None else f"{path}: "):
        listed = isinstance(own, list) and all(isinstance(each, dict) for each in own)
        if fields or not isinstance(table, dict) or not listed:
            found = f", and this has '{next(iter(fields))}'" if fields else ""
            raise LooplmError(f"settings go under [rl], and each stage under [[stages]]{found}")
        if not 1 <= len(own) <= MAX_STAGES:
            raise LooplmError(f"a recipe has 1 to {MAX_STAGES} stages")
        total = given.pop("steps", None)
        if idle := [key for key in given if all(key in stage for stage in own)]:
            raise LooplmError(f"--{idle[0].replace('_', '-')} would do nothing: every stage sets its own")
        run, shared = _split(table | given)
        stages = [_stage(shared, stage, f"stage {index}: " * (len(own) > 1)) for index, stage in enumerate(own, 1)]
    return Recipe(run, sharing(stages, total) if total else stages)


def _split(settings: dict[str, Any]) -> tuple[RlRun, dict[str, Any]]:
    """The whole run's settings, and the rest, which every stage starts from."""
    if unused := [key for key in settings if key in _NOT_HERE]:
        raise LooplmError(f"'{unused[0]}' is a setting of train, and not of rl")
    shared = {key: value for key, value in settings.items() if key not in RlRun.model_fields}
    checked(RlStage, shared)
    return checked(RlRun, {key: value for key, value in settings.items() if key not in shared}), shared


def _stage(shared: dict[str, Any], own: dict[str, Any], where: str) -> RlStage:
    if whole_run := [key for key in own if key in RlRun.model_fields]:
        raise LooplmError(f"{where}'{whole_run[0]}' holds for the whole run, so it belongs under [rl]")
    stage = checked(RlStage, shared | own, where)
    if stage.task is None:
        raise LooplmError(f"{where}there is no task; give --task")
    if (stage.max_groups or stage.batch) < stage.batch:
        raise LooplmError(f"{where}max_groups {stage.max_groups} is less than the batch, {stage.batch}")
    return stage
