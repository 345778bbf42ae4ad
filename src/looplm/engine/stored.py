"""Files in the cache that are made from a checkpoint.

A file is called KIND-SOURCE-STATE_VARIANT.SUFFIX, where the middle three are hashes. SOURCE says which checkpoint it
was made from, and STATE what that held, so a stale file is never read and can be found. Files that differ only in
their VARIANT, if they have one, are kept side by side.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from looplm.util.atomic import FileState, replacing
from looplm.util.errors import LooplmError
from looplm.util.files import cache_root, read_json

_NAME = re.compile(
    r"(?P<kind>.+)-(?P<source>[0-9a-f]{16})-[0-9a-f]{16}(_[0-9a-f]{16})?\.(?P<suffix>weights|drafter|calibration)"
)


def stored_file(name: str, source: object, state: object, variant: object = None) -> Path:
    """`name` is KIND.SUFFIX. The others are hashed by their `repr`, which must not change between releases."""
    kind, _, suffix = name.partition(".")
    stem = f"{kind}-{digest(source)}-{digest(state)}"
    if variant is not None:
        stem += f"_{digest(variant)}"
    return cache_root() / f"{stem}.{suffix}"


def digest(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:16]


@contextmanager
def storing(path: Path, flush: bool = True) -> Iterator[Path]:
    """As `replacing`, for a `stored_file`. Those of its source's other states make room first."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    same_state = path.stem.partition("_")[0]
    same_source = same_state.rpartition("-")[0]
    for other in list(path.parent.glob(f"{same_source}-*{path.suffix}")):
        if not other.name.startswith(same_state):
            with suppress(OSError):  # Windows keeps a file that is open
                other.unlink()
    with replacing(path, flush) as partial:
        yield partial


def weights_source(folder: Path, precise_bits: int) -> tuple[str, int]:
    """The `source` of a copy of the weights. That of any other file is the folder alone."""
    return str(folder.resolve()), precise_bits


class StoredFile(NamedTuple):
    path: Path
    kind: str  # a value of `quantize`, "packed", "drafter" or "calibration"
    source: str  # the hash
    size: int
    used_at: int  # its date, in nanoseconds

    @property
    def is_weights_copy(self) -> bool:
        return self.path.suffix == ".weights"

    def is_made_from(self, folder: Path) -> bool:
        sources = [str(folder.resolve()), weights_source(folder, 16), weights_source(folder, 32)]
        return self.source in map(digest, sources)


def stored_files() -> list[StoredFile]:
    """Nothing else in the cache's folder counts, since that may be one of the user's."""
    files = []
    for path in sorted(cache_root().glob("*-*-*.*")):
        name = _NAME.fullmatch(path.name)
        state = FileState.of(path) if name and path.is_file() else None
        if name and state:
            kind = name["kind"] if name["suffix"] == "weights" else name["suffix"]
            files.append(StoredFile(path, kind, name["source"], state.size, state.modified))
    return files


def remember_folder(folder: Path) -> None:
    """A hash cannot say which model a file belongs to. This note can, and is only for listing."""
    record = _folder_record(folder)
    with suppress(OSError):
        if not record.exists():
            cache_root().mkdir(parents=True, exist_ok=True, mode=0o700)
            record.parent.mkdir(exist_ok=True)
            with replacing(record) as partial:
                partial.write_text(json.dumps({"version": 1, "folder": str(folder.resolve())}))


def remembered_folders() -> list[Path]:
    folders = []
    for record in cache_root().glob("folders/*.json"):
        with suppress(LooplmError):
            match read_json(record):
                case {"version": 1, "folder": str(folder)}:
                    folders.append(Path(folder))
    return folders


def forget_folder(folder: Path) -> None:
    _folder_record(folder).unlink(missing_ok=True)


def _folder_record(folder: Path) -> Path:
    return cache_root() / "folders" / f"{digest(str(folder.resolve()))}.json"
