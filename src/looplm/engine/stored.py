"""Files in the cache that are made from a checkpoint."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from looplm.util.files import cache_root, replacing


def stored_file(name: str, source: object, state: object) -> Path:
    """Named by what it is made from, then by the state of that, so that a stale one is never read and can be found."""
    stem, _, suffix = name.partition(".")
    keys = (hashlib.sha256(repr(key).encode()).hexdigest()[:16] for key in (source, state))
    return cache_root() / f"{stem}-{'-'.join(keys)}.{suffix}"


@contextmanager
def storing(path: Path) -> Iterator[Path]:
    """As `replacing`, for a `stored_file`. Those of its source's other states make room first."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    for stale in set(path.parent.glob(f"{path.name.rpartition('-')[0]}-*{path.suffix}")) - {path}:
        stale.unlink(missing_ok=True)
    with replacing(path) as partial:
        yield partial
