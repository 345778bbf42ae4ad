"""Records a model onto the Triton kernels, and replays it as one graph for each of a few row counts.

Loops, positions and cache addresses are data in fixed buffers, so one graph serves every loop and every mix of depths.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from looplm.ops import reference
from looplm.ops.backend import CANDIDATES
from looplm.ops.cpu.memory import round_up
from looplm.ops.cuda import attention, cache_write, linear, long_prompts, records, rowwise, sampling
from looplm.ops.cuda.cache_write import Heads
from looplm.ops.cuda.delta_rule import delta_rule
from looplm.ops.cuda.history import history
from looplm.ops.cuda.views import DeviceViews
from looplm.ops.interface import Caps, ScoreBias
from looplm.ops.paging import Views
from looplm.ops.records import ANCHOR
from looplm.ops.symbol import ADD, Symbol
from looplm.ops.tensor.recorder import Step, TensorRecorder

if TYPE_CHECKING:
    from looplm.ops.cuda.backend import TritonBackend

BUCKETS = (1, 4, 8, 16, 32, 64, 128)


def bucket(rows: int, max_rows: int) -> int:
    return next((size for size in BUCKETS if rows <= size < max_rows), max_rows)


class TritonRecorder(TensorRecorder):
    backend: TritonBackend

    def __init__(self, backend: TritonBackend, max_rows: int) -> None:
        super().__init__(backend, max_rows)
        self.graphs: dict[tuple[int, bool], Callable[[], None]] = {}  # by rows, and whether it has gaps
        self._views: dict[Views, DeviceViews] = {}
        self._tiles: dict[DeviceViews, list[long_prompts.Tile]] = {}  # of the run in progress
        self._has_gaps = False
        self.is_sealed = False

    def seal(self) -> None:
        """Put all that the host feeds in one buffer, so that a run needs one transfer."""
        super().seal()
        self._narrow_inputs_of_products()
        self.is_sealed = True
        sizes = [round_up(array.nbytes, 16) for array, _ in self.feeds.values()]
        ends = list(accumulate(sizes, initial=0))
        self._fed = torch.zeros(ends[-1], dtype=torch.uint8, device=self.backend.device)
        self._starts = ends[:-1]
        for start, (array, symbol) in zip(self._starts, self.feeds.values(), strict=True):
            kind = torch.float32 if array.dtype == np.float32 else torch.int64
            symbol.storage.buffer = self._fed[start : start + array.nbytes].view(kind).view(array.shape)

    def _narrow_inputs_of_products(self) -> None:
        """A product rounds its input to bfloat16. Where nothing else reads it, its maker does so once for all tiles."""
        wide = {step for step in self.steps if step.buffer is not None}
        for step in self.steps:
            rounds = _kernel(step) is linear.linear and step.operands[1].bits < 32
            wide.update(step.sources[1:] if rounds else step.sources)
        for step in self.steps:
            if step not in wide and _kernel(step) in (rowwise.rms_norm, linear.linear, self._attend):
                assert step.function
                step.function = partial(step.function, dtype=torch.bfloat16)

    def capture_all(self) -> None:
        """Every graph that a run can need. The largest comes first, so that the others fit in its memory."""
        if not self.is_sealed or not self.steps:
            return
        for rows in range(self.max_rows, 0, -1):
            self._graph(rows, has_gaps=False)
            if any(views.sees_all for views in self._views.values()):
                self._graph(rows, has_gaps=True)

    def run(self, rows: int) -> None:
        """The rows that pad a bucket are fed zeros, with which they read and write no cache."""
        if not self.steps:
            return
        if self.backend.graphs and not self.graphs:  # now, or speculation would take a capture for a pass's cost
            self.capture_all()
        tiles = {views: views.refresh(rows, self.backend) for views in self._views.values()}
        graph = self._graph(rows, any(tiles.values()))
        self._send(rows)
        self._tiles = tiles
        graph()

    def feed(self, rows: int) -> int:
        """For a run with pauses, which takes no graph."""
        self._tiles = {views: views.refresh(rows, self.backend) for views in self._views.values()}
        self._has_gaps = True
        self._send(rows)
        return bucket(rows, self.max_rows)

    def _send(self, rows: int) -> None:
        if self.feeds:
            staged = np.zeros(len(self._fed), np.uint8)
            for start, (array, _) in zip(self._starts, self.feeds.values(), strict=True):
                staged[start : start + array[:rows].nbytes] = array[:rows].view(np.uint8).ravel()
            self._fed.copy_(self.backend.upload(staged))

    def _graph(self, rows: int, has_gaps: bool) -> Callable[[], None]:
        def replay() -> None:
            self._has_gaps = has_gaps
            self.replay(size)

        size = bucket(rows, self.max_rows)
        if (size, has_gaps) not in self.graphs:
            self._fed.zero_()  # capturing runs it once, which must touch no cache
            self._tiles = {}
            self.graphs[size, has_gaps] = self.backend.capture(replay)
        return self.graphs[size, has_gaps]

    def binary(self, operator: int, x: Any, y: Any) -> Symbol:
        """A product or a norm adds its own residual, since a launch costs as much as reading some megabytes."""
        if operator == ADD and isinstance(x, Symbol) and isinstance(y, Symbol) and y.recorder is self:
            step = y.storage
            if _is_plain(step, linear.linear, rowwise.rms_norm) and x.width == y.width == step.width:
                return self.call(step.function, x.width, *step.operands, x)
        return super().binary(operator, x, y)

    def linear(self, x: Symbol, weight: Any) -> Symbol:
        return self.call(linear.linear, weight.shape[0], x, weight)

    def experts(
        self,
        x: Symbol,
        scores: Symbol,
        gate_up: Any,
        down: Any,
        top_k: int,
        renormalize: bool,
        ranking: Symbol | None = None,
        caps: Caps | None = None,
    ) -> Symbol:
        return self.call(linear.experts, x.width, x, scores, gate_up, down, top_k, renormalize, ranking, caps)

    def rms_norm(self, x: Symbol, gain: Symbol | Tensor, eps: float) -> Symbol:
        return self.call(rowwise.rms_norm, x.width, x, self.constant(gain), eps)

    def swiglu(self, x: Symbol) -> Symbol:
        step = x.storage
        if _is_plain(step, linear.linear) and x.width == step.width:
            return self.call(partial(linear.linear, gated=True), x.width // 2, *step.operands)
        return self.call(rowwise.swiglu, x.width // 2, x)

    def total(self, x: Symbol, parts: int = 1) -> Symbol:
        return self.call(rowwise.total, parts, x, parts)

    def attend(
        self,
        q: Symbol,
        k: Symbol,
        v: Symbol,
        head_dim: int,
        window: int,
        views: Views,
        offset: int,
        size: float,
        bias: ScoreBias | None = None,
    ) -> Symbol:
        rows = self._fed_views(views, window, may_leave_far_rows=not bias)  # PyTorch's attention takes no bias
        later = views.differences and self._fed_views(views.differences, window, may_leave_far_rows=False)
        q, k, waves, heads = _unfused(q, k, Heads(head_dim, int(8 * size), offset))
        q = self.call(cache_write.write, q.width, q, k, v, rows, later, waves, heads)
        operands = self._views[views], q, rows, later, k.width // head_dim, window, heads, *self.operands(bias)
        out = self.call_after_pause(self._attend, q.width, *operands)
        return self.call(records.unmix, q.width, out, head_dim) if size == ANCHOR else out

    def _fed_views(self, views: Views, window: int, may_leave_far_rows: bool) -> Symbol:
        if views not in self._views:
            self._views[views] = DeviceViews(views, window)
        self._views[views].sees_all &= may_leave_far_rows
        return self.fed(self._views[views].rows)

    def _attend(
        self,
        views: DeviceViews,
        q: Tensor,
        rows: Tensor,
        later: Tensor | None,
        kv_heads: int,
        window: int,
        heads: Heads,
        *bias: Tensor,
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        def far_rows() -> None:
            for tile in self._tiles.get(views, ()):
                long_prompts.attend(out, q, tile, kv_heads, heads)

        out = attention.attend(q, rows, later, kv_heads, window, heads, *bias, dtype=dtype)
        if self._has_gaps:
            self.backend.between_graphs(far_rows)
        return out

    def delta_rule(
        self, qkv: Symbol, taps: Tensor, strength: Symbol, log_decay: Symbol, links: np.ndarray, offset: int
    ) -> Symbol:
        filters = self.constant(taps).view(taps.shape)
        gates = self.concat(strength, log_decay)
        return self.call(delta_rule, qkv.width // 3, qkv, filters, gates, self.fed(links), offset)

    def history(self, x: Symbol, count: int, links: np.ndarray, offset: int) -> Symbol:
        return self.call(history, count * x.width, x, count, self.fed(links), offset)

    def sample(self, logits: Symbol, rules: np.ndarray, keys: np.ndarray) -> Tensor:
        return self.pin(self.call(sampling.sample, 2 * CANDIDATES, logits, self.fed(rules), self.fed(keys)))


def _kernel(step: Step) -> Any:
    return step.function.func if isinstance(step.function, partial) else step.function


def _is_plain(step: Step, *kernels: Any) -> bool:
    """Whether it is one of those kernels, and adds no residual yet: that would be a further operand."""
    return step.function in kernels and len(step.operands) == (2 if step.function is linear.linear else 3)


def _unfused(q: Symbol, k: Symbol, heads: Heads) -> tuple[Symbol, Symbol, Symbol | None, Heads]:
    """Go back past the RoPE and the norms that made `q` and `k`, since the cache write can do those itself."""
    waves = None
    if q.storage is k.storage and q.storage.function is reference.rotate:
        both, waves, adjacent = q.storage.operands
        q = both[..., q.start : q.start + q.width]
        k = both[..., k.start : k.start + k.width]
        heads = heads._replace(adjacent=adjacent)
    if q.storage is k.storage and q.storage.function is reference.concat:
        norms = [part.storage.operands for part in q.storage.operands if _is_plain(part.storage, rowwise.rms_norm)]
        if [isinstance(gain, Tensor) and gain.shape[1] == heads.dim for _, gain, _ in norms] == [True, True]:
            (q, q_gain, eps), (k, k_gain, _) = norms
            heads = heads._replace(gains=(q_gain, k_gain), eps=eps)
    return q, k, waves, heads
