"""The parts of the model, each recorded once, with the arrays through which the host feeds and reads them.

Recording calls a module's own code on symbols, which note each operation as a kernel call. Running replays those calls
on as many rows as there are. So the engine knows no design, and a user's part runs like ours.
"""

import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, cast

import numpy as np

from looplm.engine.cache import Pages
from looplm.engine.node import Node
from looplm.model.rows import Memory, Rows
from looplm.model.stage import Stage
from looplm.ops.backend import CANDIDATES, Array, Backend, Recorder
from looplm.ops.interface import Ops, ScoreBias
from looplm.ops.paging import Views
from looplm.ops.symbol import Symbol
from looplm.plan.cache import STATE_NUMBER_BYTES
from looplm.spec.axes import MAX_LOOPS
from looplm.spec.axes.mixers import KeysAndValues, RecurrentState
from looplm.util.errors import LooplmError

PASS_ROWS = 160
HEAD_ROWS = 32  # logits are wide, and only a prompt's last row needs them
NO_WINDOW = 1 << 40
_LIBRARIES = {"looplm", "torch", "numpy", "numba", "triton", *sys.stdlib_module_names}


def parts(count: int, size: int) -> list[slice]:
    return [slice(start, min(count, start + size)) for start in range(0, count, size)]


def joined(backend: Backend, outputs: Iterable[Array]) -> Array:
    """The rows of several runs of a program. Each output is copied before the next is asked for."""
    return backend.stack([row for output in outputs for row in backend.copy(output)])


