"""Reading JSON and writing files, such that a fault names its file and a crash leaves no half of one."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs

from looplm.util.errors import LooplmError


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
        value = json.loads(path.read_bytes())
        if not isinstance(value, dict):
            raise ValueError("it is not a JSON object")
        return value


def check_new(path: Path) -> None:
    """Before the work whose result goes there."""
    if os.path.lexists(path):
        raise LooplmError(f"{path} exists already; choose another name, or remove it")
    if not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
        raise LooplmError(f"cannot write {path}: {path.parent} is not a folder that can be written to")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary file to write, which becomes `path` once it is whole and on disk."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def cache_root() -> Path:
    """Where things that can be made again are kept."""
    return Path(os.environ.get("LOOPLM_CACHE") or platformdirs.user_cache_dir("looplm")).expanduser()
