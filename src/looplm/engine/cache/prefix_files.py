"""A folder of stored prefixes: files that are found by a key, checked when read, and kept within a limit.

A file is HEADER, its key, its content, and a checksum of those three. It is written in place and not flushed, since
whoever reads half of one sees the wrong checksum. Several processes may share the folder. No fault of the disk leaves
this file: what cannot be read is missing, and what cannot be written is not stored.
"""

import errno
import logging
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128

from looplm.util.errors import LooplmError
from looplm.util.files import create_private, is_own_file, spare_disk

HEADER = b"looplm prefix 1\n"
_CHECKSUM_BYTES = xxh3_128().digest_size
_NAME = re.compile(r"[0-9a-f]{64}\.prefix")  # nothing else in the folder is touched
_FREED_TO = 0.95  # of the limit, so that a full folder is not listed again for each file


class _File(NamedTuple):
    used_at: int  # its date, in nanoseconds
    size: int
    path: str


class PrefixFiles:
    def __init__(self, folder: Path, limit: int) -> None:
        self._folder = folder
        self._limit = limit
        self._bytes = 0
        self._counted_at: int | None = None  # the folder's date when it held those
        self._has_warned = False
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
                raise LooplmError(f"cannot keep prefixes in {folder}: {cause}") from error

    def has(self, key: bytes) -> bool:
        try:
            return is_own_file(self._path(key).lstat())
        except OSError:
            return False

    def touch(self, key: bytes, used_at: int) -> bool:
        """False if there is no such file."""
        with suppress(OSError):
            if self.has(key):
                os.utime(self._path(key), ns=(used_at, used_at))
                return True
        return False

    def read(self, key: bytes) -> np.ndarray | None:
        """The content, as bytes. A damaged file is removed, so that it can be written again."""
        start = HEADER + key
        with suppress(OSError, MemoryError):
            if self.has(key):
                data = np.fromfile(self._path(key), np.uint8)
                checked = data[:-_CHECKSUM_BYTES]
                is_whole = xxh3_128(checked.data).digest() == data[-_CHECKSUM_BYTES:].tobytes()
                if is_whole and checked[: len(start)].tobytes() == start:
                    return checked[len(start) :]
                self._path(key).unlink()
        return None

    def write(self, key: bytes, arrays: Iterable[np.ndarray], used_at: int) -> bool:
        """Only files that were used before `used_at` make room for it. False if it was not stored."""
        parts = [memoryview(HEADER + key), *(array.reshape(-1).view(np.uint8).data for array in arrays)]
        size = sum(map(len, parts)) + _CHECKSUM_BYTES
        path = self._path(key)
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self._make_room(size, used_at):
                self._warn("its disk is full" if spare_disk(self._folder) < size else "prefix_store_bytes is too small")
                return False
            path.unlink(missing_ok=True)
            with create_private(path) as file:
                checksum = xxh3_128()
                for part in parts:
                    checksum.update(part)
                    file.write(part)
                file.write(checksum.digest())
            self._bytes += size
            self._counted_at = self._folder.stat().st_mtime_ns
        except FileExistsError:  # another process is writing the same
            return True
        except OSError as error:
            self._warn(error.strerror or repr(error))
            with suppress(OSError):
                path.unlink()
            return False
        return self.touch(key, used_at)

    def _make_room(self, size: int, used_at: int) -> bool:
        is_counted = self._folder.stat().st_mtime_ns == self._counted_at
        spare = spare_disk(self._folder)
        if is_counted and size <= min(self._limit - self._bytes, spare):
            return True
        files = self._list()
        self._bytes = sum(file.size for file in files)
        limit = min(self._limit, self._bytes + spare)
        if self._bytes + size > limit:
            for file in sorted(files):
                if file.used_at >= used_at or self._bytes + size <= _FREED_TO * limit:
                    break
                Path(file.path).unlink(missing_ok=True)
                self._bytes -= file.size
        return self._bytes + size <= limit

    def _list(self) -> list[_File]:
        files = []
        for entry in list(os.scandir(self._folder)):
            with suppress(FileNotFoundError):  # another process has removed it
                status = entry.stat(follow_symlinks=False)
                if _NAME.fullmatch(entry.name) and is_own_file(status):
                    files.append(_File(status.st_mtime_ns, status.st_size, entry.path))
        return files

    def _warn(self, cause: str) -> None:
        """By logging, since a filter could turn a warning into a failed request."""
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger("looplm").warning("A prefix was not stored whole in %s: %s.", self._folder, cause)

    def _path(self, key: bytes) -> Path:
        return self._folder / f"{key.hex()}.prefix"
