"""Records a model onto the Triton kernels, and replays it as one graph for each of a few row counts.

Loops, positions and cache addresses are data in fixed buffers, so one graph serves every loop and every mix of depths.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from looplm.ops import reference
from looplm.ops.backend import CANDIDATES
from looplm.ops.cuda import attention, cache_write, linear, rowwise, sampling
from looplm.ops.cuda.cache_write import Heads
from looplm.ops.cuda.delta_rule import delta_rule
from looplm.ops.cuda.views import DeviceViews
from looplm.ops.paging import Views
from looplm.ops.symbol import Symbol
from looplm.ops.tensor.recorder import TensorRecorder

if TYPE_CHECKING:
    from looplm.ops.cuda.backend import TritonBackend

BUCKETS = (1, 4, 8, 16, 32, 64, 128)


def bucket(rows: int, max_rows: int) -> int:
    return next((size for size in BUCKETS if rows <= size < max_rows), max_rows)


class TritonRecorder(TensorRecorder):
    backend: TritonBackend

    def __init__(self, backend: TritonBackend, max_rows: int) -> None:
        super().__init__(backend, max_rows)
        self.graphs: dict[int, Callable[[], None]] = {}
        self._views: dict[Views, DeviceViews] = {}

    def seal(self) -> None:
        """Put all that the host feeds in one buffer, so that a run needs one transfer."""
        super().seal()
        ends = np.cumsum([0, *(-(-array.nbytes // 16) * 16 for array, _ in self.feeds.values())]).tolist()
        self._fed = torch.zeros(ends[-1], dtype=torch.uint8, device=self.backend.device)
        self._starts = ends[:-1]
        for start, (array, symbol) in zip(self._starts, self.feeds.values(), strict=True):
            kind = torch.float32 if array.dtype == np.float32 else torch.int64
            symbol.storage.buffer = self._fed[start : start + array.nbytes].view(kind).view(array.shape)

    def run(self, rows: int) -> None:
        """The rows that pad a bucket are fed zeros, with which they read and write no cache."""
        if not self.steps:
            return
        size = bucket(rows, self.max_rows)
        if size not in self.graphs:
            self._fed.zero_()  # capturing runs it once
            self.graphs[size] = self.backend.capture(partial(self.replay, size))
        for views in self._views.values():
            views.refresh(rows, self.backend)
        if self.feeds:
            staged = np.zeros(len(self._fed), np.uint8)
            for start, (array, _) in zip(self._starts, self.feeds.values(), strict=True):
                staged[start : start + array[:rows].nbytes] = array[:rows].view(np.uint8).ravel()
            self._fed.copy_(self.backend.upload(staged))
        self.graphs[size]()

    def linear(self, x: Symbol, weight: Any) -> Symbol:
        return self.call(linear.linear, weight.shape[0], x, weight)

    def experts(self, x: Symbol, scores: Symbol, gate_up: Any, down: Any, top_k: int, renormalize: bool) -> Symbol:
        return self.call(linear.experts, x.width, x, scores, gate_up, down, top_k, renormalize)

    def rms_norm(self, x: Symbol, gain: Symbol | Tensor, eps: float) -> Symbol:
        return self.call(rowwise.rms_norm, x.width, x, self.constant(gain), eps)

    def swiglu(self, x: Symbol) -> Symbol:
        return self.call(rowwise.swiglu, x.width // 2, x)

    def total(self, x: Symbol, parts: int = 1) -> Symbol:
        return self.call(rowwise.total, parts, x, parts)

    def attend(
        self, q: Symbol, k: Symbol, v: Symbol, head_dim: int, window: int, views: Views, offset: int, size: int
    ) -> Symbol:
        if views not in self._views:
            self._views[views] = DeviceViews(views, window)
        rows = self.fed(self._views[views].rows)
        q, k, waves, heads = _unfused(q, k, Heads(head_dim, size == 4, offset))
        q = self.call(cache_write.write, q.width, q, k, v, rows, waves, heads)
        return self.call(attention.attend, q.width, q, rows, k.width // head_dim, window, heads)

    def delta_rule(
        self, qkv: Symbol, taps: Tensor, strength: Symbol, log_decay: Symbol, links: np.ndarray, offset: int
    ) -> Symbol:
        filters, gates = self.constant(taps).view(taps.shape), self.concat(strength, log_decay)
        return self.call(delta_rule, qkv.width // 3, qkv, filters, gates, self.fed(links), offset)

    def sample(self, logits: Symbol, rules: np.ndarray, keys: np.ndarray) -> Tensor:
        return self.pin(self.call(sampling.sample, 2 * CANDIDATES, logits, self.fed(rules), self.fed(keys)))


def _unfused(q: Symbol, k: Symbol, heads: Heads) -> tuple[Symbol, Symbol, Symbol | None, Heads]:
    """Go back past the RoPE and the norms that made `q` and `k`, since the cache write can do those itself."""
    waves = None
    if q.storage is k.storage and q.storage.function is reference.rotate:
        both, waves, adjacent = q.storage.operands
        q, k = both[..., q.start : q.start + q.width], both[..., k.start : k.start + k.width]
        heads = heads._replace(adjacent=adjacent)
    if q.storage is k.storage and q.storage.function is reference.concat:
        norms = [part.storage.operands for part in q.storage.operands if part.storage.function is rowwise.rms_norm]
        if [isinstance(gain, Tensor) and gain.shape[1] == heads.dim for _, gain, _ in norms] == [True, True]:
            (q, q_gain, eps), (k, k_gain, _) = norms
            heads = heads._replace(gains=(q_gain, k_gain), eps=eps)
    return q, k, waves, heads
