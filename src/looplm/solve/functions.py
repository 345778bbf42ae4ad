"""The user's own function, as a reward or a verifier: `function(example, response)`."""

import math
import runpy
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from looplm.util.errors import LooplmError

type Function = Callable[[dict[str, Any], str], Any]


def is_function(given: object) -> bool:
    return callable(given) or (isinstance(given, str) and ".py:" in given)


def open_function(given: str | Function) -> Function:
    """From FILE.py:NAME, which runs that file."""
    if callable(given):
        return given
    file, _, name = given.rpartition(":")
    path = Path(file).expanduser()
    if not path.is_file():
        raise LooplmError(f"no such file: {path}")
    with blaming(str(path)):
        found = runpy.run_path(str(path)).get(name)
    if not callable(found):
        raise LooplmError(f"{path} defines no function {name!r:.40}")
    return found


def function_name(function: Function) -> str:
    return getattr(function, "__name__", type(function).__name__)


@contextmanager
def blaming(what: str, where: str = "") -> Iterator[None]:
    """Whatever goes wrong becomes one line, with its place in the user's code."""
    try:
        yield
    except LooplmError as error:
        raise LooplmError(f"{what}{where}: {error}") from error
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise LooplmError(f"{what} raised {cause:.300} ({Path(frame.filename).name}:{frame.lineno}){where}") from error


def as_score(value: Any) -> float:
    if not hasattr(value, "__float__") or not math.isfinite(float(value)):
        raise LooplmError(f"it returned {value!r:.60}, which is not a finite number")
    return float(value)
