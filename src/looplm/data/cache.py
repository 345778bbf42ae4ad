"""Folders of arrays on disk, which one process builds and any number map."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from looplm.util.errors import LooplmError

_LAYOUT = 3  # part of every folder's name. Raise it whenever the same data would give other files
_MANIFEST = "manifest.json"


def digest(*parts: object) -> str:
    """Saved runs know their data by such digests, so this must never change."""
    return hashlib.sha256(repr((1, *parts)).encode()).hexdigest()[:24]


def cached(parent: Path, name: str, state: str, build: Callable[[Path], Any]) -> tuple[Path, Any]:
    """The folder that `build` fills, and the JSON value that it returns. It replaces other states of the same name."""
    folder = parent / f"{name}-{state}-v{_LAYOUT}"
    try:
        if not _is_whole(folder):
            parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            with FileLock(parent / f"{name}.lock"):
                if not _is_whole(folder):  # another process may have built it meanwhile
                    for stale in parent.glob(f"{name}-*"):
                        shutil.rmtree(stale, ignore_errors=True)  # Windows keeps what another process has mapped
                    _build(folder, build)
        return folder, json.loads((folder / _MANIFEST).read_bytes())["facts"]
    except OSError as error:
        raise LooplmError(
            f"cannot keep tokens in {parent}: {error.strerror or error}; LOOPLM_CACHE chooses another folder"
        ) from error


def _build(folder: Path, build: Callable[[Path], Any]) -> None:
    partial = folder.with_suffix(".partial")
    partial.mkdir(exist_ok=True)
    try:
        facts = build(partial)
        sizes = {path.name: path.stat().st_size for path in partial.iterdir()}
        (partial / _MANIFEST).write_text(json.dumps({"version": _LAYOUT, "sizes": sizes, "facts": facts}))
        for path in partial.iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _is_whole(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / _MANIFEST).read_bytes())["sizes"]
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except OSError, ValueError, KeyError, TypeError:
        return False


def mapped(path: Path, dtype: Any) -> np.ndarray:
    """An empty file cannot be mapped."""
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)
