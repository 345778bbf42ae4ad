"""Capture, with a stand-in for CUDA's graphs that keeps the launches made while it is open."""

import gc
from contextlib import nullcontext
from itertools import product
from unittest.mock import Mock

import pytest
import torch
from support import backend

from looplm.ops.cuda.graphs import Graphs
from looplm.ops.paging import Views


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


@pytest.mark.triton
def test_warming_up_leaves_no_graph_for_a_pass_to_capture():
    device = backend("triton")
    device.graphs = Mock()  # whose graphs do nothing
    ops = device.recorder(160)
    unsealed = device.recorder(160)
    q, k, v = (ops.new(16) for _ in range(3))
    ops.pin(ops.attend(q, k, v, 16, 1 << 40, Views(160), 0, 4))
    ops.seal()
    device.warm_up()
    assert set(ops.graphs) == set(product((1, 4, 8, 16, 32, 64, 128, 160), (False, True)))
    assert not unsealed.graphs


def test_a_failed_capture_is_closed(graphs):
    def function():
        if Graph.open:
            raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        graphs.capture(function)
    assert Graph.open is None and gc.isenabled()
    graphs.capture(lambda: None)()
