"""Capture, with a stand-in for CUDA's graphs that keeps the launches made while it is open."""

import gc
from contextlib import nullcontext

import pytest
import torch

from looplm.ops.cuda.graphs import Graphs


class Graph:
    open = None

    def capture_begin(self, pool, capture_error_mode):
        assert Graph.open is None and not gc.isenabled()
        Graph.open, self.launches = self, []

    def capture_end(self):
        assert Graph.open is self
        Graph.open = None

    def replay(self):
        for each in self.launches:
            each()


def launch(kernel):
    return Graph.open.launches.append(kernel) if Graph.open else kernel()


@pytest.fixture
def graphs(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    for name in ("graph_pool_handle", "Stream", "stream", "device", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: nullcontext())
    return Graphs(torch.device("cuda"))


def test_a_gap_runs_between_its_graphs_and_never_inside_one(graphs):
    log = []

    def function():
        launch(lambda: log.append("before"))
        graphs.between(lambda: log.append(Graph.open or "gap"))
        launch(lambda: log.append("after"))

    replay = graphs.capture(function)
    assert log == ["before", "gap", "after"]  # the warm-up alone has run
    replay()
    assert log == ["before", "gap", "after"] * 2


def test_a_failed_capture_is_closed(graphs):
    def function():
        if Graph.open:
            raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        graphs.capture(function)
    assert Graph.open is None and gc.isenabled()
    graphs.capture(lambda: None)()
