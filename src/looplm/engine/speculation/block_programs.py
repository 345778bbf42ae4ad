"""A block drafter, recorded: one program writes its context, one runs blocks, and one finishes a row's logits."""

from typing import Any, cast

import numpy as np

from looplm.engine.cache import Cache, Pages
from looplm.engine.cache.sequence_cache import View, kv_views
from looplm.engine.node import Node
from looplm.engine.programs import HEAD_ROWS, NO_WINDOW, PASS_ROWS, Program
from looplm.model.block_drafter import MAX_BLOCK, BlockDrafter
from looplm.model.network import Network
from looplm.model.rows import Memory, Rows
from looplm.ops.backend import Array, Recorder
from looplm.ops.paging import Views
from looplm.ops.symbol import Symbol
from looplm.spec.axes.kv import PerLoopKv
from looplm.spec.cache import Store


class _LayerMemory:
    def __init__(self, ops: Recorder, pages: Pages, window: int) -> None:
        self.views = Views(ops.max_rows)
        self._ops = ops
        self._pages = pages
        self._window = window

    def attend(self, layer: int, q: Any, k: Any, v: Any) -> Symbol:
        pages = self._pages
        place = self.views, pages.block_offset(layer), pages.number_bytes
        return self._ops.attend(q, k, v, pages.store.head_dim, self._window, *place)


class BlockPrograms:
    def __init__(self, drafter: BlockDrafter, target: Network, cache: Cache) -> None:
        self.spec = spec = drafter.spec
        self._drafter = drafter
        self._target = target
        sizes = dict.fromkeys(range(spec.layers), 2 * spec.kv_heads * spec.head_dim)
        self.pages = cache.add_for_drafter(Store(sizes, PerLoopKv(), head_dim=spec.head_dim), loops=1)

        self._context = Program(cache.backend, len(spec.taps) * spec.width)
        self._context_memory = _LayerMemory(self._context.ops, self.pages, window=1)
        self._context.record(self._record_context)

        self._block = Program(cache.backend, 1, MAX_BLOCK)
        self._block_memory = _LayerMemory(self._block.ops, self.pages, NO_WINDOW)
        self._block.rows.memory = cast(Memory, self._block_memory)
        self._block.record(self._record_block)

        # From a row of `run_blocks`, and the token before the one that it predicts.
        self.head = Program(cache.backend, spec.vocab_size + spec.width, HEAD_ROWS)
        self.confidence: Array | None = None  # of each row of the head's last run
        self.head.record(self._record_head)

    def write_context(self, nodes: list[Node], tapped: list[Array]) -> None:
        for start in range(0, len(nodes), PASS_ROWS):
            group = nodes[start : start + PASS_ROWS]
            self._context.position[: len(group)] = [node.position for node in group]
            self._context_memory.views.set(*kv_views(self.pages, group, [0] * len(group)))
            self._context(tapped[start : start + PASS_ROWS])

    def run_blocks(self, anchors: list[Node], slots: list[list[int]]) -> Array:
        """[anchor, row, logits and hidden state]. Each block keeps its own keys and values in its `slots`."""
        program = self._block
        size = self.spec.block_size
        views: list[View] = []
        tails: list[int] = []
        for index, (anchor, own) in enumerate(zip(anchors, slots, strict=True)):
            rows = slice(index * size, (index + 1) * size)
            program.token[rows] = [anchor.token] + [self.spec.mask_token] * (size - 1)
            program.position[rows] = np.arange(anchor.position, anchor.position + size)
            program.loop[rows] = np.arange(size)
            # Every row is given the view of the block's last position, and so sees the whole block.
            track = anchor.sequence.cache.first_track(self.pages)
            guesses = [guess.slots[track] for guess in anchor.guessed_line()[:-1]]
            settled = anchor.position - len(guesses)
            views += [(track.address, settled, len(tails), anchor.position + size - 1, slot) for slot in own]
            tails += guesses + own
        self._block_memory.views.set(views, tails)
        outputs = program.backend.copy(program.run(len(views)))
        return outputs.reshape(len(anchors), size, -1)

    def _record_context(self, tapped: Any, rows: Rows) -> Any:
        """Only the writing of the entries matters, so each key attends to itself alone."""
        context = self._drafter.context(tapped, rows)
        unused: list[Any] = []
        for layer in range(self.spec.layers):
            k, v = self._drafter.entries(layer, context, rows)
            unused.append(self._context_memory.attend(layer, k, k, v)[..., :1])
        return rows.ops.concat(*unused)

    def _record_block(self, _: Any, rows: Rows) -> Any:
        tokens: Any = self._block.token
        hidden = self._drafter.block(self._drafter.embed(tokens, rows.loop, self._target.embedding, rows), rows)
        head = self._drafter.head or self._target.head
        return rows.ops.concat(head(hidden, rows), hidden)

    def _record_head(self, x: Any, rows: Rows) -> Any:
        logits = x[..., : self.spec.vocab_size]
        if not self.spec.markov_rank:
            return logits
        previous: Any = self.head.token
        markov = self._drafter.markov(previous, rows)
        if self.spec.has_confidence:
            self.confidence = self.head.ops.pin(self._drafter.confidence(x[..., self.spec.vocab_size :], markov, rows))
        return logits + self._drafter.markov_logits(markov, rows)
