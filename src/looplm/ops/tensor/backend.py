"""The engine's `Backend` on the reference operations."""

import math
import weakref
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
_FIRST_ADDRESS = 64  # 0 stands for no slot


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


@dataclass
class _Lease:
    """A part of the arena, which is free again when this is gone."""

    end: int


class TensorBackend:
    """An address is an offset into one arena, so that a pass gathers all its keys with one index."""

    kernels = "PyTorch's operations"
    keeps_rows_apart = False
    prompts_differ_from = 1 << 40

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.arena = torch.empty(0, dtype=torch.uint8, device=device)
        self._leases = weakref.WeakValueDictionary[int, _Lease]()  # by address

    def recorder(self, max_rows: int) -> TensorRecorder:
        return TensorRecorder(self, max_rows)

    def matrix(self, shape: tuple[int, ...], bits: int) -> Matrix:
        return Matrix(shape, bits, self.device)

    def packed(self, weight: Tensor, bits: int) -> Any:
        matrix = self.matrix(tuple(weight.shape), bits)
        matrix.fill(weight)
        return matrix

    def warm_up(self) -> None:
        """PyTorch's operations keep nothing between passes."""

    def allocate(self, size: int) -> Slab:
        """In the lowest gap that is large enough, so that the arena's end can be given back."""
        address = _FIRST_ADDRESS
        for start, lease in sorted(self._leases.items()):
            if address + size <= start:
                break
            address = lease.end
        end = address + size
        if end > len(self.arena):
            self._resize(end + end // 4)
        lease = _Lease(end)
        self._leases[address] = lease
        return Slab(address, lease)

    def release_memory(self) -> None:
        end = max((lease.end for lease in self._leases.values()), default=0)
        if end < len(self.arena) // 2:  # shrinking copies what is left
            self._resize(end)
        if self.device.type != "cpu":  # PyTorch keeps what it has freed
            torch.get_device_module(self.device).empty_cache()

    def _resize(self, size: int) -> None:
        arena = self.arena.new_empty(size + -size % 64)  # whole numbers of any type
        kept = min(size, len(self.arena))
        arena[:kept] = self.arena[:kept]
        self.arena = arena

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
