"""Files in the cache that are made from a checkpoint.

A file is called KIND-SOURCE-STATE_VARIANT.SUFFIX, where the middle three are hashes. SOURCE says which checkpoint it
was made from, and STATE what that held, so a stale file is never read and can be found. Files that differ only in
their VARIANT, if they have one, are kept side by side.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from looplm.util.atomic import replacing
from looplm.util.files import cache_root


def stored_file(name: str, source: object, state: object, variant: object = None) -> Path:
    """`name` is KIND.SUFFIX. The others are hashed by their `repr`, which must not change between releases."""
    kind, _, suffix = name.partition(".")
    stem = f"{kind}-{digest(source)}-{digest(state)}"
    if variant is not None:
        stem += f"_{digest(variant)}"
    return cache_root() / f"{stem}.{suffix}"


def digest(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:16]


@contextmanager
def storing(path: Path) -> Iterator[Path]:
    """As `replacing`, for a `stored_file`. Those of its source's other states make room first."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    same_state = path.stem.partition("_")[0]
    same_source = same_state.rpartition("-")[0]
    for other in list(path.parent.glob(f"{same_source}-*{path.suffix}")):
        if not other.name.startswith(same_state):
            with suppress(OSError):  # Windows keeps a file that is open
                other.unlink()
    with replacing(path) as partial:
        yield partial
