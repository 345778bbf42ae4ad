"""Turns START, which is a design's name, a TOML file or a MODEL, and the settings given with it, into a recipe."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from looplm.spec import PRESETS, ModelSpec, design
from looplm.spec.axes import Frozen
from looplm.spec.design import MAX_FILE_BYTES
from looplm.spec.model import describe
from looplm.train.settings import Optimising, RunSettings, StageSettings
from looplm.util.errors import LooplmError
from looplm.util.files import reading

TRAINING_SIZE = 3  # of a preset that is named without one
MAX_STAGES = 100
_DESIGN_KEYS = ("size", "vocab_size")  # the settings that change a design


@dataclass(frozen=True)
class Recipe:
    model: str | None  # the checkpoint to start from, or else
    design: dict[str, Any]  # the keys of a design file
    run: RunSettings
    stages: list[StageSettings]

    def spec(self, **changes: Any) -> ModelSpec:
        fields = self.design | changes
        return design(fields.pop("preset", "vanilla"), **fields)


def read_recipe(start: str | os.PathLike[str], given: dict[str, Any]) -> Recipe:
    """`given` replaces the file's `[train]` table, but not what a stage sets. Its `steps` are the whole run's."""
    name = os.fspath(start)
    given = {key: value for key, value in given.items() if value is not None}
    with suggesting(""):
        _split({key: value for key, value in given.items() if key not in _DESIGN_KEYS})
    if name.lower().endswith(".toml"):
        fields = read_toml(Path(name).expanduser())
        with suggesting(f"{name}: "):
            _assemble(dict(fields), {})  # so that the file is blamed for its own faults alone
    elif isinstance(start, str) and name in PRESETS:
        fields = {"preset": name, "size": TRAINING_SIZE}
    elif re.fullmatch(r"[\w-]+", name) and name != "demo" and not os.path.exists(name):
        raise LooplmError(f"{name!r} is neither a design nor a folder; the designs are {', '.join(PRESETS)}")
    else:
        fields = {"model": name}
    recipe = _assemble(fields, given)
    if missing := [index for index, stage in enumerate(recipe.stages, 1) if stage.data is None]:
        raise LooplmError(f"{f'stage {missing[0]} has' if len(recipe.stages) > 1 else 'there is'} no data; give --data")
    return recipe


def read_toml(path: Path) -> dict[str, Any]:
    with reading(path):
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError("a recipe is at most 1 MiB")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))


def _assemble(fields: dict[str, Any], given: dict[str, Any]) -> Recipe:
    model, table, own = fields.pop("model", None), fields.pop("train", {}), fields.pop("stages", [{}])
    if not isinstance(table, dict) or not isinstance(own, list) or not all(isinstance(each, dict) for each in own):
        raise LooplmError("settings go under [train], and each stage under [[stages]]")
    if not 1 <= len(own) <= MAX_STAGES:
        raise LooplmError(f"a recipe has 1 to {MAX_STAGES} stages")
    if misplaced := [key for key in fields if key not in ModelSpec.model_fields and key in _settings()]:
        raise LooplmError(f"'{misplaced[0]}' belongs under [train]")
    fields |= {key: given[key] for key in _DESIGN_KEYS if key in given}
    given = {key: value for key, value in given.items() if key not in _DESIGN_KEYS}
    if model is not None and not isinstance(model, str):
        raise LooplmError(f"model is a folder, a Hugging Face id or 'demo', not {model!r:.60}")
    if model is not None and fields:
        key = next(iter(fields))
        settled = key in ("preset", "size", *ModelSpec.model_fields)
        raise LooplmError(
            f"'{key}' is for a new design, and {model} has its own" if settled else f"unknown key '{key}'"
        )
    if model is None and "loops" in given:
        fields["loops"] = given["loops"]
    total = given.pop("steps", None)
    if idle := [key for key in given if all(key in stage for stage in own)]:
        raise LooplmError(f"--{idle[0].replace('_', '-')} would do nothing: every stage of the recipe sets its own")
    run, shared = _split(table | given)
    stages = []
    for index, stage in enumerate(own, 1):
        if whole_run := [key for key in stage if key in RunSettings.model_fields]:
            raise LooplmError(f"stage {index}: '{whole_run[0]}' holds for the whole run, so it belongs under [train]")
        stages.append(checked(StageSettings, shared | stage, f"stage {index}: "))
    recipe = Recipe(model, fields, run, sharing(stages, total) if total else stages)
    if model is None:
        recipe.spec()
    return recipe


def _split(settings: dict[str, Any]) -> tuple[RunSettings, dict[str, Any]]:
    """The whole run's settings, and the rest, which every stage starts from."""
    shared = {key: value for key, value in settings.items() if key not in RunSettings.model_fields}
    checked(StageSettings, shared)
    return checked(RunSettings, {key: value for key, value in settings.items() if key not in shared}), shared


def checked[F: Frozen](kind: type[F], fields: dict[str, Any], where: str = "") -> F:
    try:
        return kind(**fields)
    except ValidationError as error:
        raise LooplmError(where + describe(error)) from None


def sharing[S: Optimising](stages: list[S], total: int) -> list[S]:
    """The stages, stretched to `total` steps in their own proportions. Each keeps at least one."""
    if total < len(stages):
        raise LooplmError(f"--steps {total} is too few for the recipe's {len(stages)} stages")
    marks = list(accumulate((stage.steps for stage in stages), initial=0))
    ends = [0]
    for index, mark in enumerate(marks[1:], 1):
        ends.append(min(max(round(total * mark / marks[-1]), ends[-1] + 1), total - len(stages) + index))
    return [stage.model_copy(update={"steps": b - a}) for stage, (a, b) in zip(stages, pairwise(ends), strict=True)]


def _settings() -> set[str]:
    return {*RunSettings.model_fields, *StageSettings.model_fields}


def _field_names(kind: type[Frozen]) -> set[str]:
    return set(kind.model_fields).union(*map(_field_names, kind.__subclasses__()))


@contextmanager
def suggesting(where: str) -> Iterator[None]:
    try:
        yield
    except LooplmError as error:
        hint = ""
        if unknown := re.search(r"unknown key '(?:.*\.)?(.*?)'", str(error)):
            known = (_field_names(Frozen) | {"preset", "size", "model", "train", "stages"}) - {unknown[1]}
            hint = "".join(
                f"; did you mean '{key}'?" for key in difflib.get_close_matches(unknown[1].lower(), known, 1)
            )
        raise LooplmError(f"{where}{error}{hint}") from None
