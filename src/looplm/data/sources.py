"""Finds the data that a source names."""

import glob
import logging
import math
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from looplm.data.columns import Columns
from looplm.data.readers import (
    ID_FILES,
    READERS,
    RECORDS,
    Schema,
    arrow_records,
    extension,
    has_columns,
    optional,
    read_file,
)
from looplm.data.records import left_out
from looplm.data.source_settings import SourceSettings, is_url, read_settings
from looplm.tasks import Task, is_task, open_task
from looplm.util.errors import LooplmError, LooplmWarning
from looplm.util.hub import limit_timeouts

type Source = str | os.PathLike[str]
type Sources = Source | Sequence[Source] | Mapping[str, float]  # a mapping gives each source's share of the rows

_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|thumbs\.db|desktop\.ini", re.IGNORECASE)
_ABOUT_SAVED_DATA = ("dataset_info.json", "dataset_dict.json", "state.json")  # beside the files of `save_to_disk`
_NUMBER_RANGE = re.compile(r"\{(\d{1,6})\.\.(\d{1,6})\}")
_LOADERS: dict[str, dict[str, Any]] = {  # what `datasets` reads a URL with, by its extension
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), {"path": "json"}),  # noqa: RUF024 (they are only read)
    ".parquet": {"path": "parquet"},
    ".arrow": {"path": "arrow"},
    ".csv": {"path": "csv", "keep_default_na": False},
    ".tsv": {"path": "csv", "keep_default_na": False, "sep": "\t"},
    ".txt": {"path": "text", "sample_by": "document"},
}


class Files:
    """Records that are stored in files. Each file is a shard."""

    is_on_hub = False

    def __init__(self, name: str, paths: list[Path], settings: SourceSettings) -> None:
        self.name = name
        self.paths = paths
        self.settings = settings
        self.columns = Columns(settings.columns)
        self.skipped: list[Path] = []  # files that it names, and that are read under another name
        self.named_twice = False  # whether some file of it has another name in the data

    @property
    def shard_count(self) -> int:
        return len(self.paths)

    def shard(self, index: int, schema: Schema = RECORDS) -> Iterator[Any]:
        fitted = self.columns.applied_to(schema)._replace(id_type=self.settings.dtype)
        if self.settings.skip_bad and schema is RECORDS:
            fitted = _forgiving(fitted)
        return self._read(index, fitted)

    def streams(self, schema: Schema = RECORDS) -> list[Iterator[Any]]:
        """One for each shard. A streamed source may have too many to look into each, so it gives only one."""
        shards = (self.shard(index, schema) for index in range(self.shard_count))
        return [chain.from_iterable(shards)] if self.settings.streaming else list(shards)

    def _read(self, index: int, schema: Schema) -> Iterator[Any]:
        return read_file(self.paths[index], schema)


class HubData(Files):
    """Records that `datasets` reads: from the hub, or from URLs."""

    is_on_hub = True

    def __init__(self, source: str, place: str, settings: SourceSettings) -> None:
        arguments: dict[str, Any] = {"split": "train", **settings.hub}
        if is_url(place):
            arguments |= _loader(place) | {"data_files": place}
        else:
            arguments["path"] = place.removeprefix("hf:")
        if "data_files" in arguments:
            arguments["data_files"] = _numbered(arguments["data_files"])
        datasets = optional("datasets")
        limit_timeouts()
        for name in ("datasets.utils.file_utils", "fsspec.http"):  # they would log each of many retries
            logging.getLogger(name).setLevel(logging.ERROR)
        try:
            self._rows = datasets.load_dataset(**arguments, streaming=settings.streaming)
        except Exception as error:  # the library passes on its readers' and its HTTP client's errors
            raise LooplmError(f"cannot load the data set {source}: {_one_line(error)}") from error
        files = [] if settings.streaming else self._rows.cache_files
        super().__init__(source, [Path(file["filename"]) for file in files], settings)

    @property
    def shard_count(self) -> int:
        return self._rows.num_shards if self.settings.streaming else 1

    def _read(self, index: int, schema: Schema) -> Iterator[Any]:
        if not self.settings.streaming:
            return arrow_records(self._rows, self._rows.data.schema, self.name, schema)
        name = f"{self.name}, shard {index + 1}"
        columns = self._rows.features.arrow_schema if self._rows.features else ()
        return arrow_records(self._streamed(index, name), columns, name, schema)

    def _streamed(self, index: int, name: str) -> Iterator[dict[str, Any]]:
        try:
            yield from self._rows.shard(self.shard_count, index)
        except Exception as error:
            raise LooplmError(f"{name}: the stream broke: {_one_line(error)}") from error


