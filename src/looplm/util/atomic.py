"""Writes files so that neither a crash nor a reader ever meets half of the result.

Everything is first written under another name, put on disk, and then takes effect by one rename:

- `replacing` is for one file of our own.
- `creating` is for a command's output, a file or a folder, which never replaces anything.
- `updating` changes several files of a folder at once. No system can rename several files in one step, so the new ones
  are gathered in a subfolder, and renaming that is the commit. They are then moved out to their places. Until all have
  arrived, a `Snapshot` takes them from the subfolder, and after a crash the next update finishes the move.
"""

import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError
lazy import filelock

from looplm.util.errors import LooplmError

_STAGING = ".save-staging"
_COMMITTED = ".save-committed"
_LOCK = ".save-lock"
_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini", _STAGING, _LOCK}  # a folder with no more than these is empty
_PAUSES = (0.01, 0.1, 0.5, 2)  # seconds before each further try
_REMOVED = ".removed"  # an empty file NAME.removed stands for the removal of NAME


@contextmanager
def replacing(path: Path, flush: bool = True) -> Iterator[Path]:
    """A temporary file to write, which becomes `path` once it is whole and, with `flush`, on disk."""
    partial = _partial(path)
    try:
        yield partial
        if flush:
            _sync_file(partial)
        _replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def require_unused(out: Path, folder: bool = False) -> None:
    """Checks, before the work whose result goes there, that `creating` could write `out`."""
    with _explaining(out):
        is_empty_folder = folder and os.path.isdir(out) and set(os.listdir(out)) <= _LITTER
    if is_empty_folder:
        return
    if os.path.lexists(out):
        raise LooplmError(f"{out} exists already, and is never overwritten; choose another name")
    parent = next(each for each in out.absolute().parents if os.path.lexists(each))
    if not os.path.isdir(parent) or not os.access(parent, os.W_OK):
        raise LooplmError(f"cannot write {out}: {parent} is not a folder that can be written to")


@contextmanager
def creating(out: Path, folder: bool = False) -> Iterator[Path]:
    """A path to fill, which becomes `out` once it is whole. `out` must be new, or an empty folder."""
    require_unused(out, folder)
    with _explaining(out):
        target = out.resolve()
        if target.is_dir():  # it stays, since it may be a mount point or someone's working directory
            with updating(target) as update:
                yield update.staging
                for entry in update.staging.iterdir():
                    require_unused(target / entry.name)
            return
        partial = _partial(target)
        partial.mkdir(parents=True)
        try:
            result = partial if folder else partial / target.name
            yield result
            _sync_tree(partial)
            require_unused(out)
            result.rename(target)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


@dataclass(frozen=True)
class Update:
    """Changes to a folder's files. A name is relative to the folder, with forward slashes."""

    staging: Path

    def path(self, name: str) -> Path:
        """Where to write the file's new content."""
        path = self.staging / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def remove(self, name: str) -> None:
        self.path(name + _REMOVED).touch()


@contextmanager
def updating(folder: Path) -> Iterator[Update]:
    """The changes take effect together when the block ends, or not at all. Updates of one folder take turns."""
    folder.mkdir(parents=True, exist_ok=True)
    staging = folder / _STAGING
    with filelock.FileLock(folder / _LOCK):
        try:
            _move_into_place(folder)
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            yield Update(staging)
            _sync_tree(staging)
            staging.rename(folder / _COMMITTED)
            _move_into_place(folder)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            with suppress(OSError):  # on Windows the lock removes its own file
                (folder / _LOCK).unlink()


def _move_into_place(folder: Path) -> None:
    committed = folder / _COMMITTED
    if not committed.exists():
        return
    sync_folder(folder)
    for file in _files_under(committed):
        name = file.relative_to(committed).as_posix()
        if name.endswith(_REMOVED):
            (folder / name.removesuffix(_REMOVED)).unlink(missing_ok=True)
        else:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            _replace(file, folder / name)
    sync_folder(folder)
    shutil.rmtree(committed)


class FileState(NamedTuple):
    """It differs once a file is changed or replaced, even if the file keeps its size and date."""

    size: int
    modified: int
    changed: int
    inode: int

    @classmethod
    def of(cls, path: Path) -> FileState | None:
        """None if there is no such file."""
        try:
            status = path.stat()
        except FileNotFoundError, NotADirectoryError:
            return None
        except OSError as error:
            raise LooplmError(f"cannot read {path}: {error.strerror}") from error
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


class FilesChangedError(LooplmError):
    """Something wrote to files that were being read. Reading them afresh may succeed."""


class Snapshot:
    """Finds a folder's files as of its last committed update, and tells whether they have changed since."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._seen: dict[str, tuple[Path, FileState | None]] = {}

    def path(self, name: str) -> Path:
        return self._first_seen(name)[0]

    def state(self, name: str) -> FileState | None:
        return self._first_seen(name)[1]

    def has(self, name: str) -> bool:
        return self.state(name) is not None

    def glob(self, pattern: str) -> list[str]:
        roots = (self.folder / _COMMITTED, self.folder)
        names = {path.relative_to(root).as_posix() for root in roots for path in root.glob(pattern)}
        return sorted(name for name in names if self.has(name) and "/._" not in f"/{name}")  # macOS leaves ._NAME

    @contextmanager
    def unchanged(self, *names: str) -> Iterator[None]:
        """For a block that reads these files, or by default any. A change also explains whatever the block raises."""
        try:
            yield
        except LooplmError:
            self._check(names)
            raise
        self._check(names)

    def _check(self, names: tuple[str, ...]) -> None:
        for name in names or self._seen:
            if self._first_seen(name) != self._look_up(name):
                raise FilesChangedError(f"{self.folder / name} was changed while it was being read; try again")

    def _first_seen(self, name: str) -> tuple[Path, FileState | None]:
        if name not in self._seen:
            self._seen[name] = self._look_up(name)
        return self._seen[name]

    def _look_up(self, name: str) -> tuple[Path, FileState | None]:
        committed = self.folder / _COMMITTED
        state = FileState.of(committed / name)
        if state:
            return committed / name, state
        if FileState.of(committed / (name + _REMOVED)):
            return self.folder / name, None
        return self.folder / name, FileState.of(self.folder / name)


def sync_folder(folder: Path) -> None:
    """Puts the renames in a folder on disk, where that can be asked for: Windows and some network disks refuse."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _replace(new: Path, old: Path) -> None:
    """Windows refuses for as long as a reader or a virus scanner has the old file open."""
    for pause in _PAUSES:
        with suppress(PermissionError):
            new.replace(old)
            return
        time.sleep(pause)
    new.replace(old)


def _sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _sync_tree(folder: Path) -> None:
    for file in _files_under(folder):
        _sync_file(file)
    sync_folder(folder)


def _files_under(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


@contextmanager
def _explaining(out: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise LooplmError(f"cannot write {out}: {getattr(error, 'strerror', None) or error}") from error
