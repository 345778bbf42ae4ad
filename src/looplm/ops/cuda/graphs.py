"""Captures a function's launches as CUDA graphs, with gaps for work whose shapes change from pass to pass."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

type Work = Callable[[], None]


class Graphs:
    """They share memory, since they run one at a time and leave their results outside it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._memory = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)  # memory is reused only on the stream that freed it
        self._first: torch.cuda.CUDAGraph | None = None  # a pool that has lost all its graphs cannot be used again
        self._parts: list[Work] | None = None

    def capture(self, function: Work) -> Work:
        with torch.cuda.device(self._device):
            function()  # compiling and loading a kernel cannot be captured
            torch.cuda.synchronize()
            parts: list[Work] = []
            self._parts = parts
            with _without_collection(), torch.cuda.stream(self._stream):
                self._begin()
                try:
                    function()
                except BaseException:
                    with suppress(RuntimeError):  # it would hide the cause
                        self._graph.capture_end()
                    raise
                finally:
                    self._parts = None
                self._end(parts)

        def replay() -> None:
            with torch.cuda.device(self._device):
                for part in parts:
                    part()

        return replay

    def between(self, work: Work) -> None:
        """Run `work` at this point of every replay. It keeps alive the tensors through which it meets the graphs."""
        if self._parts is None:
            work()
            return
        self._end(self._parts)
        self._parts.append(work)
        self._begin()

    def _begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._first = self._first or self._graph
        self._graph.capture_begin(self._memory, capture_error_mode="thread_local")

    def _end(self, parts: list[Work]) -> None:
        self._graph.capture_end()
        parts.append(self._graph.replay)


@contextmanager
def _without_collection() -> Iterator[None]:
    """Collecting another engine's graphs would spoil a capture."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
