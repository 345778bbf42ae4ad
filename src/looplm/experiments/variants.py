"""Reads a recipe's `seeds`, `[variants.NAME]`, `[sweep]` and `[[eval]]`, and makes a plain recipe of each variant.

A variant is written like the recipe, and its keys replace the recipe's. A sweep is too, but has a list for each value,
and stands for every combination. An option replaces the recipe's setting and not a variant's, unless it is a budget.
"""

import hashlib
import itertools
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import ConfigDict, Field, StrictInt

from looplm.experiments.conversion import Conversion, read_conversion
from looplm.experiments.evaluation import Evaluation, read_evaluations
from looplm.spec.axes import Frozen
from looplm.spec.recipe_file import DESIGN_SETTINGS, MAX_STAGES, RecipeFile, Table
from looplm.train.recipe import Recipe, open_start, recipe_from
from looplm.train.settings import BUDGET_UNITS, RunSettings
from looplm.train.stages import checked, overridden, suggesting
from looplm.util.errors import LooplmError

MAX_RUNS = 10_000
_IN_BOTH_PLACES = (*DESIGN_SETTINGS, "loops")  # these mean the same at the top and under [train]
_FOR_A_NEW_MODEL = (*DESIGN_SETTINGS, "tokenizer")
_FOLDER_LETTERS = 60  # of up to four bytes each, and a name may have 255
_Sweep = dict[str, Any]


class _Written(Frozen):
    """A `[variants.NAME]` table. Its other keys are the design's."""

    model_config = ConfigDict(extra="allow")

    train: Table = Field(default_factory=dict)
    stages: Annotated[list[Table], Field(min_length=1, max_length=MAX_STAGES)] | None = None
    sweep: _Sweep = Field(default_factory=dict)
    eval: list[Table] | Table | None = None
    after: str | None = None  # the variant whose model it starts from, at the same seed
    convert: Table | str | None = None  # what is done to that model first


class _Listed(Frozen):
    seeds: Any = None
    variants: dict[str, Table] = Field(default_factory=dict)
    sweep: _Sweep = Field(default_factory=dict)
    eval: list[Table] | Table = Field(default_factory=list)


class _Seeds(Frozen):
    seeds: Annotated[list[StrictInt], Field(min_length=1)]


@dataclass(frozen=True)
class Variant:
    name: str
    table: str  # its name in the recipe, without the values of a sweep
    recipe: Recipe  # with `after`, its model only stands in for that variant's
    after: str | None
    conversion: Conversion | None
    evaluations: list[Evaluation]

    @property
    def folder_name(self) -> str:
        """Safe on every system, whatever the name."""
        name = re.sub(r"[^\w.]+", "-", self.name.casefold()).strip("-.") or "variant"
        if len(name) <= _FOLDER_LETTERS:
            return name
        digest = hashlib.sha256(name.encode()).hexdigest()[:8]  # the names of a sweep may differ only at their ends
        return f"{name[:_FOLDER_LETTERS]}-{digest}"


@dataclass(frozen=True)
class Experiment:
    variants: list[Variant]
    seeds: list[int]


def read_experiment(start: str | os.PathLike[str], options: Table, seeds: int | Sequence[int] | None) -> Experiment:
    """Every variant is checked here, so that a fault in the last does not wait for the others to train."""
    file, name = open_start(start)
    options = {key: value for key, value in options.items() if value is not None}
    if seeds is not None and "seed" in options:
        raise LooplmError("give --seed or --seeds, and not both")
    if "seed" in options:
        seeds = [options.pop("seed")]
    with suggesting(f"{name}: " if name else ""):
        listed = checked(_Listed, file.experiment)
        if listed.seeds is not None and "seed" in file.settings:
            raise LooplmError("give seeds at the top or seed under [train], and not both")
        own_seeds = _seeds([file.settings.get("seed", 0)] if listed.seeds is None else listed.seeds)
        unnamed = "" if listed.sweep else os.path.basename(os.path.abspath(start)).removesuffix(".toml")
        written = [
            (table, *each)
            for table, fields in (listed.variants or {unnamed: {}}).items()
            for each in _swept(table, fields, listed.sweep)
        ]
        variants = [_variant(file, listed, options, *each) for each in written]
        _check_together(variants)
    for key in options.keys() - set(BUDGET_UNITS):
        if all(key in _own_settings(own) for _, _, own in written):
            raise LooplmError(f"--{key.replace('_', '-')} would do nothing: every variant of the recipe sets its own")
    return Experiment(variants, own_seeds if seeds is None else _seeds(seeds))


def _seeds(given: Any) -> list[int]:
    if type(given) is int:
        if not 1 <= given <= MAX_RUNS:
            raise LooplmError(f"seeds is a list, or a number of seeds from 1 to {MAX_RUNS}, not {given}")
        return list(range(given))
    seeds = checked(_Seeds, {"seeds": given}).seeds
    return list(dict.fromkeys(checked(RunSettings, {"seed": seed}).seed for seed in seeds))


