"""The engine's `Backend` on the reference operations."""

import math
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from looplm.ops.backend import Slab
from looplm.ops.tensor.recorder import TensorRecorder

FLOATS = {32: torch.float32, 16: torch.bfloat16}


@dataclass
class Matrix:
    shape: tuple[int, ...]
    bits: int
    device: torch.device
    values: Tensor = field(init=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.bits // 8

    def fill(self, weight: Tensor) -> None:
        self.values = weight.detach().to(self.device, FLOATS[self.bits], copy=True)


class _Lease:
    """A part of the arena, which is free again when this is gone."""


class TensorBackend:
    """An address is an offset into one arena, so that a pass gathers all its keys with one index."""

    kernels = "PyTorch's operations"
    keeps_rows_apart = False
    prompts_differ_from = 1 << 40

    def __init__(self, device: torch.device) -> None:
        self.device, self.arena = device, torch.empty(0, dtype=torch.uint8, device=device)
        self._end = 64  # 0 stands for no slot
        self._free: dict[int, list[int]] = defaultdict(list)  # by size

    def recorder(self, max_rows: int) -> TensorRecorder:
        return TensorRecorder(self, max_rows)

    def matrix(self, shape: tuple[int, ...], bits: int) -> Matrix:
        return Matrix(shape, bits, self.device)

    def packed(self, weight: Tensor, bits: int) -> Any:
        matrix = self.matrix(tuple(weight.shape), bits)
        matrix.fill(weight)
        return matrix

    def allocate(self, size: int) -> Slab:
        if not self._free[size]:
            self._free[size].append(self._end)
            self._end += size
            if self._end > len(self.arena):
                smaller, self.arena = self.arena, self.arena.new_empty(self._end // 32 * 40 + 64)
                self.arena[: len(smaller)] = smaller
        slab = Slab(self._free[size].pop(), _Lease())
        weakref.finalize(slab.memory, self._free[size].append, slab.address)
        return slab

    def at(self, address: int, size: int) -> Tensor:
        return self.arena[address : address + size]

    def move(self, target: int, source: int, size: int) -> None:
        self.at(target, size).copy_(self.at(source, size))

    def copy(self, x: Tensor) -> Tensor:
        return x.clone()

    def stack(self, rows: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(rows))

    def upload(self, x: np.ndarray) -> Tensor:
        return torch.from_numpy(x).to(self.device, copy=True)

    def download(self, x: Tensor) -> np.ndarray:
        return x.to("cpu", copy=True).numpy()

    def mark(self) -> Any:
        return perf_counter()

    def seconds(self, start: Any, end: Any) -> float | None:
        return end - start
