"""From a recipe's tables and the options given with it to checked settings: one set for the run, one for each stage.

`train` and `rl` both read their settings here. An option replaces the recipe's table, and a stage's own key replaces
both. The exception is `steps`: as an option it is the whole run's, and the stages share it.
"""

import difflib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pydantic import ValidationError

from looplm.spec.axes import Frozen
from looplm.spec.model import describe
from looplm.spec.recipe_file import RecipeFile, Table
from looplm.train.settings import Optimising, RunSettings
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
            self._split(options)
        total_steps = options.pop("steps", None)
        with suggesting(f"{name}: " if name else ""):
            run, shared = self._split(file.settings | options)
            stages = [self._stage(shared, own, number) for number, own in enumerate(file.stages, 1)]
        for key in options:
            if all(key in own for own in file.stages):
                raise LooplmError(f"--{key.replace('_', '-')} would do nothing: every stage of the recipe sets its own")
        return run, _stretched(stages, total_steps) if total_steps else stages

    def knows(self, key: str) -> bool:
        return key in self.run_type.model_fields or key in self.stage_type.model_fields

    def _split(self, settings: Table) -> tuple[Run, Table]:
        """The whole run's settings, and the rest, which every stage starts from."""
        whole_run = {key: value for key, value in settings.items() if key in self.run_type.model_fields}
        shared = {key: value for key, value in settings.items() if key not in whole_run}
        checked(self.stage_type, shared)
        return checked(self.run_type, whole_run), shared

    def _stage(self, shared: Table, own: Table, number: int) -> Stage:
        where = f"stage {number}: "
        for key in own:
            if key in self.run_type.model_fields:
                raise LooplmError(f"{where}'{key}' holds for the whole run, so it belongs under [{self.table}]")
        return checked(self.stage_type, shared | own, where)


def checked[F: Frozen](kind: type[F], fields: Table, where: str = "") -> F:
    try:
        return kind(**fields)
    except ValidationError as error:
        raise LooplmError(where + describe(error)) from None


def _stretched[Stage: Optimising](stages: list[Stage], total: int) -> list[Stage]:
    """The stages, with `total` steps in their own proportions. Each keeps at least one."""
    if total < len(stages):
        raise LooplmError(f"--steps {total} is too few for the recipe's {len(stages)} stages")
    written_total = sum(stage.steps for stage in stages)
    written_end = 0
    start = 0
    stretched = []
    for number, stage in enumerate(stages, 1):
        written_end += stage.steps
        later_stages = len(stages) - number
        end = round(total * written_end / written_total)
        end = min(max(end, start + 1), total - later_stages)
        stretched.append(stage.model_copy(update={"steps": end - start}))
        start = end
    return stretched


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
    known = _field_names(Frozen) | {"preset", "size", "model", "train", "stages"}
    nearest = difflib.get_close_matches(unknown[1].lower(), known - {unknown[1]}, 1)
    return f"; did you mean '{nearest[0]}'?" if nearest else ""


def _field_names(kind: type[Frozen]) -> set[str]:
    """Of `kind` and of every class derived from it."""
    return set(kind.model_fields).union(*map(_field_names, kind.__subclasses__()))
