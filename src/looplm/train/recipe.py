"""Turns START, which is a design's name, a TOML file or a MODEL, and the options given with it, into a recipe."""

import os
import re
from dataclasses import dataclass, replace
from typing import Any

from looplm.checkpoint.locate import BUNDLED
from looplm.spec import PRESETS, ModelSpec, design
from looplm.spec.recipe_file import DESIGN_SETTINGS, TRAINING_SIZE, RecipeFile, Table, read_recipe_file
from looplm.train.settings import RunSettings, StageSettings
from looplm.train.stages import SettingsReader, suggesting
from looplm.util.errors import LooplmError

_SETTINGS = SettingsReader("train", RunSettings, StageSettings)


@dataclass(frozen=True)
class Recipe:
    model: str | None  # the checkpoint to start from, or else
    design: Table  # the keys of a design file
    run: RunSettings
    stages: list[StageSettings]

    def spec(self, **changes: Any) -> ModelSpec:
        return _spec(self.design | changes)


def read_recipe(start: str | os.PathLike[str], options: Table) -> Recipe:
    """An option gives the same recipe as the same key under `[train]`."""
    file, name = open_start(start)
    if file.experiment:
        way = "`looplm train`, or `looplm.experiments.run_experiment`"
        raise LooplmError(f"{name} has '{next(iter(file.experiment))}', so it is an experiment; run it with {way}")
    return recipe_from(file, options, name)


def open_start(start: str | os.PathLike[str]) -> tuple[RecipeFile, str | None]:
    """The file that START is or stands for, and its name if it has one."""
    name = os.fspath(start) if os.fspath(start).lower().endswith(".toml") else None
    return read_recipe_file(name) if name else _named(start), name


def recipe_from(file: RecipeFile, options: Table, name: str | None) -> Recipe:
    """`name` is the file's, for complaints."""
    options = {key: value for key, value in options.items() if value is not None}
    with suggesting(f"{name}: " if name else ""):
        _check_top(file.top)
    settings_only = replace(file, settings=_without_design(file.settings))
    run, stages = _SETTINGS.read(settings_only, _without_design(options), name)
    for number, stage in enumerate(stages, 1):
        if stage.data is None:
            raise LooplmError(f"{f'stage {number} has' if len(stages) > 1 else 'there is'} no data; give --data")

    changed = replace(file, settings=file.settings | options)
    model = file.top.get("model")
    if model is not None:
        _refuse_design([key for key in changed.settings if key in DESIGN_SETTINGS], model)
        return Recipe(model, {}, run, stages)
    with suggesting(f"{name}: " if name else ""):
        _spec(file.design())  # so that the file is blamed for its own faults alone
    # A stage that sets no depth has the design's, and not that of the last stage, for which the model is built.
    loops = _spec(replace(changed, stages=[{}]).design()).loops
    stages = [stage.model_copy(update={"loops": stage.loops or loops}) for stage in stages]
    return Recipe(None, changed.design(), run, stages)


def _named(start: str | os.PathLike[str]) -> RecipeFile:
    """The file that a design's name or a MODEL stands for."""
    name = os.fspath(start)
    if isinstance(start, str) and name in PRESETS:
        return RecipeFile({"preset": name, "size": TRAINING_SIZE})
    if re.fullmatch(r"[\w-]+", name) and name not in BUNDLED and not os.path.exists(name):
        raise LooplmError(f"{name!r} is neither a design nor a folder; the designs are {', '.join(PRESETS)}")
    return RecipeFile({"model": name})


def _check_top(top: Table) -> None:
    for key in top:
        if key not in ModelSpec.model_fields and _SETTINGS.knows(key):
            raise LooplmError(f"'{key}' belongs under [train]")
    if "model" not in top:
        return
    if not isinstance(top["model"], str):
        raise LooplmError(f"model is a folder, a Hugging Face id or 'demo', not {top['model']!r:.60}")
    _refuse_design([key for key in top if key != "model"], top["model"])


def _refuse_design(keys: list[str], model: str) -> None:
    if not keys:
        return
    if keys[0] in ("preset", "size", *ModelSpec.model_fields):
        raise LooplmError(f"'{keys[0]}' is for a new design, and {model} has its own")
    raise LooplmError(f"unknown key '{keys[0]}'")


def _without_design(settings: Table) -> Table:
    return {key: value for key, value in settings.items() if key not in DESIGN_SETTINGS}


def _spec(fields: Table) -> ModelSpec:
    changes = {key: value for key, value in fields.items() if key != "preset"}
    return design(fields.get("preset", "vanilla"), **changes)
