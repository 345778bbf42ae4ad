"""The process in which checks run. It prints one line for each, and stops at the first fault."""

import json
import pkgutil
import subprocess
import sys
lazy import resource

MARK = "looplm check: "  # libraries print too
_PASSING_ERRORS = (MemoryError, OSError, subprocess.CalledProcessError)  # a full disk, or a compiler not yet set up
_PASSING_WORDS = ("out of memory", "busy or unavailable", "alloc_failed")  # others are using the card


class Disagreement(Exception):
    """A kernel ran, and gave a wrong result."""


def run(function: str, arguments: list[str | int]) -> tuple[str | None, bool]:
    """The fault, if there is one, and whether the result would be the same another time."""
    try:
        pkgutil.resolve_name(function)(*arguments)
    except Exception as error:
        message = str(error).strip()
        passing = isinstance(error, _PASSING_ERRORS) or any(words in message.lower() for words in _PASSING_WORDS)
        first_line = message.partition("\n")[0][:200]
        return first_line or type(error).__name__, not passing
    return None, True


def main() -> None:
    if sys.platform != "win32":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash is an answer, and should leave no file
    for function, arguments in json.load(sys.stdin):
        fault, lasting = run(function, arguments)
        print(f"\n{MARK}{json.dumps([fault, lasting])}", flush=True)
        if fault:  # after a CUDA error, every later call fails too
            return


if __name__ == "__main__":
    main()
