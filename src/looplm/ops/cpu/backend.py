"""The engine's `Backend` on the Numba kernels."""

import ctypes
from collections.abc import Sequence
from time import perf_counter

import numpy as np
import torch

from looplm.ops.backend import Slab
from looplm.ops.cpu.memory import allocate
from looplm.ops.cpu.packing import PackedMatrix
from looplm.ops.cpu.pool import Pool
from looplm.ops.cpu.recorder import Recorder
from looplm.ops.cpu.tape import Tape
from looplm.ops.cpu.target import PATH


class CpuBackend:
    device = torch.device("cpu")
    keeps_rows_apart = True
    prompts_differ_from = 1 << 40

    def __init__(self, threads: int) -> None:
        self.pool = Pool(threads)
        self.kernels = f"{PATH} kernels and {threads} {'threads' if threads > 1 else 'thread'}"

    def recorder(self, max_rows: int) -> Recorder:
        return Recorder(Tape(self.pool, max_rows))

    def matrix(self, shape: tuple[int, ...], bits: int) -> PackedMatrix:
        return PackedMatrix(shape, bits)

    def packed(self, weight: torch.Tensor, bits: int) -> PackedMatrix:
        matrix = self.matrix(tuple(weight.shape), bits)
        matrix.data = allocate(matrix.size)
        matrix.fill(weight, self.pool)
        return matrix

    def warm_up(self) -> None:
        """A tape got its kernels and its few megabytes when it was sealed."""

    def allocate(self, size: int) -> Slab:
        memory = allocate(size)
        return Slab(memory.ctypes.data, memory)

    def release_memory(self) -> None:
        """A slab is unmapped as soon as it is dropped."""

    def at(self, address: int, size: int) -> np.ndarray:
        return np.frombuffer(ctypes.memoryview_at(address, size), np.uint8)

    def move(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)

    def copy(self, x: np.ndarray) -> np.ndarray:
        return x.copy()

    def stack(self, rows: Sequence[np.ndarray]) -> np.ndarray:
        return np.array(rows)

    def upload(self, x: np.ndarray) -> np.ndarray:
        return x

    download = upload

    def mark(self) -> float:
        return perf_counter()

    def seconds(self, start: float, end: float) -> float | None:
        return end - start
