"""Finds runs, gathers the seeds of each variant into a row, and chooses a figure by which all can be compared."""

import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev

from looplm.experiments.history import History, read_history
from looplm.experiments.layout import read_label
from looplm.spec.recipe_file import Table
from looplm.train.folder import LOG
from looplm.util.errors import LooplmError, LooplmWarning

_LEVELS = 3  # below a folder that is given, as in runs/EXPERIMENT/VARIANT/seed-0


@dataclass(frozen=True)
class Row:
    """One run, or the finished seeds of a variant."""

    name: str
    runs: list[History]


@dataclass(frozen=True)
class Comparison:
    rows: list[Row]
    metric: str  # one of a `Point`'s figures

    def report(self) -> Table:
        """Plain data. Each figure is a mean over a row's seeds, and NAME_deviation is their standard deviation."""
        return {"metric": self.metric, "runs": [self._report(row) for row in self.rows]}

    def _report(self, row: Row) -> Table:
        report: Table = {"name": row.name, "folders": [str(run.folder) for run in row.runs], "seeds": len(row.runs)}
        report["finished"] = row.runs[0].finished
        report |= _over_seeds([self._last_figures(run) for run in row.runs])
        by_setting: dict[str, list[Table]] = {}
        for run in row.runs:
            for result in run.evaluations:
                by_setting.setdefault(result["on"], []).append({key: result[key] for key in result if key != "on"})
        report["eval"] = [{"on": on, "seeds": len(each)} | _over_seeds(each) for on, each in by_setting.items()]
        return report

    def _last_figures(self, run: History) -> Table:
        last = run.points[-1]
        figures: Table = {"parameters": run.parameters, "steps": last.steps, "tokens": last.tokens}
        figures |= {"flops": last.flops, "seconds": last.seconds}
        for point in run.points:
            figures |= point.figures
        values = [point.figures[self.metric] for point in run.measured(self.metric)]
        if values and not self.metric.startswith("training"):
            figures["best"] = max(values) if self.metric == "reward" else min(values)
        return figures


def _over_seeds(figures: list[Table]) -> Table:
    """What one of them lacks is left out."""
    means = {}
    for name, first in figures[0].items():
        values = [each.get(name) for each in figures]
        numbers = [value for value in values if value is not None]
        if len(numbers) < len(values):
            continue
        means[name] = first if len(set(numbers)) == 1 else fmean(numbers)
        if len(numbers) > 1:
            means[f"{name}_deviation"] = stdev(numbers)
    return means


def compare(paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> Comparison:
    """Each path is a run of `train` or `rl`, finished or not, or a folder that has runs below it."""
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    folders = {folder.resolve(): folder for path in given for folder in _runs_at(Path(path).expanduser())}
    runs = []
    for folder in folders.values():
        run = read_history(folder)
        if run.points:
            runs.append(run)
        else:
            warnings.warn(f"{folder} has logged no step, and is left out", LooplmWarning, 2)
    if not runs:
        raise LooplmError(f"there is no run to compare; give folders that train or rl wrote, each with its {LOG}")
    return Comparison(_rows(runs), _metric(runs))


def _runs_at(path: Path) -> list[Path]:
    if not os.path.exists(path):
        raise LooplmError(f"there is no folder {path}")
    if path.name == LOG:
        return [path.parent]
    if os.path.isfile(path / LOG):
        return [path]
    found = [log.parent for depth in range(1, _LEVELS + 1) for log in path.glob("*/" * depth + LOG)]
    if not found:  # a shell's * also brings plots and notes
        warnings.warn(f"{path} is not a run and holds none, so it is left out", LooplmWarning, 3)
    return sorted(found, key=_in_recipe_order)


def _in_recipe_order(run: Path) -> tuple[Path, int, Path]:
    label = read_label(run.parent)
    return (run.parent.parent, label.position, run) if label else (run, 0, run)


def _rows(runs: list[History]) -> list[Row]:
    """A run that is unfinished has a row of its own, since it would spoil the mean of the others."""
    labels = {run.folder: read_label(run.folder.resolve().parent) for run in runs}
    experiments = {folder.resolve().parent.parent for folder, label in labels.items() if label}
    rows: dict[Path, Row] = {}
    for run in runs:
        label = labels[run.folder]
        place = run.folder.resolve()
        name = str(run.folder)
        if label:
            name = label.name if len(experiments) == 1 else f"{_within(place.parent.parent, experiments)}: {label.name}"
            if run.finished:
                place = place.parent
            else:
                name += f", {place.name}"
        rows.setdefault(place, Row(name, [])).runs.append(run)
    return list(rows.values())


def _within(folder: Path, folders: set[Path]) -> Path:
    """Its path from where the folders part, or all of it if they are on different drives."""
    shared = next((parent for parent in folder.parents if all(parent in each.parents for each in folders)), None)
    return folder.relative_to(shared) if shared else folder


def _metric(runs: Sequence[History]) -> str:
    kinds = {"reward" if run.measured("training_reward") else "loss" for run in runs}
    if len(kinds) > 1:
        raise LooplmError("runs of rl have a reward and runs of train a loss, so compare each kind by itself")
    (metric,) = kinds
    unvalidated = [run for run in runs if not run.measured(metric)]
    same_tokens = len({run.tokenizer for run in runs} - {None}) < 2
    if same_tokens and len({run.data for run in runs} - {None}) > 1:
        warnings.warn("these runs have different data, so their figures may not be comparable", LooplmWarning, 3)
    if len(unvalidated) == len(runs) or any(run.finished for run in unvalidated):
        if not same_tokens:
            warnings.warn("these runs have different tokenizers, so their losses are not comparable", LooplmWarning, 3)
        return f"training_{metric}"
    if metric == "reward" or same_tokens:
        return metric
    # Data is known only by its tokens, and a new model's tokenizer differs whenever its data does.
    message = "these runs have different tokenizers; their bits per byte are comparable only if their data is the same"
    warnings.warn(message, LooplmWarning, 3)
    return "bits_per_byte"
