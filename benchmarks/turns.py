"""What every comparison needs: a process for each turn, the machine's description, and a summary of rounds."""

import multiprocessing
import platform
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any


def in_own_process[T](function: Callable[..., T], *arguments: Any, **settings: Any) -> T:
    """No engine's threads or memory outlive its turn."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **settings).result()


def rotated[T](sides: list[T], round_number: int) -> list[T]:
    """So that each goes first in some round."""
    first = round_number % len(sides)
    return sides[first:] + sides[:first]


def _field(file: str, name: str) -> str | None:
    found = Path(file).exists() and re.search(rf"^{name}\s*:\s*(.*)$", Path(file).read_text(), re.MULTILINE)
    return found[1] if found else None


def processor() -> str:
    name, family, model = (_field("/proc/cpuinfo", key) for key in ("model name", "cpu family", "model"))
    return f"{name} (family {family}, model {model})" if name else platform.machine()


def peak_memory() -> float:
    """The most bytes that this process has had resident. Only Linux tells that apart from its parent's."""
    return 1024 * float((_field("/proc/self/status", "VmHWM") or "nan").removesuffix("kB"))


def with_spread(values: Iterable[float], unit: str = "x") -> str:
    ordered = sorted(values)
    return f"{median(ordered):.2f}{unit} ({ordered[0]:.2f}-{ordered[-1]:.2f})"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)
