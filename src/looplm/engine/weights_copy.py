"""Our own copy of a model's packed weights, in the cache folder. It is mapped, so processes share its memory.

A user's file is never mapped, since it could change or shrink under a running model. A copy is only ever replaced or
removed as a whole, which leaves a mapping as it was. It holds its content, and then a checksum of that.
It is private, since the model may be, and the cache folder may be shared.
"""

import logging
import mmap
import os
import sys
import time
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
from xxhash import xxh3_128

from looplm.engine.stored import stored_files, storing
from looplm.util.errors import LooplmError, LooplmWarning
from looplm.util.files import create_private, is_own_file, spare_disk
from looplm.util.machine import in_words, parse_bytes

VERSION = 2
LARGE_BYTES = 64 << 20  # smaller weights are packed in no time, and take no memory worth sharing
LIMIT_VARIABLE = "LOOPLM_COPIES_BYTES"
_DEFAULT_LIMIT = "50GB"
_CHECKSUM_BYTES = xxh3_128().digest_size
_ABANDONED_SECONDS = 3600  # since a partial copy was last written to

_mapped = WeakValueDictionary[tuple[int, int], mmap.mmap]()  # by device and inode


def mapped_bytes() -> int:
    """Of this process's copies, where the system counts them as free memory although they are in use."""
    return sum(map(len, list(_mapped.values()))) if sys.platform == "linux" else 0


def map_copy(path: Path) -> np.ndarray | None:
    """Its content, or None if it is missing, damaged or another user's. Changes to that stay in this process."""
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if not is_own_file(status):
                return None
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    except OSError, ValueError:  # the second is for an empty file
        return None
    if sys.platform == "linux":
        with suppress(OSError):  # a kernel without huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
    content = np.frombuffer(memory, np.uint8)[:-_CHECKSUM_BYTES]
    if xxh3_128(content.data).digest() != memory[-_CHECKSUM_BYTES:]:
        return None
    with suppress(OSError):  # the cache may be read-only
        os.utime(path)
    _mapped[status.st_dev, status.st_ino] = memory
    return content


def write_copy(path: Path, size: int, parts: Iterable[np.ndarray]) -> bool:
    """`parts` are bytes, about `size` in all, and are drawn only if there is room. False if it was not written."""
    limit = _limit()
    if not limit:
        return False
    if size > limit:
        _warn(path, f"they take {in_words(size)}, and {LIMIT_VARIABLE} is {in_words(limit)}")
        return False
    try:
        with storing(path, flush=False) as partial:  # after a crash the checksum tells
            _remove_oldest(path, limit - size)
            _require_spare(path.parent, size)
            with create_private(partial) as file:
                checksum = xxh3_128()
                for part in parts:
                    _require_spare(path.parent, part.nbytes)  # other processes may be writing copies too
                    checksum.update(part.data)
                    file.write(part.data)
                file.write(checksum.digest())
                written = file.tell()
    except OSError as error:
        _warn(path, error.strerror)
        return False
    if size >= LARGE_BYTES:
        message = "Keeping a packed copy of %s in %s, for quick starts; `looplm models` lists and removes copies."
        logging.getLogger("looplm").warning(message, in_words(written), path.parent)
    return True


def remove_abandoned(folder: Path) -> None:
    """The partial copies that killed processes have left, which no listing shows."""
    for partial in folder.glob(".*-*-*.weights.*.partial"):
        with suppress(OSError):
            if partial.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                partial.unlink()


def _require_spare(folder: Path, size: int) -> None:
    if size > spare_disk(folder):
        raise OSError(None, "its disk has too little room to spare")


def _limit() -> int:
    try:
        return parse_bytes(os.environ.get(LIMIT_VARIABLE) or _DEFAULT_LIMIT)
    except LooplmError as error:
        raise LooplmError(f"{LIMIT_VARIABLE}: {error}") from None


def _remove_oldest(path: Path, room: int) -> None:
    """Until the copies other than `path` fit in `room`."""
    copies = [file for file in stored_files() if file.is_weights_copy and file.path != path]
    total = sum(file.size for file in copies)
    for file in sorted(copies, key=lambda file: file.used_at):
        if total > room:
            with suppress(OSError):  # Windows keeps a file that is mapped
                file.path.unlink()
                total -= file.size


def _warn(path: Path, cause: str | None) -> None:
    warnings.warn(f"the packed weights were not cached in {path.parent}: {cause}", LooplmWarning, stacklevel=1)
