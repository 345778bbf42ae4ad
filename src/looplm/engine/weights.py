"""Gives a network its weights, in the form that the kernels read.

Each matrix is packed, and perhaps quantised, by the backend. On a CPU they all lie in one block of memory, of which a
quantised copy is kept in the cache. The other parameters stay tensors. None refers to the checkpoint's files.
What a GGUF file has quantised stays as it is wherever the CPU has a kernel for its type.
"""

import math
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from looplm.engine.calibration_file import read_moments
from looplm.engine.quantized_file import Pieces, fill_pieces, kept_table, stacked_matrix
from looplm.engine.stored import stored_file, storing, weights_source
from looplm.model.layers import Assembly, Part
from looplm.model.network import Network
from looplm.ops.backend import Backend
from looplm.ops.cpu.backend import CpuBackend
from looplm.ops.cpu.gguf_blocks import BlockTable, StackedMatrix
from looplm.ops.cpu.memory import allocate, round_up
from looplm.ops.cpu.packing import LAYOUT, PackedMatrix
from looplm.ops.cpu.pool import Pool
from looplm.ops.devices import SMALLER_WEIGHTS, free_memory, packed_bytes
from looplm.util.errors import LooplmError, LooplmWarning
from looplm.util.files import cache_root
from looplm.util.machine import in_words
from looplm.util.progress import showing_progress

QUANTIZED_BITS = {"int8": 8, "int4": 4, "int8-calibrated": 8, "int4-calibrated": 4}
LARGE_TABLE_BYTES = 128 << 20
_SHARE_FOR_WEIGHTS = 0.9  # of the free memory: an option that is advised must leave some for the cache

type Read = Callable[[str], Tensor]  # a parameter by its name


def cache_file(
    network: Assembly, folder: Path, fingerprint: str, bits: int, precise_bits: int, calibration: Path | None
) -> Path:
    """Where the quantised copy is kept. Options that leave the same matrices share it."""
    name = f"int{bits}-calibrated.weights" if calibration else f"int{min(bits, 8)}.weights"
    calibrated_by = (calibration.stat().st_mtime_ns, calibration.stat().st_ino) if calibration else None
    places = [(name, part) for name, part, attribute in network.places() if attribute in part.matrices]
    matrices = [(name, _bits_of(part, bits, precise_bits)) for name, part in places]
    source = weights_source(folder, precise_bits)
    return stored_file(name, source, (LAYOUT, fingerprint, calibrated_by), matrices)


def install(
    network: Assembly,
    read: Read,
    bits: int,
    precise_bits: int,
    backend: Backend,
    copy: Path | None,
    calibration: Path | None = None,
    pieces: Pieces | None = None,
) -> int:
    """Pack each matrix to `bits`, or to `precise_bits` if it must stay precise. Returns the bytes that they take.

    `read` must give tensors that nothing else will change. `copy` is the `cache_file`, if one is to be used. With
    `pieces`, which only a CPU takes, `bits` is the most that a matrix gets.
    """
    matrices: dict[str, Any] = {}
    tensors = []
    numbers = Counter[int]()  # of weights, by the fewest bits that they may have
    for name, part, attribute in network.places():
        shape = tuple(getattr(part, attribute).shape)
        delattr(part, attribute)
        if attribute in part.matrices:
            wanted = _bits_of(part, bits, precise_bits)
            matrices[name] = stacked_matrix(pieces(name), wanted) if pieces else backend.matrix(shape, wanted)
            setattr(part, attribute, matrices[name])
            numbers[_bits_of(part, 0, precise_bits)] += math.prod(shape)
        else:
            tensors.append((name, part, attribute))
    size = sum(matrix.size for matrix in matrices.values())
    _require_room(size, numbers, bits, backend)

    on_cpu = isinstance(backend, CpuBackend)
    for name, part, attribute in tensors:
        setattr(part, attribute, _cpu_tensor(name, read, pieces) if on_cpu else read(name))
    if isinstance(backend, CpuBackend):
        _fill_arena(matrices, read, bits, backend.pool, copy, calibration, pieces)
    elif calibration:
        raise LooplmError("calibrated weights need device cpu")
    else:  # a GPU quantises faster than a disk reads
        _fill_each(matrices, bits, lambda name: matrices[name].fill(read(name)))
    return size


