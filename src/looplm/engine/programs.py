"""The parts of the model, each recorded once, with the arrays through which the host feeds and reads them."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from looplm.engine.cache import Pages
from looplm.model.network import Network
from looplm.model.rows import Memory, Rows
from looplm.model.stage import Stage
from looplm.ops.backend import CANDIDATES, Array, Backend, Recorder
from looplm.ops.interface import Ops
from looplm.ops.paging import Views
from looplm.ops.symbol import Symbol
from looplm.spec.axes import MAX_LOOPS

PASS_ROWS = 160
HEAD_ROWS = 32  # logits are wide, and only a prompt's last row needs them


class PagedMemory:
    """`Memory` over the cache. Before a pass the host says, store by store, what each row reads and writes."""

    def __init__(self, ops: Recorder, stage: Stage, stores: list[Pages]) -> None:
        self._ops, self._mixers, rows = ops, stage.spec.mixers, ops.max_rows
        self._pages = {(block, pages.store.local): pages for pages in stores for block in pages.store.sizes}
        self.views = {pages: Views(rows) for pages in stores if pages.store.kv}
        self.links = {pages: np.zeros((rows, 2), np.int64) for pages in stores if not pages.store.kv}

    def attend(self, block: int, q: Symbol, k: Symbol, v: Symbol, local: bool = False) -> Symbol:
        pages = self._pages[block, local]
        place = self.views[pages], pages.block_offset(block), pages.number_bytes
        return self._ops.attend(q, k, v, self._mixers[block].head_dim, pages.store.window or 1 << 40, *place)

    def recur(self, block: int, qkv: Symbol, taps: Any, strength: Symbol, log_decay: Symbol) -> Symbol:
        pages = self._pages[block, False]
        return self._ops.delta_rule(qkv, taps, strength, log_decay, self.links[pages], pages.block_offset(block))

    def previous(self, hidden: Symbol) -> Symbol:
        return hidden  # the host has put the previous position's there


class Program:
    """Maps rows of floats to rows of floats. What it returns is valid until it runs again."""

    def __init__(self, backend: Backend, width: int, max_rows: int = PASS_ROWS) -> None:
        self.backend, self.ops = backend, backend.recorder(max_rows)
        self.token, self.position, self.loop = np.zeros((3, max_rows), np.int64)
        self.cutoff = np.zeros(max_rows, np.float32)
        self.source = self.ops.new(width)
        self.input = self.ops.pin(self.source)
        per_row: Any = self.position, self.loop, MAX_LOOPS, self.ops.fed(self.cutoff[:, None])
        self.rows = Rows(cast(Ops, self.ops), cast(Memory, None), *per_row)

    def record(self, function: Callable[[Any, Rows], Any]) -> Program:
        self.result = function(self.source, self.rows)
        self.output = self.ops.pin(self.result)
        self.is_identity = self.result is self.source
        self.ops.seal()
        return self

    def run(self, count: int) -> Array:
        self.ops.run(count)
        return self.output[:count]

    def __call__(self, x: Array | list[Array]) -> Array:
        x = self.backend.stack(x) if isinstance(x, list) else x
        if self.is_identity:
            return x
        self.input[: len(x), : x.shape[1]] = x
        return self.run(len(x))


class StagePrograms:
    """A stage's three methods. Between them a row's state is its entries side by side."""

    def __init__(self, stage: Stage, stores: list[Pages], width: int, backend: Backend) -> None:
        self.looped, self.stores = stage.spec.looped, stores
        self.columns: dict[str, slice] = {}
        takes_noise = stage.spec.carry.kind in ("adapter", "decay")

        def begin(x: Any, rows: Rows) -> Any:
            state, start = stage.begin(x[..., :width] if takes_noise else x, x[..., width:], rows), 0
            for name, value in state.items():
                self.columns[name] = slice(start, start := start + value.shape[-1])
            return self._joined(state, rows)

        self.begin = Program(backend, 2 * width if takes_noise else width).record(begin)
        self.step = Program(backend, self.begin.result.width)
        self.memory = PagedMemory(self.step.ops, stage, stores)
        self.step.rows.memory = cast(Memory, self.memory)
        self.step.record(lambda x, rows: self._joined(stage(self._split(x), rows), rows))
        self.finish = Program(backend, self.begin.result.width).record(
            lambda x, rows: stage.finish(self._split(x), rows)
        )

    def _joined(self, state: dict[str, Any], rows: Rows) -> Any:
        return rows.ops.concat(*(state[name] for name in self.columns))

    def _split(self, x: Any) -> dict[str, Any]:
        return {name: x[..., columns] if len(self.columns) > 1 else x for name, columns in self.columns.items()}


class Readout:
    """The head, then the sampler, which reads the head's logits where they lie."""

    def __init__(self, network: Network, backend: Backend) -> None:
        self.head = Program(backend, network.spec.width, HEAD_ROWS).record(network.logits)
        self.rules, self.keys = np.zeros((HEAD_ROWS, 4), np.float32), np.zeros(HEAD_ROWS, np.uint64)
        self._sampler = backend.recorder(HEAD_ROWS)
        self._best = self._sampler.sample(self.head.result, self.rules, self.keys)
        self._sampler.seal()
        self._parcel = backend.upload(np.zeros(HEAD_ROWS * 2 * CANDIDATES + PASS_ROWS, np.float32))

    def sample(self, count: int, flags: Array | None = None) -> tuple[list[list[int]], list[list[float]], list[float]]:
        """Each row's tokens and scores. `flags` comes back in the same transfer."""
        self._sampler.run(count)
        parcel, size = self._best[:count].reshape(-1), count * 2 * CANDIDATES
        if flags is not None:
            self._parcel[:size], self._parcel[size : size + len(flags)] = parcel, flags
            parcel = self._parcel[: size + len(flags)]
        arrived = self.head.backend.download(parcel)
        best = arrived[:size].reshape(count, -1)
        return best[:, :CANDIDATES].astype(np.int64).tolist(), best[:, CANDIDATES:].tolist(), arrived[size:].tolist()
