"""Runs checks in a new process, where a crash or a CUDA error harms nothing, and remembers their results.

The process is started afresh and not forked: a fork would inherit the locks that other threads hold, and no CUDA.
"""

import hashlib
import json
import logging
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from looplm.ops.checks import child
from looplm.util.atomic import replacing
from looplm.util.errors import LooplmError
from looplm.util.files import cache_root, read_json

FORMAT_VERSION = 1
_PATIENCE = 600  # seconds, most of them for compiling
_NOT_A_CRASH = (1, -2, -9, -15)  # exit statuses: Python could not start, or SIGINT, SIGKILL or SIGTERM ended it


class Check(NamedTuple):
    title: str  # what is checked, as a message names it
    function: str  # module:name. It takes the name of the device, then `arguments`, and raises if the check fails.
    arguments: tuple[str | int, ...] = ()


_results: dict[str, str | None] = {}  # this process's, by key: the fault, or None for a pass


def first_fault(checks: Sequence[Check], identity: str, device: str = "cpu") -> str | None:
    """One line on the first check that fails. `identity` names the hardware and every version that matters."""
    keys = {check: hashlib.sha256(repr((check, identity)).encode()).hexdigest()[:24] for check in checks}
    if _undecided(keys):
        with ExitStack() as stack:
            with suppress(OSError):  # the cache may be read-only
                _folder().mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(_folder() / "lock"))  # of several ranks, one checks and the others wait
            _decide(_undecided(keys), keys, device)
    return next((_results[key] for key in keys.values() if _results[key]), None)


def _folder() -> Path:
    return cache_root() / "checks"


def _undecided(keys: dict[Check, str]) -> list[Check]:
    """Those with no result, up to the first that is known to fail."""
    undecided = []
    for check, key in keys.items():
        if key not in _results:
            _recall(key)
        if key not in _results:
            undecided.append(check)
        elif _results[key]:
            break
    return undecided


def _recall(key: str) -> None:
    with suppress(LooplmError):  # absent or damaged
        match read_json(_folder() / f"{key}.json"):
            case {"format_version": version, "fault": str() | None as fault} if version == FORMAT_VERSION:
                _results[key] = fault


def _decide(checks: list[Check], keys: dict[Check, str], device: str) -> None:
    for check, (cause, lasting) in zip(checks, _outcomes(checks, device), strict=False):
        key = keys[check]
        _results[key] = None if cause is None else f"the check of {check.title} failed: {cause}"
        if lasting:
            _remember(key)
        if cause is not None:
            return


def _remember(key: str) -> None:
    with suppress(OSError, LooplmError), replacing(_folder() / f"{key}.json") as file:
        file.write_text(json.dumps({"format_version": FORMAT_VERSION, "fault": _results[key]}))


def _outcomes(checks: list[Check], device: str) -> Iterator[tuple[str | None, bool]]:
    """As `child.run` gives them. The last stands for the check during which the process ended."""
    logging.getLogger("looplm").info("Checking kernels on %s; later runs remember the result.", device)
    job = json.dumps([(check.function, [device, *check.arguments]) for check in checks]).encode()
    # It imports from where this process does, and never from the working folder, which may be a checkpoint.
    command = [sys.executable, "-P", "-m", child.__name__]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(folder) for folder in sys.path if folder)}
    try:
        done = subprocess.run(command, input=job, env=environment, capture_output=True, timeout=_PATIENCE)
        output = done.stdout
        ending = f"its process ended with status {done.returncode}", done.returncode not in _NOT_A_CRASH
    except subprocess.TimeoutExpired as error:
        output = error.stdout or b""
        ending = f"it did not end within {_PATIENCE} seconds", True
    except OSError as error:
        output = b""
        ending = f"its process could not start ({error.strerror})", False
    for line in output.decode(errors="replace").splitlines():
        if line.startswith(child.MARK):
            cause, lasting = json.loads(line.removeprefix(child.MARK))
            yield cause, lasting
    yield ending
