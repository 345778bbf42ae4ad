"""Finds the data that a source names."""

import glob
import math
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from looplm.data.readers import READERS, RECORDS, Schema, extension, optional, read_file
from looplm.tasks import Task, is_task, open_task
from looplm.util.errors import LooplmError, LooplmWarning

type Source = str | os.PathLike[str]
type Sources = Source | Sequence[Source] | Mapping[str, float]  # a mapping gives each source's share of the rows

_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?", re.IGNORECASE)
_HUB_SETTINGS = ("name", "split", "revision", "data_dir", "data_files")


class Files:
    """Records that are stored in files."""

    def __init__(self, name: str, paths: list[Path]) -> None:
        self.name, self.paths = name, paths

    def streams(self, schema: Schema = RECORDS) -> list[Iterator[Any]]:
        return [read_file(path, schema) for path in self.paths]


class HubData(Files):
    def __init__(self, source: str) -> None:
        repository, _, rest = source.removeprefix("hf:").partition(":")
        settings = {key: value for key, _, value in (item.partition("=") for item in rest.split(",") if item)}
        if unknown := [key for key in settings if key not in _HUB_SETTINGS]:
            raise LooplmError(f"{source}: unknown setting {unknown[0]!r:.40}; there are {', '.join(_HUB_SETTINGS)}")
        datasets = optional("datasets")
        try:
            self._rows = datasets.load_dataset(repository, **({"split": "train"} | settings))
        except Exception as error:  # the library passes on its readers' and its HTTP client's errors
            raise LooplmError(f"cannot load the data set {source}: {' '.join(str(error).split())[:300]}") from error
        super().__init__(source, [Path(file["filename"]) for file in self._rows.cache_files])

    def streams(self, schema: Schema = RECORDS) -> list[Iterator[Any]]:
        rows = enumerate(self._rows, 1)
        return [(record for number, row in rows for record in schema.interpret(row, f"{self.name}, row {number}"))]


def open_sources(sources: Sources) -> tuple[list[Files | Task], list[float] | None]:
    """The sources, and their weights if they were given any."""
    listed = [sources] if isinstance(sources, str | os.PathLike) else sources
    if not isinstance(listed, Mapping | list | tuple) or not listed:
        raise LooplmError(f"data is a file, a folder, hf:owner/name or task:NAME, or several, not {sources!r:.60}")
    weights = list(listed.values()) if isinstance(listed, Mapping) else None
    for source, weight in zip(listed, weights or (), strict=False):
        if not isinstance(weight, int | float) or not 0 < weight < math.inf:
            raise LooplmError(f"the weight of {source} must be a number above 0, not {weight!r:.40}")
    return [_open(source) for source in listed], weights


def _open(source: Source) -> Files | Task:
    if not isinstance(source, str | os.PathLike) or not (name := os.fspath(source)):
        raise LooplmError(f"a source of data is a file, a folder, hf:owner/name or task:NAME, not {source!r:.60}")
    if name.startswith("task:"):
        return open_task(name.removeprefix("task:"))
    if name.startswith("hf:"):
        return HubData(name)
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return Files(name, _data_files(path))
    if os.path.isfile(path):
        return Files(name, [path])
    if os.path.exists(path):
        raise LooplmError(f"{path} is a pipe or a device; data is read more than once, so save it to a file")
    if matches := [Path(each) for each in sorted(glob.glob(str(path), recursive=True)) if os.path.isfile(each)]:
        return Files(name, matches)
    if is_task(name):
        raise LooplmError(f"no such file or folder: {name} (for the generated task, write task:{name})")
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not os.path.isdir(path.parent) and extension(path) not in READERS:
        return HubData(name)
    raise LooplmError(f"no such file or folder: {path}")


def _data_files(folder: Path) -> list[Path]:
    """All below the folder that are not hidden, in an order that is the same on every machine."""
    names = glob.glob("**", root_dir=folder, recursive=True)
    files = [folder / name for name in sorted(names, key=lambda name: Path(name).parts) if not (folder / name).is_dir()]
    runs = {lock.parents[1] for lock in folder.glob("*/**/training/.lock")}  # such as the --out of this very run
    files = [path for path in files if not _ABOUT_THE_DATA.fullmatch(path.name) and runs.isdisjoint(path.parents)]
    found, others = (
        [each for each in files if extension(each) in READERS],
        [each for each in files if extension(each) not in READERS],
    )
    if not found:
        advice = f"; to read others as text, give a pattern such as '{folder}/**/*{others[0].suffix}'" if others else ""
        raise LooplmError(f"{folder} holds no {', '.join(READERS)} file{advice}")
    if others:
        message = f"{folder}: files of unknown format are left out, {len(others)} in all, such as {others[0].name}"
        warnings.warn(message, LooplmWarning, stacklevel=2)
    return found
