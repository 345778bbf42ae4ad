"""Rows from a stream, which is read, tokenised and shuffled one block at a time, and never stored.

As everywhere, a row is a function of its index. Rows that are asked for in order cost one reading of the stream.
"""

import threading
import warnings
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple

from looplm.data.bookmarks import Bookmark, Bookmarks
from looplm.data.encoder import Encoder, Run
from looplm.data.rows import ExampleRows, Rows
from looplm.data.shuffle import permuted
from looplm.data.store import Store, store_in_memory
from looplm.data.stream_reader import StreamReader
from looplm.util.errors import LooplmError, LooplmWarning

type Cut = Callable[[Store, str], list[Rows]]  # a block's rows for training, shuffled by a seed


class _Block(NamedTuple):
    mark: Bookmark
    following: Bookmark
    parts: list[Rows]
    omissions: dict[str, str]  # what training does not see, and where
    readers: list[StreamReader]  # the one that stands at the following block, until it is taken


class StreamRows:
    size: int | None = None

    def __init__(self, head: Store, head_rows: list[Rows], cut: Cut, encoder: Encoder, seed: int) -> None:
        """`head` is the start of the stream, and `head_rows` what it would give as a source of its own."""
        assert head.stream
        self._source = head.stream
        self.head_rows = head_rows
        self._cut = cut
        self._encoder = encoder
        self._seed = seed
        self.packed = any(part.packed for part in head_rows)
        count = self._source.shard_count
        self.description = f"a stream of {count:,} {'shard' if count == 1 else 'shards'}"
        self.disorder = 0  # how far before the latest row another may still be asked for
        self._bookmarks = Bookmarks()
        self._key = ""
        self._reported = set(head.facts.omissions)
        self._blocks: deque[_Block] = deque()
        self._ahead: Future[_Block] | None = None  # the one after them

    def use_bookmarks(self, bookmarks: Bookmarks, key: str) -> None:
        """`key` stands for all that decides the rows."""
        self._bookmarks = bookmarks
        self._key = key

    def row(self, index: int) -> list[Run]:
        block = self._block_with(index)
        size = block.following.row - block.mark.row
        index -= block.mark.row
        if block is self._blocks[-1] and self._ahead is None and 2 * index >= size:
            self._ahead = _in_background(lambda: self._read_after(block))
        if len(block.parts) > 1:
            index = permuted(index, size, f"kinds {self._seed} {block.mark.row}")
        for part in block.parts:
            assert part.size
            if index < part.size:
                break
            index -= part.size
        return part.row(index)

    def _block_with(self, row: int) -> _Block:
        blocks = self._blocks
        if not blocks or not blocks[0].mark.row <= row < blocks[-1].following.row:
            self._read_up_to(row)
        return next(block for block in blocks if row < block.following.row)

    def _read_up_to(self, row: int) -> None:
        blocks = self._blocks
        earliest = row - self.disorder
        mark = self._bookmarks.before(self._key, earliest)
        if not blocks or row < blocks[0].mark.row or mark.row > blocks[-1].following.row:
            blocks.clear()
            self._ahead = None
            self._add(self._read(mark))
        last_with_rows = blocks[-1].mark.cursor.epoch
        while blocks[-1].following.row <= row:
            ahead = self._ahead
            self._ahead = None
            self._add(ahead.result() if ahead else self._read_after(blocks[-1]))
            while blocks[0].following.row <= earliest and len(blocks) > 1:
                blocks.popleft()
            if blocks[-1].parts:
                last_with_rows = blocks[-1].mark.cursor.epoch
            elif blocks[-1].following.cursor.epoch > last_with_rows + 1:
                raise LooplmError(f"nothing of {self._source.name} is left to train on")

    def _add(self, block: _Block) -> None:
        if not self._bookmarks.agrees(self._key, block.mark):
            cause = "it has changed since this run last read it"
            raise LooplmError(f"{self._source.name}: {cause}; give the same files or revision as before")
        self._bookmarks.add(self._key, block.mark)
        self._blocks.append(block)
        for what, place in block.omissions.items():
            if what not in self._reported:
                self._reported.add(what)
                warnings.warn(f"{place}: {what}", LooplmWarning, 2)

    def _read_after(self, block: _Block) -> _Block:
        if block.readers:
            with suppress(LooplmError):  # a server may have closed a connection that stood idle during training
                return self._read(block.following, block.readers.pop())
        return self._read(block.following)

    def _read(self, mark: Bookmark, reader: StreamReader | None = None) -> _Block:
        reader = reader or StreamReader(self._source, self._seed, mark.cursor)
        store = store_in_memory(self._source, reader.read_block(), self._encoder)
        parts = self._cut(store, f"{self._seed} {mark.row}")
        omissions = dict(store.facts.omissions)
        if any(isinstance(part, ExampleRows) and (part.truncated or part.dropped) for part in parts):
            omissions["examples that are longer than the context are truncated or dropped"] = self._source.name
        parts = [part for part in parts if part.size]
        following = Bookmark(mark.row + sum(part.size or 0 for part in parts), reader.cursor)
        return _Block(mark._replace(fingerprint=store.facts.fingerprint), following, parts, omissions, [reader])


def _in_background[T](function: Callable[[], T]) -> Future[T]:
    """An executor's thread would keep the process from ending while a server does not answer."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