def _swept(table: str, fields: Table, shared_sweep: _Sweep) -> Iterator[tuple[str, _Written]]:
    """The name and the keys of each variant that one table stands for."""
    with suggesting(f"variant '{table}': "):
        own = checked(_Written, fields)
        own_points = list(_points(own.sweep))
    shared_points = list(_points(shared_sweep))
    if len(own_points) * len(shared_points) > MAX_RUNS:
        raise LooplmError(f"a recipe has at most {MAX_RUNS} variants")
    for own_point, shared_point in itertools.product(own_points, shared_points):
        changed = fields | {"train": own.train}
        for (place, key), value in (own_point | shared_point).items():
            changed = changed | ({"train": overridden(changed["train"], {key: value})} if place else {key: value})
        if own.after:
            changed["after"] = _name(own.after, shared_point)
        yield _name(table, own_point | shared_point), checked(_Written, changed)


def _points(sweep: _Sweep) -> Iterator[dict[tuple[str, str], Any]]:
    """Each combination of values, by ("train" or "", key)."""
    lists = {("", key): values for key, values in sweep.items() if key != "train"}
    settings = sweep.get("train", {})
    if not isinstance(settings, dict):
        raise LooplmError("a sweep's settings go under train, as in train.lr = [0.001, 0.002]")
    lists |= {("train", key): values for key, values in settings.items()}
    for (_, key), values in lists.items():
        if not isinstance(values, list) or not values:
            raise LooplmError(f"a sweep gives a list of values for '{key}', not {values!r:.60}")
    if math.prod(map(len, lists.values())) > MAX_RUNS:
        raise LooplmError(f"a recipe has at most {MAX_RUNS} variants")
    for values in itertools.product(*lists.values()):
        yield dict(zip(lists, values, strict=True))


def _name(table: str, point: dict[tuple[str, str], Any]) -> str:
    """Such as "plain, loops 4"."""
    return ", ".join(filter(None, [table, *(f"{key} {value}" for (_, key), value in point.items())]))


def _own_settings(own: _Written) -> Table:
    return {key: value for key, value in (own.model_extra or {}).items() if key in _IN_BOTH_PLACES} | own.train


def _variant(file: RecipeFile, listed: _Listed, options: Table, table: str, name: str, own: _Written) -> Variant:
    with suggesting(f"variant '{name}': " if listed.variants or listed.sweep else ""):
        if "seed" in own.train:
            raise LooplmError("every variant runs at each of the recipe's seeds, so it cannot set its own")
        if own.convert is not None and not own.after:
            raise LooplmError("convert is for the model of the variant that `after` names")
        recipe = recipe_from(*_changed(file, options, own), None)
        conversion = None if own.convert is None else read_conversion(own.convert)
        evaluations = read_evaluations(listed.eval if own.eval is None else own.eval, recipe.stages[-1].validation)
    return Variant(name, table, recipe, own.after, conversion, evaluations)


def _changed(file: RecipeFile, options: Table, own: _Written) -> tuple[RecipeFile, Table]:
    """The file with the variant's keys in it, and the options that are left to apply."""
    top = dict(own.model_extra or {})
    if own.after:
        if "model" in top:
            raise LooplmError("give model or after, and not both")
        top["model"] = own.after
    replaced = set(_own_settings(own))
    if "model" in top and "model" not in file.top:
        replaced.update(_FOR_A_NEW_MODEL)
    elif not ("preset" in top and "model" in file.top):
        top = file.top | top
    settings = {key: value for key, value in file.settings.items() if key not in replaced}
    left = {key: value for key, value in options.items() if key not in replaced or key in BUDGET_UNITS}
    if own.stages is None:  # its budget is then the whole run's, as an option's is
        left = overridden({key: value for key, value in own.train.items() if key in BUDGET_UNITS}, left)
    return replace(file, top=top, settings=overridden(settings, own.train), stages=own.stages or file.stages), left


def _check_together(variants: list[Variant]) -> None:
    earlier: dict[str, Variant] = {}  # by folder
    trained: dict[str, str] = {}  # the name of each, by all that decides its result
    for variant in variants:
        if variant.after and all(variant.after != each.name for each in earlier.values()):
            raise LooplmError(f"variant '{variant.name}' is after '{variant.after}', which is not a variant above it")
        other = earlier.setdefault(variant.folder_name, variant)
        if other is not variant:
            raise LooplmError(f"variants '{other.name}' and '{variant.name}' would share a folder; rename one")
        recipe = variant.recipe
        key = repr((recipe.model or recipe.spec(), variant.conversion, recipe.run, recipe.stages))
        if trained.setdefault(key, variant.name) != variant.name:
            raise LooplmError(f"variants '{trained[key]}' and '{variant.name}' would be the same run")


def selected(variants: list[Variant], names: Sequence[str]) -> list[Variant]:
    """Those named, with all that they come after. No names means all."""
    wanted = set()
    for name in names:
        matching = {each.name for each in variants if name in (each.name, each.table, each.folder_name)}
        if not matching:
            raise LooplmError(f"there is no variant '{name}'; there are {', '.join(repr(v.name) for v in variants)}")
        wanted |= matching
    for variant in reversed(variants):
        if variant.name in wanted and variant.after:
            wanted.add(variant.after)
    return [each for each in variants if each.name in wanted or not names]
