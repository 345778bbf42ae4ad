"""Finds the data that a source names."""

import glob
import math
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from looplm.data.readers import READERS, RECORDS, Schema, arrow_records, extension, optional, read_file
from looplm.tasks import Task, is_task, open_task
from looplm.util.errors import LooplmError, LooplmWarning
from looplm.util.hub import limit_timeouts

type Source = str | os.PathLike[str]
type Sources = Source | Sequence[Source] | Mapping[str, float]  # a mapping gives each source's share of the rows

_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|thumbs\.db|desktop\.ini", re.IGNORECASE)
_HUB_SETTINGS = ("name", "split", "revision", "data_dir", "data_files")


class Files:
    """Records that are stored in files."""

    is_on_hub = False

    def __init__(self, name: str, paths: list[Path]) -> None:
        self.name = name
        self.paths = paths
        self.skipped: list[Path] = []  # files that it names, and that are read under another name
        self.named_twice = False  # whether some file of it has another name in the data

    def streams(self, schema: Schema = RECORDS) -> list[Iterator[Any]]:
        return [read_file(path, schema) for path in self.paths]


class HubData(Files):
    is_on_hub = True

    def __init__(self, source: str) -> None:
        repository, _, rest = source.removeprefix("hf:").partition(":")
        settings = {"split": "train"}
        for item in filter(None, rest.split(",")):
            key, _, value = item.partition("=")
            if key not in _HUB_SETTINGS:
                raise LooplmError(f"{source}: unknown setting {key!r:.40}; there are {', '.join(_HUB_SETTINGS)}")
            settings[key] = value
        datasets = optional("datasets")
        limit_timeouts()
        try:
            self._rows = datasets.load_dataset(repository, **settings)
        except Exception as error:  # the library passes on its readers' and its HTTP client's errors
            raise LooplmError(f"cannot load the data set {source}: {' '.join(str(error).split())[:300]}") from error
        super().__init__(source, [Path(file["filename"]) for file in self._rows.cache_files])

    def streams(self, schema: Schema = RECORDS) -> list[Iterator[Any]]:
        return [arrow_records(self._rows, self._rows.data.schema, self.name, schema)]


def open_sources(sources: Sources) -> tuple[list[Files | Task], list[float] | None]:
    """The sources, and their weights if they were given any. A file counts once, unless two weights ask for it."""
    listed = [sources] if isinstance(sources, str | os.PathLike) else sources
    if not isinstance(listed, Mapping | list | tuple) or not listed:
        raise LooplmError(f"data is a file, a folder, hf:owner/name or task:NAME, or several, not {sources!r:.60}")
    if not isinstance(listed, Mapping):
        return _each_file_once([_open(source) for source in listed]), None
    for source, weight in listed.items():
        if not isinstance(weight, int | float) or not 0 < weight < math.inf:
            raise LooplmError(f"the weight of {source} must be a number above 0, not {weight!r:.40}")
    return [each for source in listed for each in _each_file_once([_open(source)])], list(listed.values())


def _each_file_once(sources: list[Files | Task]) -> list[Files | Task]:
    """Links, and sources that overlap, give a file several names. The first is kept."""
    owners: dict[object, Files] = {}
    kept: list[Files | Task] = []
    for source in sources:
        if isinstance(source, Task | HubData):  # the splits and slices of a data set share files
            kept.append(source)
            continue
        paths = source.paths
        source.paths = []
        for path in paths:
            identity = _identity(path)
            if identity in owners:
                owners[identity].named_twice = True
                source.skipped.append(path)
            else:
                owners[identity] = source
                source.paths.append(path)
        if source.paths:
            kept.append(source)
    return kept


def _identity(path: Path) -> object:
    """The same for every name of a file or folder."""
    with suppress(OSError):  # reading it will say why
        status = path.stat()
        if status.st_ino:  # some network drives have none
            return status.st_dev, status.st_ino
    return os.path.realpath(path)


def _open(source: Source) -> Files | Task:
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise LooplmError(f"a source of data is a file, a folder, hf:owner/name or task:NAME, not {source!r:.60}")
    name = os.fspath(source)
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
    matches = [Path(each) for each in glob.glob(str(path), recursive=True) if os.path.isfile(each)]
    if matches:
        return Files(name, sorted(matches, key=Path.as_posix))
    if is_task(name):
        raise LooplmError(f"no such file or folder: {name} (for the generated task, write task:{name})")
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not os.path.isdir(path.parent) and extension(path) not in READERS:
        return HubData(name)
    raise LooplmError(f"no such file or folder: {path}")


def _data_files(folder: Path) -> list[Path]:
    files = [path for path in _walk(folder, ()) if not _ABOUT_THE_DATA.fullmatch(path.name)]
    found = [path for path in files if extension(path) in READERS]
    others = [path for path in files if extension(path) not in READERS]
    if not found:
        advice = f"; to read others as text, give a pattern such as '{folder}/**/*{others[0].suffix}'" if others else ""
        raise LooplmError(f"{folder} holds no {', '.join(READERS)} file{advice}")
    if others:
        message = f"{folder}: files of unknown format are left out, {len(others)} in all, such as {others[0].name}"
        warnings.warn(message, LooplmWarning, stacklevel=2)
    return found


def _walk(folder: Path, above: tuple[object, ...]) -> Iterator[Path]:
    """The files below a folder that are not hidden or in a training run, in the same order on every machine."""
    identity = _identity(folder)
    if identity in above:  # a link leads back up
        return
    try:
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError as error:
        warnings.warn(f"{folder} is left out: {error.strerror}", LooplmWarning, stacklevel=2)
        return
    for name in names:
        path = folder / name
        if not os.path.isdir(path):
            yield path
        elif not os.path.exists(path / "training" / ".lock"):
            yield from _walk(path, (*above, identity))
