"""The engine's `Backend` on the Triton kernels. On the CPU, Triton's interpreter runs them and nothing is captured."""

from typing import Any
from weakref import WeakSet, WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from looplm.ops.backend import Slab
from looplm.ops.cuda.compile_cache import guard_compile_cache
from looplm.ops.cuda.graphs import Graphs, Work
from looplm.ops.cuda.linear import TiledMatrix
from looplm.ops.cuda.recorder import TritonRecorder
from looplm.ops.tensor.backend import TensorBackend


class TritonBackend(TensorBackend):
    """An address is the device's own, so the cache can grow without moving."""

    kernels = "Triton kernels and CUDA graphs"
    keeps_rows_apart = True
    prompts_differ_from = 1024  # from there PyTorch attends for a prompt's rows

    def __init__(self, device: torch.device) -> None:
        super().__init__(torch.empty(0, device=device).device)  # with its index, whichever thread uses it
        guard_compile_cache()
        self._slabs = WeakValueDictionary[int, Tensor]()
        self._recorders = WeakSet[TritonRecorder]()
        self.graphs = Graphs(self.device) if device.type == "cuda" else None

    def recorder(self, max_rows: int) -> TritonRecorder:
        recorder = TritonRecorder(self, max_rows)
        self._recorders.add(recorder)
        return recorder

    def warm_up(self) -> None:
        if self.graphs:
            for recorder in list(self._recorders):
                recorder.capture_all()

    def matrix(self, shape: tuple[int, ...], bits: int) -> TiledMatrix:
        return TiledMatrix(shape, bits, self.device)

    def allocate(self, size: int) -> Slab:
        memory = torch.empty(size, dtype=torch.uint8, device=self.device)
        self._slabs[memory.data_ptr()] = memory
        return Slab(memory.data_ptr(), memory)

    def at(self, address: int, size: int) -> Tensor:
        start = max(start for start in self._slabs if start <= address)
        return self._slabs[start][address - start : address - start + size]

    def upload(self, x: np.ndarray) -> Tensor:
        if not self.graphs:
            return super().upload(x)
        # A fresh pinned block, which PyTorch's allocator keeps from others until the card has read it.
        return torch.from_numpy(x).pin_memory().to(self.device, non_blocking=True)

    def capture(self, function: Work) -> Work:
        """Runs `function` once, which compiles its kernels, and returns a faster way to run it."""
        if self.graphs:
            return self.graphs.capture(function)
        function()
        return function

    def between_graphs(self, work: Work) -> None:
        if self.graphs:
            self.graphs.between(work)
        else:
            work()

    def mark(self) -> Any:
        if not self.graphs:
            return super().mark()
        return torch.cuda.current_stream(self.device).record_event(torch.cuda.Event(enable_timing=True))

    def seconds(self, start: Any, end: Any) -> float | None:
        if not self.graphs:
            return super().seconds(start, end)
        return start.elapsed_time(end) / 1000 if end.query() else None
