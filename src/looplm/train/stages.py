"""From a recipe's tables and the options given with it to checked settings: one set for the run, one for each stage.

`train` and `rl` both read their settings here. An option replaces the recipe's table, and a stage's own key replaces
both. The exception is the budget, such as `steps`: as an option it is the whole run's, and the stages share it.
A budget replaces one in any other unit.
"""

import difflib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pydantic import ValidationError

from looplm.spec.axes import Frozen
from looplm.spec.model import describe
from looplm.spec.recipe_file import EXPERIMENT_KEYS, RecipeFile, Table
from looplm.train.settings import BUDGET_UNITS, Optimising, RunSettings
from looplm.util.errors import LooplmError


@dataclass(frozen=True)
class SettingsReader[Run: RunSettings, Stage: Optimising]:
    table: str  # the name of the recipe's table of settings
    run_type: type[Run]
    stage_type: type[Stage]

    def read(self, file: RecipeFile, options: Table, name: str | None = None) -> tuple[Run, list[Stage]]:
        """`name` is the file's, so that it is blamed for its own faults alone. An option of None is not given."""
        options = {key: value for key, value in options.items() if value is not None}
        with suggesting(""):
            budget = {key: value for key, value in options.items() if key in BUDGET_UNITS}
            self._split(options)
        options = {key: value for key, value in options.items() if key not in budget}
        with suggesting(f"{name}: " if name else ""):
            run, shared = self._split(file.settings | options)
            stages = [self._stage(shared, own, number) for number, own in enumerate(file.stages, 1)]
        for key in options:
            if all(key in own for own in file.stages):
                raise LooplmError(f"--{key.replace('_', '-')} would do nothing: every stage of the recipe sets its own")
        return run, _sharing(stages, *checked(self.stage_type, budget).budget) if budget else stages

    def knows(self, key: str) -> bool:
        return key in self.run_type.model_fields or key in self.stage_type.model_fields

    def _split(self, settings: Table) -> tuple[Run, Table]:
        """The whole run's settings, and the rest, which every stage starts from."""
        whole_run = {key: value for key, value in settings.items() if key in self.run_type.model_fields}
        shared = {key: value for key, value in settings.items() if key not in whole_run}
        self._checked_stage(shared)
        return checked(self.run_type, whole_run), shared

    def _stage(self, shared: Table, own: Table, number: int) -> Stage:
        where = f"stage {number}: "
        for key in own:
            if key in self.run_type.model_fields:
                raise LooplmError(f"{where}'{key}' holds for the whole run, so it belongs under [{self.table}]")
        return self._checked_stage(overridden(shared, own), where)

    def _checked_stage(self, fields: Table, where: str = "") -> Stage:
        stage = checked(self.stage_type, fields, where)
        units = [unit for unit in BUDGET_UNITS if unit in fields]
        if len(units) > 1:
            raise LooplmError(f"{where}give one budget, and not both {units[0]} and {units[1]}")
        return stage


def overridden(settings: Table, changes: Table) -> Table:
    """`settings | changes`, but that a budget replaces one in any unit."""
    replaced = BUDGET_UNITS if any(unit in changes for unit in BUDGET_UNITS) else ()
    return {key: value for key, value in settings.items() if key not in replaced} | changes


def checked[F: Frozen](kind: type[F], fields: Table, where: str = "") -> F:
    try:
        return kind(**fields)
    except ValidationError as error:
        raise LooplmError(where + describe(error)) from None


def _sharing[Stage: Optimising](stages: list[Stage], unit: str, total: float) -> list[Stage]:
    """The stages, with a budget of `total` in their own proportions."""
    units = dict.fromkeys(stage.budget[0] for stage in stages)
    if len(units) > 1:
        raise LooplmError(f"--{unit} cannot be shared among stages whose budgets are in {' and '.join(units)}")
    written = [stage.budget[1] for stage in stages]
    shares = (
        _whole_steps(written, int(total)) if unit == "steps" else [total * (each / sum(written)) for each in written]
    )
    shared = []
    for stage, share in zip(stages, shares, strict=True):
        own = {key: getattr(stage, key) for key in stage.model_fields_set}
        shared.append(checked(type(stage), overridden(own, {unit: share})))
    return shared


def _whole_steps(written: list[float], total: int) -> list[int]:
    """`total` in the proportions of `written`. Each gets at least one."""
    if total < len(written):
        raise LooplmError(f"--steps {total} is too few for the recipe's {len(written)} stages")
    start = 0
    steps = []
    for number in range(1, len(written) + 1):
        later_stages = len(written) - number
        end = round(total * sum(written[:number]) / sum(written))
        end = min(max(end, start + 1), total - later_stages)
        steps.append(end - start)
        start = end
    return steps


@contextmanager
def suggesting(where: str) -> Iterator[None]:
    """Put `where` before a complaint, and after an unknown key the nearest known one."""
    try:
        yield
    except LooplmError as error:
        raise LooplmError(f"{where}{error}{_hint(str(error))}") from None


def _hint(complaint: str) -> str:
    unknown = re.search(r"unknown key '(?:.*\.)?(.*?)'", complaint)
    if not unknown:
        return ""
    known = _field_names(Frozen) | {"preset", "size", "model", "train", "stages", *EXPERIMENT_KEYS}
    nearest = difflib.get_close_matches(unknown[1].lower(), known - {unknown[1]}, 1)
    return f"; did you mean '{nearest[0]}'?" if nearest else ""


def _field_names(kind: type[Frozen]) -> set[str]:
    """Of `kind` and of every class derived from it."""
    return set(kind.model_fields).union(*map(_field_names, kind.__subclasses__()))
