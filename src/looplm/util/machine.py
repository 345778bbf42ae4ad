"""How much memory and how many cores this process may use."""

import os
import re
from pathlib import Path

import psutil
from pydantic import ByteSize, TypeAdapter

from looplm.util.errors import LooplmError

_CGROUPS = (  # versions 2 and 1: the folder, its limit, and the statistic of memory that cannot be reclaimed
    (Path("/sys/fs/cgroup"), "memory.max", "anon"),
    (Path("/sys/fs/cgroup/memory"), "memory.limit_in_bytes", "total_rss"),
)
_CPU_QUOTAS = (  # versions 2 and 1: microseconds allowed, then the period's
    [Path("/sys/fs/cgroup/cpu.max")],
    [Path("/sys/fs/cgroup/cpu/cpu.cfs_quota_us"), Path("/sys/fs/cgroup/cpu/cpu.cfs_period_us")],
)


def available_memory() -> int:
    """Bytes free on the machine, or under its container's limit if that is less."""
    free = psutil.virtual_memory().available
    for folder, limit_file, held in _CGROUPS:
        limit = _read(folder / limit_file)
        if limit.isdigit():
            statistics = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
            free = min(free, int(limit) - int(statistics.get(held, 0)))
    return max(free, 0)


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
    for files in _CPU_QUOTAS:
        match " ".join(map(_read, files)).split():
            case [quota, period] if quota.isdigit():
                cores = min(cores, max(1, int(quota) // int(period)))
    return cores
