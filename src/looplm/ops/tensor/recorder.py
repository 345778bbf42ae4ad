"""Records a model as a list of calls on tensors. Whatever depends on parameters alone is worked out once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from looplm.ops import reference
from looplm.ops.backend import CANDIDATES
from looplm.ops.interface import Caps, Function, ScoreBias
from looplm.ops.paging import Views
from looplm.ops.symbol import MINIMUM, Symbol
from looplm.ops.tensor import paged

if TYPE_CHECKING:
    from looplm.ops.tensor.backend import Matrix, TensorBackend

_BINARY = (torch.add, torch.sub, torch.mul, torch.div, lambda x, y: (x >= y).float(), torch.minimum)


@dataclass(eq=False)
class Step:
    """The storage of a symbol: a call, or a buffer that is filled before a run."""

    width: int
    function: Callable[..., Tensor] | None = None
    operands: tuple[Any, ...] = ()
    buffer: Tensor | None = None  # [max_rows, width]; a call has one if its result must outlive the run
    follows_pause: bool = False

    @property
    def sources(self) -> list[Step]:
        return [operand.storage for operand in self.operands if isinstance(operand, Symbol)]


class TensorRecorder:
    def __init__(self, backend: TensorBackend, max_rows: int) -> None:
        self.backend = backend
        self.max_rows = max_rows
        self.steps: list[Step] = []
        self.feeds: dict[int, tuple[np.ndarray, Symbol]] = {}  # by the array's address

    def new(self, width: int) -> Symbol:
        return Symbol(self, Step(width), width)

    def call(self, function: Callable[..., Tensor], width: int, *operands: Any) -> Symbol:
        self.steps.append(Step(width, function, operands))
        return Symbol(self, self.steps[-1], width)

    def call_after_pause(self, function: Callable[..., Tensor], width: int, *operands: Any) -> Symbol:
        result = self.call(function, width, *operands)
        result.storage.follows_pause = True
        return result

    def constant(self, value: Any) -> Any:
        if isinstance(value, Symbol):
            return value
        return torch.as_tensor(value).detach().to(self.backend.device, torch.float32).reshape(1, -1).contiguous()

    def fed(self, array: np.ndarray) -> Symbol:
        array = array.reshape(self.max_rows, -1)
        _, symbol = self.feeds.setdefault(array.ctypes.data, (array, self.new(array.shape[1])))
        return symbol

    def pin(self, value: Symbol) -> Tensor:
        if value.storage.buffer is None:
            value.storage.buffer = torch.zeros(self.max_rows, value.storage.width, device=self.backend.device)
        return value.storage.buffer[:, value.start : value.start + value.width]

    def seal(self) -> None:
        """Drop the calls and feeds that no result needs, and find where each value is last used."""
        self._last_use: dict[Step, Step] = {}
        for step in reversed(self.steps):
            if step.buffer is not None or step in self._last_use:
                for source in step.sources:
                    self._last_use.setdefault(source, step)
        self.steps = [step for step in self.steps if step.buffer is not None or step in self._last_use]
        self.feeds = {at: feed for at, feed in self.feeds.items() if feed[1].storage in self._last_use}

    def run(self, rows: int) -> None:
        self.feed(rows)
        self.replay(rows)

    def run_for_cache(self, rows: int) -> None:
        self.run(rows)  # a card replays whole graphs

    def run_with_pauses(self, rows: int) -> Iterator[bool]:
        size = self.feed(rows)
        for _ in self._replay_with_pauses(size):
            yield True
            self.feed(rows)

    def feed(self, rows: int) -> int:
        """Send what the host has filled in. Returns how many rows to replay."""
        for array, symbol in self.feeds.values():
            symbol.storage.buffer = self.backend.upload(array[:rows])
        return rows

    def replay(self, rows: int) -> None:
        for _ in self._replay_with_pauses(rows):
            pass

    def _replay_with_pauses(self, rows: int) -> Iterator[None]:
        values: dict[Step, Tensor] = {}

        def resolved(x: Any) -> Any:
            if not isinstance(x, Symbol):
                return x
            whole = values.get(x.storage, x.storage.buffer)
            return whole[:rows, x.start : x.start + x.width]

        for step in self.steps:
            assert step.function
            if step.follows_pause:
                yield
            values[step] = step.function(*map(resolved, step.operands))
            for source in step.sources:
                if self._last_use[source] is step and source.buffer is None:
                    values.pop(source, None)
        for step, value in values.items():
            if step.buffer is not None:
                step.buffer[:rows] = value

    def lookup(self, table: Tensor, index: np.ndarray) -> Symbol:
        dtype = torch.bfloat16 if table.dtype == torch.bfloat16 else torch.float32
        table = table.detach().to(self.backend.device, dtype)
        return self.call(lambda at: reference.lookup(table, at[:, 0]).float(), table.shape[1], self.fed(index))

    def column(self, index: np.ndarray) -> Symbol:
        return self.call(Tensor.float, 1, self.fed(index))

    def linear(self, x: Symbol, weight: Matrix) -> Symbol:
        return self.call(lambda x: reference.linear(x, weight.values).float(), weight.shape[0], x)

    def rms_norm(self, x: Symbol, gain: Symbol | Tensor, eps: float) -> Symbol:
        return self.call(reference.rms_norm, x.width, x, self.constant(gain), eps)

    def swiglu(self, x: Symbol) -> Symbol:
        return self.call(reference.swiglu, x.width // 2, x)

    def apply(self, function: Function, x: Symbol) -> Symbol:
        return self.call(reference.apply, x.width, function, x)

    def binary(self, operator: int, x: Any, y: Any) -> Symbol:
        x = self.constant(x)
        y = self.constant(y)
        return self.call(_BINARY[operator], max(x.shape[1], y.shape[1]), x, y)

    def minimum(self, x: Symbol, y: Any) -> Symbol:
        return self.binary(MINIMUM, x, y)

    def total(self, x: Symbol, parts: int = 1) -> Symbol:
        return self.call(reference.total, parts, x, parts)

    def largest(self, x: Symbol) -> Symbol:
        return self.call(reference.largest, 1, x)

    def repeat(self, x: Symbol, times: int) -> Symbol:
        return self.call(reference.repeat, x.width * times, x, times)

    def concat(self, *parts: Symbol) -> Symbol:
        if len(parts) == 1:
            return parts[0]
        return self.call(reference.concat, sum(part.width for part in parts), *parts)

    def waves(self, index: np.ndarray, frequencies: Tensor) -> Symbol:
        rates = self.constant(frequencies)
        return self.call(lambda at: reference.waves(at[:, 0], rates), 2 * len(frequencies), self.fed(index))

    def rotate(self, x: Symbol, waves: Symbol, adjacent: bool) -> Symbol:
        return self.call(reference.rotate, x.width, x, waves, adjacent)

    def experts(
        self,
        x: Symbol,
        scores: Symbol,
        gate_up: Matrix,
        down: Matrix,
        top_k: int,
        renormalize: bool,
        ranking: Symbol | None = None,
        caps: Caps | None = None,
    ) -> Symbol:
        weights = gate_up.values, down.values
        return self.call(reference.experts, x.width, x, scores, *weights, top_k, renormalize, ranking, caps)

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
        place = paged.Place(self.backend, views, k.width // head_dim, head_dim, offset, int(size))
        q = self.call(paged.write, q.width, place, q, k, v)
        return self.call_after_pause(paged.attend, q.width, place, q, window, *self.operands(bias))

    def operands(self, bias: ScoreBias | None) -> tuple[Any, ...]:
        """Its fields apart, so that each is found when a call is replayed."""
        return bias._replace(profiles=self.constant(bias.profiles).view(bias.profiles.shape)) if bias else ()

    def history(self, x: Symbol, count: int, links: np.ndarray, offset: int) -> Symbol:
        return self.call(paged.history, count * x.width, self.backend, x, count, links, offset)

    def delta_rule(
        self, qkv: Symbol, taps: Tensor, strength: Symbol, log_decay: Symbol, links: np.ndarray, offset: int
    ) -> Symbol:
        filters = self.constant(taps).view(taps.shape)
        return self.call(
            paged.delta_rule, qkv.width // 3, self.backend, qkv, filters, strength, log_decay, links, offset
        )

    def sample(self, logits: Symbol, rules: np.ndarray, keys: np.ndarray) -> Tensor:
        return self.pin(self.call(partial(_sample, rules, keys), 2 * CANDIDATES, logits))


def _sample(rules: np.ndarray, keys: np.ndarray, logits: Tensor) -> Tensor:
    """On the CPU, since the reference's noise needs float64. It gives no runners-up: nothing speculates here."""
    out = torch.full((len(logits), 2 * CANDIDATES), -1.0)
    for index, row in enumerate(logits.cpu()):
        temperature, top_k, top_p, min_p = rules[index].tolist()
        if row.isfinite().all():
            scores = reference.sampling_scores(row, temperature, int(top_k), top_p, min_p, int(keys[index]))
            out[index, 0] = scores.argmax()
            out[index, CANDIDATES] = scores.max()
    return out