def _one_line(error: Exception) -> str:
    if isinstance(error, FileNotFoundError) and is_url(str(error)):  # it says no more, also of a server that is down
        return f"cannot find or reach {error!s:.300}"
    return " ".join(str(error).split())[:300] or type(error).__name__


def _loader(url: str) -> dict[str, Any]:
    """The format's extension may be followed by that of a compression."""
    for suffix in PurePosixPath(urlsplit(url).path.lower()).suffixes[-2:]:
        if suffix in _LOADERS:
            return _LOADERS[suffix]
    raise LooplmError(f"{url}: a URL must name a file of {', '.join(_LOADERS)}, which may be compressed")


def _numbered(pattern: str) -> list[str]:
    """`part-{00..31}.jsonl` stands for 32 files, since most servers cannot be asked what they have."""
    found = _NUMBER_RANGE.search(pattern)
    if not found:
        return [pattern]
    numbers = (str(number).zfill(len(found[1])) for number in range(int(found[1]), int(found[2]) + 1))
    return [name for number in numbers for name in _numbered(pattern.replace(found[0], number, 1))]


def _forgiving(schema: Schema) -> Schema:
    def interpret(row: Any, place: str) -> Iterator[Any]:
        try:
            return iter(list(schema.interpret(row, place)))
        except LooplmError as error:
            return iter([left_out(error)])

    return schema._replace(interpret=interpret, skip_bad=True)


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
            identity = (_identity(path), *sorted(source.settings.columns.items()))  # other columns are other data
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
    place, settings = read_settings(name)
    paths = None if place.startswith("hf:") or is_url(place) else _paths(place)
    if paths is None:
        return HubData(name, place, settings)
    if settings.columns and not any(map(has_columns, paths)):
        raise LooplmError(f"{place} has no columns: they are in .jsonl, .json, .csv, .tsv, .parquet or .arrow files")
    return Files(name, paths, settings)


def _paths(name: str) -> list[Path] | None:
    """None for what can only be the name of a data set on the hub."""
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return _data_files(path)
    if os.path.isfile(path):
        return [path]
    if os.path.exists(path):
        raise LooplmError(f"{path} is a pipe or a device; data is read more than once, so save it to a file")
    matches = [Path(each) for each in glob.glob(str(path), recursive=True) if os.path.isfile(each)]
    if matches:
        return sorted(matches, key=Path.as_posix)
    if is_task(name):
        raise LooplmError(f"no such file or folder: {name} (for the generated task, write task:{name})")
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not os.path.isdir(path.parent) and extension(path) not in READERS:
        return None
    raise LooplmError(f"no such file or folder: {path}")


def _data_files(folder: Path) -> list[Path]:
    files = [path for path in _walk(folder, ()) if not _ABOUT_THE_DATA.fullmatch(path.name)]
    if any(extension(path) == ".arrow" for path in files):
        files = [path for path in files if path.name not in _ABOUT_SAVED_DATA]
    # Files of ids often lie beside the text that they were made from, and other things are named .bin too.
    found = [path for path in files if extension(path) in READERS and extension(path) not in ID_FILES]
    found = found or [path for path in files if extension(path) in ID_FILES]
    known = {*found, *(path.with_suffix(".idx") for path in found)}
    others = [path for path in files if path not in known]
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
