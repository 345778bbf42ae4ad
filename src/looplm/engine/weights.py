"""Gives a network its weights in the form that the kernels read, and keeps quantised copies on disk."""

import math
import warnings
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from looplm.engine.calibration_file import calibration_file, read_moments
from looplm.engine.stored import stored_file, storing
from looplm.model.network import Network
from looplm.ops.backend import Backend
from looplm.ops.cpu.backend import CpuBackend
from looplm.ops.cpu.memory import allocate, round_up
from looplm.ops.cpu.packing import LAYOUT, PackedMatrix
from looplm.ops.cpu.pool import Pool
from looplm.ops.devices import free_memory
from looplm.util.errors import LooplmError, LooplmWarning
from looplm.util.machine import in_words

if TYPE_CHECKING:
    from looplm.checkpoint.reader import Checkpoint

QUANTIZED_BITS = {"int8": 8, "int4": 4, "int8-calibrated": 8, "int4-calibrated": 4}


def calibration_for(quantize: str | None, checkpoint: Checkpoint | None) -> Path | None:
    """Only a name that asks for it gets it, so running `tune` changes nobody's output."""
    if not quantize or not quantize.endswith("-calibrated"):
        return None
    if not checkpoint:
        raise LooplmError(f"quantize {quantize} needs a model that has been saved, and then tuned with `looplm tune`")
    if not (path := calibration_file(checkpoint.folder, checkpoint.fingerprint())).is_file():
        raise LooplmError(f"quantize {quantize} needs a calibration of these very weights; run `looplm tune` on them")
    return path


def cache_file(folder: Path, fingerprint: str, bits: int, precise_bits: int, calibration: Path | None = None) -> Path:
    name = f"int{bits}{'-calibrated' if calibration else ''}.weights"
    state = fingerprint, LAYOUT, calibration and (calibration.stat().st_mtime_ns, calibration.stat().st_ino)
    return stored_file(name, (str(folder.resolve()), precise_bits), state)


def install(
    network: Network,
    read: Callable[[str], Tensor],
    bits: int,
    precise_bits: int,
    backend: Backend,
    cache: Path | None,
    calibration: Path | None = None,
) -> int:
    """Pack each matrix to `bits`, or to `precise_bits` if it must stay precise. Returns the bytes that they take."""
    matrices = {}
    for name, part, attribute in network.places():
        shape = tuple(getattr(part, attribute).shape)
        delattr(part, attribute)
        if attribute in part.matrices:
            matrices[name] = backend.matrix(shape, precise_bits if part.precise else bits)
        # The rest stay as they are stored. Of an embedding, only the rows in use are then ever brought into memory.
        setattr(part, attribute, matrices[name] if attribute in part.matrices else read(name))

    size = sum(matrix.size for matrix in matrices.values())
    if size > (free := free_memory(backend.device)):
        numbers = sum(math.prod(matrix.shape) for matrix in matrices.values())
        sizes = {name: int(numbers * (fewer + 0.5) / 8) for name, fewer in QUANTIZED_BITS.items() if fewer < bits}
        advice = next((f"; with quantize {name} it needs {in_words(n)}" for name, n in sizes.items() if n < free), "")
        raise LooplmError(f"the model needs {in_words(size)} of memory, and {in_words(free)} is free{advice}")
    if isinstance(backend, CpuBackend):
        _fill_arena(matrices, read, backend.pool, cache, calibration)
    elif calibration:
        raise LooplmError("calibrated weights need device cpu")
    else:  # a GPU quantises faster than a disk reads
        for name, matrix in matrices.items():
            matrix.fill(read(name))
    return size


def refill(network: Network, read: Callable[[str], Tensor], backend: Backend) -> None:
    """Give an installed network new values. Its matrices stay where they are."""
    blank = Network(network.spec)  # which still knows the names
    installed = dict(zip(blank.modules(), network.modules(), strict=True))
    pool = [backend.pool] if isinstance(backend, CpuBackend) else []
    for name, part, attribute in blank.places():
        if attribute in part.matrices:
            getattr(installed[part], attribute).fill(read(name).detach(), *pool)
        else:
            setattr(installed[part], attribute, read(name).detach().to("cpu", copy=True))


def _fill_arena(
    matrices: dict[str, PackedMatrix],
    read: Callable[[str], Tensor],
    pool: Pool,
    cache: Path | None,
    calibration: Path | None,
) -> None:
    # One block of memory in the order of use, so that prefetching runs on from one matrix into the next.
    starts = list(accumulate((round_up(matrix.size, 64) for matrix in matrices.values()), initial=0))
    arena = allocate(starts[-1])
    for (name, matrix), start in zip(matrices.items(), starts, strict=False):
        matrix.name, matrix.data = name, arena[start : start + matrix.size]
    if not (cache and _restore(cache, arena)):
        # Largest first: its source is in memory while little else is.
        for name in sorted(matrices, key=lambda name: -matrices[name].size):
            moments = read_moments(calibration, name, matrices[name].shape[-1]) if calibration else None
            matrices[name].fill(read(name), pool, moments)
        if cache:
            _store(cache, arena)


def _restore(cache: Path, arena: np.ndarray) -> bool:
    try:
        with cache.open("rb") as file:
            return file.readinto(arena.data) == len(arena) and file.read() == _checksum(arena)
    except OSError:
        return False


def _store(cache: Path, arena: np.ndarray) -> None:
    try:
        with storing(cache) as partial, partial.open("wb") as file:
            file.write(arena.data)
            file.write(_checksum(arena))
    except OSError as error:
        warnings.warn(f"the quantised weights were not cached in {cache.parent}: {error.strerror}", LooplmWarning, 5)


def _checksum(arena: np.ndarray) -> bytes:
    """Catches a damaged file, at the speed of memory."""
    return arena.view(np.uint64).sum().tobytes()
