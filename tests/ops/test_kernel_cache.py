"""Whatever has happened to the kernel cache, a kernel compiles and is right."""

import errno
from pathlib import Path

import numba
import numpy as np
import pytest
from numba.core import caching

from looplm.ops.cpu import rowwise
from looplm.ops.cpu.kernel import compiled


@pytest.fixture(autouse=True)
def private_kernel_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


def came_from_the_cache():
    kernel = compiled.__wrapped__(rowwise.copy)
    arrays = np.zeros(3, np.float32), np.arange(3, dtype=np.float32)
    kernel.ctypes(*(each.ctypes.data_as(kernel.ctypes.argtypes[0]) for each in arrays), 3)
    assert arrays[0].tolist() == [0, 1, 2]
    return bool(kernel.cache_hits)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: bytes(len(data)),
        lambda data: data[:400] + bytes([data[400] ^ 1]) + data[401:],
    ],
    ids=["empty", "truncated", "zeros", "one bit"],
)
def test_a_damaged_file_is_compiled_again_and_mended(damage, tmp_path):
    assert not came_from_the_cache()
    for path in filter(Path.is_file, tmp_path.rglob("*")):
        path.write_bytes(damage(path.read_bytes()))
    assert not came_from_the_cache()
    assert came_from_the_cache()


def test_a_full_disk(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", refuse)
    assert not came_from_the_cache()
    assert not came_from_the_cache()


def test_no_folder_can_be_written_to(monkeypatch):
    def refuse(_):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", refuse)
    assert not came_from_the_cache()
