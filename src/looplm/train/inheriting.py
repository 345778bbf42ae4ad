"""What a run takes over from the run whose folder is its START. A setting that is given always comes first.

The objective and the way that depths are drawn belong to the model, so they pass on to any data. On the same data
the new run is an extension, and keeps the other settings too. `steps`, `warmup`, `decay` and `ramp` shape one stage,
so they never pass on.
"""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from looplm.data import open_data, open_grids
from looplm.spec.axes import Frozen
from looplm.spec.recipe_file import Table
from looplm.train.recipe import Recipe
from looplm.train.record import Inherited, RunRecord, chosen_settings, stage_settings
from looplm.train.rows import stage_spans
from looplm.train.settings import StageSettings
from looplm.train.stages import checked
from looplm.util.errors import LooplmError

_METHOD = ("objective", "loops", "depth", "max_loops", "backprop_loops")


def nothing_inherited(recipe: Recipe) -> Inherited:
    return Inherited(run={}, stages=[{} for _ in recipe.stages])


def inherit(recipe: Recipe, earlier: RunRecord, companions: Mapping[str, bytes]) -> Inherited:
    """The settings that `recipe` leaves open and the `earlier` run settles."""
    numbers = list(range(len(stage_spans(earlier)), 0, -1))  # the last stage first
    # A closing stage that trains only the gate is not how the model was trained.
    main = [number for number in numbers if _trains_network(stage_settings(earlier, number))]
    first = recipe.stages[0]
    extended = next((number for number in main or numbers if _has_same_data(first, earlier, number, companions)), None)
    if extended is None and not main:
        return nothing_inherited(recipe)
    number = extended or main[0]
    chosen = chosen_settings(earlier, number)
    run = _run_settings(recipe, earlier) if extended else {}
    same_optimiser = _new_optimiser(recipe, run) == _stored_optimiser(earlier)
    stages = []
    for stage in recipe.stages:
        offered = _picked(chosen, *_METHOD)
        if stage.loops:
            offered.pop("max_loops", None)  # it was for another depth
        if extended and stage.data == first.data:
            offered |= _data_settings(stage, earlier, number) | _picked(chosen, "batch", "clip")
            if same_optimiser and stage.objective is None:
                offered |= _picked(chosen, "lr") | _picked(stage_settings(earlier, number), "weight_decay")
        stages.append(left_open(offered, stage))
    return Inherited(run=run, stages=stages)


def with_inherited(recipe: Recipe, inherited: Inherited) -> Recipe:
    run, stages = completed(recipe.run, recipe.stages, inherited, str(recipe.model))
    return replace(recipe, run=run, stages=stages)


def completed[Run: Frozen, Stage: Frozen](
    run: Run, stages: list[Stage], inherited: Inherited, start: str
) -> tuple[Run, list[Stage]]:
    """The settings, with what they inherit from the run in the folder `start`."""
    where = f"the run in {start}: "
    known = [_with_defaults(stage, own, where) for stage, own in zip(stages, inherited["stages"], strict=False)]
    added = stages[len(known) :]  # for which a resumed run is about to be refused
    return _with_defaults(run, inherited["run"], where), known + added


def describe(inherited: Inherited) -> str:
    """Such as "objective per-loop, depth poisson"."""
    settings = dict(inherited["run"])
    for stage in inherited["stages"]:
        settings |= stage
    if "objective" in settings:
        settings["objective"] = settings["objective"]["kind"]
    return ", ".join(f"{key} {value}" for key, value in settings.items())


def _run_settings(recipe: Recipe, earlier: RunRecord) -> Table:
    """The seed orders the rows, so an extension needs it to go on through them."""
    lora, optimizer = _stored_optimiser(earlier)
    offered = {"seed": earlier["identity"]["seed"]}
    trains_network = all(stage.objective is None or stage.objective.trains_network for stage in recipe.stages)
    if trains_network and "lora" not in recipe.run.model_fields_set:
        offered |= {"lora": lora, "optimizer": optimizer}
    elif bool(lora) == bool(recipe.run.lora):
        offered["optimizer"] = optimizer
    return left_open(offered, recipe.run)


def _stored_optimiser(record: RunRecord) -> tuple[int | None, str]:
    return record["identity"]["lora"], record["identity"]["optimizer"]


def _new_optimiser(recipe: Recipe, inherited: Table) -> tuple[int | None, str]:
    run = recipe.run.model_copy(update=inherited)
    return run.lora, run.optimizer_name


def _data_settings(stage: StageSettings, earlier: RunRecord, number: int) -> Table:
    """How stage `number` of the earlier run read its data. 0.2.1 stored neither `mix` nor `validation`."""
    extra = earlier["extra_data"][number - 1] if "extra_data" in earlier else stage.extra_data
    own = ("symmetries", "blanks") if _is_in_place(earlier) else ("context", "overlong")
    return _picked(stage_settings(earlier, number), *own) | extra


def _is_in_place(run: RunRecord) -> bool:
    return bool(run["identity"].get("model.in_place"))


def _has_same_data(stage: StageSettings, earlier: RunRecord, number: int, companions: Mapping[str, bytes]) -> bool:
    """Data counts by its content: read as the earlier stage read its own, it must give the same corpus."""
    try:
        with warnings.catch_warnings(action="ignore"):  # they come again when the data is opened for training
            settings = _data_settings(stage, earlier, number)
            if _is_in_place(earlier):
                corpus = open_grids(stage.data, validation=settings["validation"])
            else:
                prefix_lm = bool(earlier["identity"].get("model.prefix_lm"))
                corpus = open_data(stage.data, companions, prefix_lm=prefix_lm, **settings)
    except LooplmError:  # the earlier stage's data did open in that way
        return False
    return bool(corpus.fingerprint == stage_settings(earlier, number)["data"])


def _trains_network(settings: Table) -> bool:
    try:
        objective = checked(StageSettings, _picked(settings, "objective")).objective
    except LooplmError:  # a user's objective that is not loaded is refused only if it is inherited
        return True
    return objective is None or objective.trains_network


def _picked(settings: Table, *keys: str) -> Table:
    return {key: settings[key] for key in keys if key in settings}


def left_open(offered: Table, given: Frozen) -> Table:
    return {key: value for key, value in offered.items() if key not in given.model_fields_set and value is not None}


def _with_defaults[F: Frozen](given: F, inherited: Table, where: str) -> F:
    own: dict[str, Any] = {key: getattr(given, key) for key in given.model_fields_set}
    return checked(type(given), inherited | own, where)
