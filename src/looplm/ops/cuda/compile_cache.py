"""Triton's cache of compiled kernels, made to survive damaged files and a folder that cannot be written to."""

import functools
import hashlib
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import triton
from triton.runtime.cache import FileCacheManager

from looplm.util.errors import LooplmError


def guard_compile_cache() -> None:
    """Unless the user has chosen a manager of their own."""
    if triton.knobs.cache.manager_class is None:
        triton.knobs.cache.manager_class = CheckedCache


class CheckedCache(FileCacheManager):
    """A group is the files of one kernel. It counts as cached only while they match their checksum."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        try:
            super().__init__(key, override, dump)
        except OSError:
            self._use_temporary_folder()

    def get_group(self, filename: str) -> dict[str, str] | None:
        with suppress(OSError, AttributeError, TypeError):  # the last two come from JSON of another shape
            group = super().get_group(filename)
            if group and Path(self.cache_dir, f"{filename}.sha256").read_bytes() == _checksum(group):
                return group
        return None

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        self.put(_checksum(group), f"{filename}.sha256")
        return super().put_group(filename, group)

    def put(self, data: bytes | str, filename: str, binary: bool = True) -> str:
        with suppress(OSError):
            return super().put(data, filename, binary)
        try:
            self._use_temporary_folder()
            return super().put(data, filename, binary)
        except OSError as error:
            advice = "TRITON_CACHE_DIR chooses another folder"
            raise LooplmError(f"cannot write Triton's kernel cache: {error.strerror}; {advice}") from error

    def _use_temporary_folder(self) -> None:
        folder = Path(_temporary().name, self.key)
        folder.mkdir(parents=True, exist_ok=True)
        self.cache_dir = str(folder)
        self.lock_path = str(folder / "lock")


@functools.cache
def _temporary() -> TemporaryDirectory[str]:
    """It is removed when the process ends."""
    return TemporaryDirectory(prefix="looplm-triton-", ignore_cleanup_errors=True)


def _checksum(group: dict[str, str]) -> bytes:
    digest = hashlib.sha256()
    for name, path in sorted(group.items()):
        digest.update(name.encode() + Path(path).read_bytes())
    return digest.digest()
