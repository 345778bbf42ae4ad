"""The engine's `Backend` on the Triton kernels. On the CPU, Triton's interpreter runs them and nothing is captured."""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from looplm.ops.backend import Slab
from looplm.ops.cuda.linear import TiledMatrix
from looplm.ops.cuda.recorder import TritonRecorder
from looplm.ops.tensor.backend import TensorBackend


class TritonBackend(TensorBackend):
    """An address is the device's own, so the cache can grow without moving."""

    kernels = "Triton kernels and CUDA graphs"
    keeps_rows_apart = True

    def __init__(self, device: torch.device) -> None:
        self._on_card = device.type == "cuda"
        super().__init__(torch.empty(0, device=device).device)  # with its index, whichever thread uses it
        self._slabs = WeakValueDictionary[int, Tensor]()
        # The graphs can share memory: they run one at a time, and leave their results outside it.
        self._graph_memory = torch.cuda.graph_pool_handle() if self._on_card else None

    def recorder(self, max_rows: int) -> TritonRecorder:
        return TritonRecorder(self, max_rows)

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
        if not self._on_card:
            return super().upload(x)
        return torch.from_numpy(x).pin_memory().to(self.device, non_blocking=True)

    def capture(self, function: Callable[[], None]) -> Callable[[], None]:
        """Runs `function` once, which compiles its kernels, and returns a faster way to run it."""
        if not self._on_card:
            function()
            return function
        with torch.cuda.device(self.device):
            function()
            graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
            with torch.cuda.graph(graph, self._graph_memory, stream, capture_error_mode="thread_local"):
                function()
        return graph.replay

    def mark(self) -> Any:
        if not self._on_card:
            return super().mark()
        return torch.cuda.current_stream(self.device).record_event(torch.cuda.Event(enable_timing=True))

    def seconds(self, start: Any, end: Any) -> float | None:
        if not self._on_card:
            return super().seconds(start, end)
        return start.elapsed_time(end) / 1000 if end.query() else None
