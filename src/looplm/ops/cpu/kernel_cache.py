"""Numba's cache on disk, made safe: a file that is damaged, or cannot be read or written, only costs a compilation."""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba.core import caching

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_for(function: Callable[..., Any]) -> _Cache | None:
    try:
        return _Cache(function)
    except RuntimeError:  # none of Numba's folders can be written to
        return None


class _Cache(caching.FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _CheckedFile(Path(self.cache_path, f"{self._impl.filename_base}.nbk"))

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(OSError):  # a full disk
            super().save_overload(signature, result)


class _CheckedFile:
    """One kernel, after its checksum. Numba's own files have none, and damaged machine code would be run.

    A kernel's name covers all that it depends on, so Numba's keys are not needed.
    """

    def __init__(self, path: Path) -> None:
        self._path = path

    def load(self, _key: Any) -> Any:
        try:
            stored = self._path.read_bytes()
        except OSError:
            return None
        content = stored[_DIGEST_BYTES:]
        return pickle.loads(content) if hashlib.sha256(content).digest() == stored[:_DIGEST_BYTES] else None

    def save(self, _key: Any, kernel: Any) -> None:
        """In place: whoever reads half of it sees the wrong checksum."""
        content = caching.dumps(kernel)
        self._path.write_bytes(hashlib.sha256(content).digest() + content)
