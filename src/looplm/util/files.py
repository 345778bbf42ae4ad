"""Reading files, such that a fault names its file."""

import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs

from looplm.util.errors import LooplmError
from looplm.util.jsons import parse_json


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong while parsing `path` into one line."""
    try:
        with path.open("rb") as file:
            if file.read(32).startswith(b"version https://git-lfs"):
                raise ValueError("it is a Git LFS pointer, not the file itself; run `git lfs pull`")
        yield
    except OSError as error:
        raise LooplmError(f"cannot read {path}: {error.strerror or error}") from error
    except Exception as error:  # safetensors and tokenizers raise nothing narrower
        raise LooplmError(f"cannot read {path}: {' '.join(str(error).split())}") from error


def read_text(path: Path) -> str:
    with reading(path):
        return path.read_text(encoding="utf-8-sig")


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        value = parse_json(path.read_bytes())
        if not isinstance(value, dict):
            raise ValueError("it is not a JSON object")
        return value


def is_file_name(name: object) -> bool:
    """Whether it names a file in the same folder, on every system."""
    return isinstance(name, str) and name not in ("", ".", "..") and not re.search(r"[/\\:\0]", name)


def create_private(path: Path) -> BinaryIO:
    """A new file that only its owner may read, whoever else can open its folder."""
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))


def user_id() -> int:
    """Windows has none, and gives 0 as every file's owner."""
    return os.geteuid() if hasattr(os, "geteuid") else 0


def is_own_file(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_uid == user_id()


def spare_disk(folder: Path) -> int:
    """The bytes that a cache may still take there. It leaves a twentieth of the disk free, or at most 5 GB."""
    disk = shutil.disk_usage(folder)
    return disk.free - min(disk.total // 20, 5 * 10**9)


def cache_root() -> Path:
    """Where things that can be made again are kept."""
    return Path(os.path.expanduser(os.environ.get("LOOPLM_CACHE") or platformdirs.user_cache_dir("looplm")))
