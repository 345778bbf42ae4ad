"""What a run may be told, in a recipe, on the command line and in Python alike. `looplm rl --help` has each."""

import os
from typing import Annotated, Any, NamedTuple

from pydantic import Field, PositiveInt

from looplm.spec.recipe_file import RecipeFile, read_recipe_file
from looplm.train.settings import Optimising, RunSettings, Steps
from looplm.train.stages import SettingsReader
from looplm.util.errors import LooplmError

_Clip = Annotated[float, Field(gt=0, lt=1)]
_NOT_HERE = ("tokenizer", "chat_template", "compile")  # the model has its own, and rollouts have no fixed shape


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


def read_recipe(path: str | os.PathLike[str] | None, options: dict[str, Any]) -> Recipe:
    """`options` replace the file's `[rl]` table, but not what a stage sets."""
    file = RecipeFile() if path is None else read_recipe_file(path, "rl")
    if file.top:
        found = next(iter(file.top))
        raise LooplmError(f"{path}: settings go under [rl], and each stage under [[stages]], and this has '{found}'")
    for key in _NOT_HERE:
        if options.get(key) is not None or key in file.settings:
            raise LooplmError(f"'{key}' is a setting of train, and not of rl")
    run, stages = SettingsReader("rl", RlRun, RlStage).read(file, options, None if path is None else str(path))
    for number, stage in enumerate(stages, 1):
        where = f"stage {number}: " if len(stages) > 1 else ""
        if stage.task is None:
            raise LooplmError(f"{where}there is no task; give --task")
        if stage.max_groups and stage.max_groups < stage.batch:
            raise LooplmError(f"{where}max_groups {stage.max_groups} is less than the batch, {stage.batch}")
    return Recipe(run, stages)