class PagedMemory:
    """`Memory` over the cache. Before a pass the host says, store by store, what each row reads and writes."""

    def __init__(self, ops: Recorder, stage: Stage, stores: list[Pages]) -> None:
        self._ops = ops
        self._stage = stage.spec
        attended = [pages for pages in stores if pages.store.kv and pages.store.part != "differences"]
        self._pages = {(visit, pages.store.local): pages for pages in attended for visit in pages.store.sizes}
        self._states = {visit: pages for pages in stores if not pages.store.kv for visit in pages.store.sizes}
        self._claimed = Counter[int]()  # by visit, the numbers of its state that are in use
        self.views = {pages: Views(ops.max_rows) for pages in stores if pages.store.kv}
        for anchors, differences in pairwise(stores):
            if anchors.store.part == "anchors":
                self.views[anchors].differences = self.views[differences]
        self.links = {pages: np.zeros((ops.max_rows, 2), np.int64) for pages in stores if not pages.store.kv}

    def attend(
        self, visit: int, q: Symbol, k: Symbol, v: Symbol, local: bool = False, bias: ScoreBias | None = None
    ) -> Symbol:
        kept = self._stage.visits[visit].mixer.cache()
        fits = isinstance(kept, KeysAndValues) and q.width == kept.heads * kept.head_dim
        self._require(visit, fits and 2 * k.width == 2 * v.width == kept.size and (visit, local) in self._pages)
        assert isinstance(kept, KeysAndValues)
        if bias:
            widths = bias.states.shape[-1], bias.sinks.shape[-1]
            self._require(visit, widths == (kept.heads * len(bias.profiles), kept.heads))
        pages = self._pages.pop((visit, local))
        place = self.views[pages], pages.block_offset(visit), pages.number_bytes
        return self._ops.attend(q, k, v, kept.head_dim, pages.store.window or kept.window or NO_WINDOW, *place, bias)

    def recur(self, visit: int, qkv: Symbol, taps: Any, strength: Symbol, log_decay: Symbol) -> Symbol:
        kept = self._stage.visits[visit].mixer.cache()
        fits = kept == RecurrentState(strength.width, qkv.width // 3 // strength.width, len(taps))
        self._require(visit, fits and log_decay.width == strength.width and taps.shape[1] == qkv.width)
        return self._ops.delta_rule(qkv, taps, strength, log_decay, *self._claim_state(visit, kept.size))

    def history(self, visit: int, x: Symbol, count: int) -> Symbol:
        return self._ops.history(x, count, *self._claim_state(visit, count * x.width))

    def previous(self, hidden: Symbol) -> Symbol:
        if not self._stage.carry.from_previous_position:
            raise LooplmError("the engine keeps the previous position only for a carry with from_previous_position")
        return hidden  # the host has put the previous position's there

    def _claim_state(self, visit: int, numbers: int) -> tuple[np.ndarray, int]:
        """The links, and the offset of the next part of the visit's state."""
        pages = self._states.get(visit)
        start = self._claimed[visit]
        self._require(visit, pages is not None and 0 < numbers <= pages.store.sizes[visit] - start)
        assert pages
        self._claimed[visit] += numbers
        return self.links[pages], pages.block_offset(visit) + start * STATE_NUMBER_BYTES

    def _require(self, visit: int, fits: bool) -> None:
        """A visit writes its entry once, and in the size that was set aside. Kernels check neither."""
        mixer = self._stage.visits[visit].mixer
        if not fits:
            rule = "must call rows.attend or rows.recur once, in the sizes of its cache"
            raise LooplmError(f"mixer '{mixer.kind}' {rule}, {mixer.cache()}, and keep no more than its history_size")


class Program:
    """Maps rows of floats to rows of floats. What it returns is valid until it runs again."""

    def __init__(self, backend: Backend, width: int, max_rows: int = PASS_ROWS) -> None:
        self.backend = backend
        self.ops = backend.recorder(max_rows)
        self.token = np.zeros(max_rows, np.int64)
        self.position = np.zeros(max_rows, np.int64)
        self.loop = np.zeros(max_rows, np.int64)
        self.cutoff = np.zeros(max_rows, np.float32)
        self.source = self.ops.new(width)
        self.input = self.ops.pin(self.source)
        per_row: Any = self.position, self.loop, MAX_LOOPS, self.ops.fed(self.cutoff[:, None])
        self.rows = Rows(cast(Ops, self.ops), cast(Memory, None), *per_row)

    def record(self, function: Callable[[Any, Rows], Any]) -> Program:
        try:
            self.result = function(self.source, self.rows)
        except LooplmError:
            raise
        except Exception as error:
            _blame_users_code(error)
            raise
        self.output = self.ops.pin(self.result)
        self.is_identity = self.result is self.source
        self.ops.seal()
        return self

    def run(self, count: int) -> Array:
        self.ops.run(count)
        return self.output[:count]

    def run_for_cache(self, x: Array | list[Array]) -> Array:
        """What it returns has the shape of the result, and must not be used."""
        self.input[: len(x)] = self.backend.stack(x) if isinstance(x, list) else x
        self.ops.run_for_cache(len(x))
        return self.output[: len(x)]

    def __call__(self, x: Array | list[Array]) -> Array:
        x = self.backend.stack(x) if isinstance(x, list) else x
        if self.is_identity:
            return x
        if len(x) > self.ops.max_rows:
            return joined(self.backend, (self(x[part]) for part in parts(len(x), self.ops.max_rows)))
        self.input[: len(x), : x.shape[1]] = x
        return self.run(len(x))


class StagePrograms:
    """A stage's three methods. Between them a row's state is its entries side by side."""

    def __init__(
        self,
        stage: Stage,
        stores: list[Pages],
        backend: Backend,
        tapped: Sequence[int] = (),
        max_rows: int = PASS_ROWS,
    ) -> None:
        """After each step, `self.tapped` holds the outputs of those visits side by side."""
        self.looped = stage.spec.looped
        self.stores = stores
        self.columns: dict[str, slice] = {}
        self.tapped: Array | None = None
        width = stage.input_width
        takes_noise = stage.spec.carry.starts_from_noise

        def begin(x: Any, rows: Rows) -> Any:
            state: dict[str, Any] = stage.begin(x[..., :width] if takes_noise else x, x[..., width:], rows)
            start = 0
            for name, value in state.items():
                self.columns[name] = slice(start, start + _width(name, value))
                start += value.width
            return self._joined(state, rows)

        def step(x: Any, rows: Rows) -> Any:
            rows.outputs = []
            state = stage(self._split(x), rows)
            if tapped:
                rows.outputs[-1] = state["hidden"]  # as the next loop gets it
                self.tapped = self.step.ops.pin(rows.ops.concat(*(rows.outputs[visit] for visit in tapped)))
            return self._joined(state, rows)

        self.begin = Program(backend, 2 * width if takes_noise else width, max_rows).record(begin)
        self.step = Program(backend, self.begin.result.width, max_rows)
        self.memory = PagedMemory(self.step.ops, stage, stores)
        self.step.rows.memory = cast(Memory, self.memory)
        self.step.record(step)
        self.finish = Program(backend, self.begin.result.width, max_rows).record(
            lambda x, rows: stage.finish(self._split(x), rows)
        )

    def _joined(self, state: dict[str, Any], rows: Rows) -> Any:
        for name, columns in self.columns.items():
            if _width(name, state[name]) != columns.stop - columns.start:
                raise LooplmError(f"the engine cannot run a loop that changes the width of the state's entry '{name}'")
        return rows.ops.concat(*(state[name] for name in self.columns))

    def _split(self, x: Any) -> dict[str, Any]:
        return {name: x[..., columns] if len(self.columns) > 1 else x for name, columns in self.columns.items()}


class Readout:
    """The head, then the sampler, which reads the head's logits where they lie."""

    def __init__(self, head: Program) -> None:
        backend = head.backend
        self.head = head
        self._rules = np.zeros((HEAD_ROWS, 4), np.float32)
        self._keys = np.zeros(HEAD_ROWS, np.uint64)
        self._sampler = backend.recorder(HEAD_ROWS)
        self._best = self._sampler.sample(self.head.result, self._rules, self._keys)
        self._sampler.seal()
        self._parcel = backend.upload(np.zeros(HEAD_ROWS * 2 * CANDIDATES + PASS_ROWS, np.float32))

    def sample(
        self, nodes: list[Node], flags: Array | None = None
    ) -> tuple[list[list[int]], list[list[float]], list[float]]:
        """The tokens that may follow each node, and their scores. `flags` comes back in the same transfer."""
        count = len(nodes)
        self._rules[:count] = [node.sequence.request.rule for node in nodes]
        self._keys[:count] = [node.sequence.key(node.position + 1) for node in nodes]
        self._sampler.run(count)
        parcel = self._best[:count].reshape(-1)
        size = count * 2 * CANDIDATES
        if flags is not None:
            self._parcel[:size] = parcel
            self._parcel[size : size + len(flags)] = flags
            parcel = self._parcel[: size + len(flags)]
        arrived = self.head.backend.download(parcel)
        best = arrived[:size].reshape(count, -1)
        return best[:, :CANDIDATES].astype(np.int64).tolist(), best[:, CANDIDATES:].tolist(), arrived[size:].tolist()


def _width(name: str, entry: Any) -> int:
    if not isinstance(entry, Symbol):
        advice = "to give each row a constant, add it to `x * 0.0`"
        raise LooplmError(f"the engine cannot record the state's entry '{name}', which is not made from rows; {advice}")
    return entry.width


def _blame_users_code(error: Exception) -> None:
    """Raises if recording failed on a line of someone's own part. A failure in ours keeps its traceback."""
    frames = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
    ]
    if frames:
        (place,) = traceback.StackSummary.extract(frames[-1:])
        code = f"`{place.line}`" if place.line else place.name
        allowed = "+ - * / >=, slices of the last dimension, and the operations of rows.ops"
        where = f"{place.filename}, line {place.lineno}"
        raise LooplmError(f"the engine cannot record {code} ({where}); on activations, use only {allowed}") from error
