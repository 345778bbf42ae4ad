"""Imports the files that hold a user's own parts. Only the user names them, never a design or a checkpoint."""

import importlib.util
import os
import sys
import traceback
from pathlib import Path

from looplm.util.errors import LooplmError

VARIABLE = "LOOPLM_IMPORT"

_names: dict[Path, str] = {}  # of the modules that were made here


def import_from_environment() -> None:
    for name in os.environ.get(VARIABLE, "").split(os.pathsep):
        if name:
            import_file(name)


def import_file(file: str | os.PathLike[str]) -> None:
    """As `import NAME` would, so that a file which is asked for in both ways runs once."""
    path = Path(file).expanduser().resolve()
    if path.suffix != ".py" or not path.is_file():
        raise LooplmError(f"cannot import {file}: there is no such Python file")
    if _is_imported(path):
        return
    name = path.stem
    while "." in name or _is_taken(name, path):
        name = name.replace(".", "_") + "_"
    found = importlib.util.spec_from_file_location(name, path)
    assert found and found.loader
    module = importlib.util.module_from_spec(found)
    sys.modules[name] = module
    _names[path] = name
    try:
        found.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"line {lines[-1]}: " if lines else ""
        raise LooplmError(f"cannot import {file}: {where}{type(error).__name__}: {error}") from error


def _is_imported(path: Path) -> bool:
    files = (getattr(sys.modules.get(name), "__file__", None) for name in (_names.get(path, path.stem), "__main__"))
    return any(file and Path(file).resolve() == path for file in files)


def _is_taken(name: str, path: Path) -> bool:
    """A user's random.py must not stand in for Python's."""
    if name in sys.modules:
        return True
    other = importlib.util.find_spec(name)
    return other is not None and Path(other.origin or "").resolve() != path