def refill(network: Network, read: Read, backend: Backend) -> None:
    """Give an installed network new values. Its matrices stay where they are."""
    blank = Network(network.spec)  # which still knows the names
    installed = dict(zip(blank.modules(), network.modules(), strict=True))
    pool = [backend.pool] if isinstance(backend, CpuBackend) else []
    for name, part, attribute in blank.places():
        value = read(name).detach()
        shape = getattr(part, attribute).shape
        if value.shape != shape:
            raise LooplmError(f"the new {name} has shape {list(value.shape)}, not {list(shape)}")
        if attribute in part.matrices:
            getattr(installed[part], attribute).fill(value, *pool)
        else:
            setattr(installed[part], attribute, value.to("cpu", copy=True))


def _bits_of(part: Part, bits: int, precise_bits: int) -> int:
    return precise_bits if part.precise else max(bits, part.least_bits)


def _require_room(size: int, numbers: Counter[int], bits: int, backend: Backend) -> None:
    free = free_memory(backend.device)
    if size <= free:
        return
    advice = ""
    for option, fewer_bits in SMALLER_WEIGHTS.items():
        if fewer_bits < bits:
            smaller = sum(packed_bytes(count, max(fewer_bits, least)) for least, count in numbers.items())
            if smaller <= _SHARE_FOR_WEIGHTS * free:
                advice = f"; with {option} it needs {in_words(smaller)}"
                break
            advice = f"; even with {option} it needs {in_words(smaller)}, and more for its cache"
    raise LooplmError(f"the model needs {in_words(size)} of memory, and {in_words(free)} is free{advice}")


def _cpu_tensor(name: str, read: Read, pieces: Pieces | None) -> Tensor | BlockTable:
    table = kept_table(pieces(name)) if pieces else None
    if table:
        return table._replace(blocks=_paged_if_large(torch.from_numpy(table.blocks)).numpy())
    return _paged_if_large(read(name))


def _paged_if_large(table: Tensor) -> Tensor:
    """Few rows of a large embedding are ever used. Mapped from a nameless file of our own, only those take memory."""
    if table.nbytes < LARGE_TABLE_BYTES:
        return table
    try:
        cache_root().mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.TemporaryFile(dir=cache_root()) as file:
            file.write(table.contiguous().view(torch.uint8).numpy().data)
            file.flush()
            mapped = np.memmap(file, np.uint8, "r+")
    except OSError:
        return table
    return torch.from_numpy(mapped).view(table.dtype).view(table.shape)


def _fill_arena(
    matrices: dict[str, PackedMatrix | StackedMatrix],
    read: Read,
    bits: int,
    pool: Pool,
    copy: Path | None,
    calibration: Path | None,
    pieces: Pieces | None,
) -> None:
    if not any(matrix.is_rounded for matrix in matrices.values()):
        copy = None  # the checkpoint is as quick to read
    # One block of memory in the order of use, so that prefetching runs on from one matrix into the next.
    starts = list(accumulate((round_up(matrix.size, 64) for matrix in matrices.values()), initial=0))
    arena = allocate(starts[-1])
    for (name, matrix), start in zip(matrices.items(), starts, strict=False):
        matrix.name = name
        matrix.place(arena[start : start + matrix.size])
    if copy and _restore(copy, arena):
        return

    def fill(name: str) -> None:
        matrix = matrices[name]
        moments = read_moments(calibration, name, matrix.shape[-1]) if calibration else None
        if isinstance(matrix, PackedMatrix):
            matrix.fill(read(name), pool, moments)
        else:
            assert pieces
            fill_pieces(matrix, pieces(name), pool, moments)

    _fill_each(matrices, bits, fill)
    if copy:
        _store(copy, arena)


def _fill_each(matrices: Mapping[str, Any], bits: int, fill: Callable[[str], None]) -> None:
    what = f"Quantising to int{bits}" if bits in QUANTIZED_BITS.values() else "Loading the weights"
    total = sum(matrix.size for matrix in matrices.values())
    done = 0
    with showing_progress(what, lambda: (done, total)):
        # Largest first: its source is in memory while little else is.
        for name in sorted(matrices, key=lambda name: -matrices[name].size):
            fill(name)
            done += matrices[name].size


def _restore(copy: Path, arena: np.ndarray) -> bool:
    try:
        with copy.open("rb") as file:
            return file.readinto(arena.data) == len(arena) and file.read() == _checksum(arena)
    except OSError:
        return False


def _store(copy: Path, arena: np.ndarray) -> None:
    try:
        with storing(copy) as partial, partial.open("wb") as file:
            file.write(arena.data)
            file.write(_checksum(arena))
    except OSError as error:
        message = f"the quantised weights were not cached in {copy.parent}: {error.strerror}"
        warnings.warn(message, LooplmWarning, stacklevel=1)


def _checksum(arena: np.ndarray) -> bytes:
    """Catches a damaged file, at the speed of memory."""
    return arena.view(np.uint64).sum().tobytes()
