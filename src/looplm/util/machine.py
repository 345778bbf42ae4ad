"""How much memory and how many cores this process may use."""

import os
import re
from pathlib import Path

import psutil
from pydantic import ByteSize, TypeAdapter

from looplm.util.errors import LooplmError

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# These two hold the names in versions 2 and 1 of control groups.
_MEMORY_LIMITS = (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss"))  # and what cannot be reclaimed
_CPU_QUOTAS = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])  # microseconds allowed, then the period's


def available_memory() -> int:
    """Bytes free on the machine, or under the limit of its container, job or service if that is less."""
    free = psutil.virtual_memory().available
    for folder in _control_groups("memory"):
        for limit_file, held in _MEMORY_LIMITS:
            limit = _read(folder / limit_file)
            if limit.isdigit():
                statistics = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
                free = min(free, int(limit) - int(statistics.get(held, 0)))
    return max(free, 0)


def _control_groups(controller: str) -> list[Path]:
    """The folders whose limits bind this process. A container's is the root; Slurm's and systemd's lie below it."""
    folders = []
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = _CGROUPS / controller if controllers else _CGROUPS
            group = Path(path.lstrip("/"))
            folders += [root / each for each in (group, *group.parents)]
    return folders


def _read(path: Path) -> str:
    """Empty on a system that has no such file, or hides it."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def require_memory(size: int, what: str, advice: str = "") -> None:
    free = available_memory()
    if size > free:
        raise LooplmError(f"{what} needs {in_words(size)} of memory, and {in_words(free)} is free{advice}")


def in_words(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"


def parse_bytes(size: str) -> int:
    try:
        if not re.fullmatch(r"[0-9]*\.?[0-9]+ *[A-Za-z]*", size.strip()):  # pydantic would read 1,5GB as 1 byte
            raise ValueError
        return int(TypeAdapter(ByteSize).validate_python(size, strict=False))
    except ValueError, OverflowError:
        raise LooplmError(f"{size!r:.40} is not a size such as 500MB or 4GiB") from None


def usable_cores() -> int:
    """A container's quota counts too: threads that spin past it are stopped for the rest of each period."""
    cores = os.process_cpu_count() or 1
    for folder in _control_groups("cpu"):
        for files in _CPU_QUOTAS:
            match " ".join(_read(folder / name) for name in files).split():
                case [quota, period] if quota.isdigit():
                    cores = min(cores, max(1, int(quota) // int(period)))
    return cores
