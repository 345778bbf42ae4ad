"""Prefixes on disk, for other processes and later ones.

A sequence is written a block of tokens at a time, as they are committed, so prompts that begin alike share files. A
block's key hashes the weights, the settings, and every token up to its last. Windows and recurrent states serve one
length only, so they have a file of their own, a snapshot, which is taken at a prompt's last whole block.

A block holds its tokens' depths, and then each store. A store is a table [track, position] that numbers its slots from
1, with 0 for none, and then those slots. A snapshot holds the other stores, and what the next position continues from.
"""

import hashlib
import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import takewhile
from weakref import WeakKeyDictionary

import numpy as np

from looplm.engine.cache.pages import Cache, Pages
from looplm.engine.cache.prefix_files import HEADER, PrefixFiles
from looplm.engine.cache.sequence_cache import SequenceCache
from looplm.engine.sequence import Sequence
from looplm.ops.backend import Array

BLOCK = 32  # tokens; the server compares clients' prompts in as many, so the disk tells them no more than memory does
_BLOCK_AGE = 1000  # nanoseconds by which a block is dated before the previous one, so that ends are removed first


@dataclass
class _Chain:
    """The blocks of a running sequence."""

    root: bytes
    started_at: int  # in nanoseconds
    keys: list[bytes] = field(default_factory=list)
    stored: int = 0  # how many are known to be on disk
    is_broken: bool = False  # one could not be written, so later ones would never be read

    def extend(self, tokens: list[int], blocks: int) -> None:
        for index in range(len(self.keys), blocks):
            block = np.array(tokens[index * BLOCK : (index + 1) * BLOCK], "<i8")
            self.keys.append(_key(self.keys[-1] if self.keys else self.root, block.tobytes()))

    def snapshot_key(self, blocks: int) -> bytes:
        return _key(self.keys[blocks - 1], b"snapshot")

    def date(self, index: int) -> int:
        return self.started_at - index * _BLOCK_AGE


class _Reader:
    def __init__(self, content: np.ndarray) -> None:
        self._rest = content

    def take(self, dtype: type[np.generic], *shape: int) -> np.ndarray:
        taken, self._rest = np.split(self._rest, [np.dtype(dtype).itemsize * int(np.prod(shape))])
        return taken.view(dtype).reshape(shape)

    def rest(self, dtype: type[np.generic], rows: int) -> np.ndarray:
        return self._rest.view(dtype).reshape(rows, -1)


class PrefixStore:
    def __init__(self, files: PrefixFiles, identity: str, cache: Cache, needs_snapshots: bool) -> None:
        """`identity` differs for any weights or arithmetic that could give other bits."""
        self._files = files
        self._root = _key(HEADER, identity.encode())
        self._backend = cache.backend
        self._needs_snapshots = needs_snapshots
        self._keeps_last_states = cache.spec.carry.from_previous_position
        stores = [pages for stage in cache.stages for pages in stage]  # and so not a drafter's
        self._growing = [pages for pages in stores if not pages.is_overwritten]
        self._overwritten = [pages for pages in stores if pages.is_overwritten]
        self._chains = WeakKeyDictionary[SequenceCache, _Chain]()

    def load(self, sequence: Sequence, settings: Hashable, most: int) -> tuple[list[int], dict[int, Array]]:
        """Call it as a sequence starts. Continues its cache, to `most` tokens at most.

        Returns the depths of the tokens that it has gained, and the last one's states.
        """
        chain = _Chain(_key(self._root, repr(settings).encode()), time.time_ns())
        self._chains[sequence.cache] = chain
        chain.extend(sequence.tokens, most // BLOCK)
        start = len(sequence.depths)
        first = start // BLOCK
        end = first + len(list(takewhile(self._files.has, chain.keys[first:])))
        while self._needs_snapshots and end > first and not self._files.has(chain.snapshot_key(end)):
            end -= 1

        depths: list[int] = []
        for index in range(first, end):
            content = self._files.read(chain.keys[index])
            if content is None:
                break
            reader = _Reader(content)
            depths += reader.take(np.int64, BLOCK)[max(0, start - index * BLOCK) :].tolist()
            for pages in self._growing:
                self._unpack(reader, pages, sequence, range(index * BLOCK, (index + 1) * BLOCK))
        states: dict[int, Array] | None = {}
        if depths and self._needs_snapshots:
            states = self._load_snapshot(sequence, chain, end) if start + len(depths) == end * BLOCK else None
        if states is None:
            self._forget(sequence, start)
            return [], {}
        self._keep_blocks(sequence, chain, (start + len(depths)) // BLOCK)
        return depths, states

    def save(self, sequence: Sequence) -> None:
        """Call it when a token that ends a block has been committed."""
        chain = self._chains[sequence.cache]
        length = len(sequence.depths)
        if self._needs_snapshots and length > sequence.kept_at:
            return
        blocks = length // BLOCK
        self._keep_blocks(sequence, chain, blocks)
        if length == sequence.kept_at and not chain.is_broken:
            arrays = [array for pages in self._overwritten for array in self._pack(pages, sequence, range(length))]
            if self._keeps_last_states:
                assert sequence.last_committed
                states = [state for _, state in sorted(sequence.last_committed.states.items())]
                arrays.append(self._backend.download(self._backend.stack(states)))
            self._files.write(chain.snapshot_key(blocks), arrays, chain.date(blocks))

    def _keep_blocks(self, sequence: Sequence, chain: _Chain, blocks: int) -> None:
        """Write those that are missing, and mark the others as used."""
        chain.extend(sequence.tokens, blocks)
        missing = [n for n in range(chain.stored, blocks) if not self._files.touch(chain.keys[n], chain.date(n))]
        chain.stored = blocks
        for index in missing:
            if chain.is_broken:
                return
            positions = range(index * BLOCK, (index + 1) * BLOCK)
            arrays = [np.array(sequence.depths[positions.start : positions.stop], np.int64)]
            arrays += [array for pages in self._growing for array in self._pack(pages, sequence, positions)]
            chain.is_broken = not self._files.write(chain.keys[index], arrays, chain.date(index))

    def _load_snapshot(self, sequence: Sequence, chain: _Chain, blocks: int) -> dict[int, Array] | None:
        content = self._files.read(chain.snapshot_key(blocks))
        if content is None:
            return None
        self._files.touch(chain.snapshot_key(blocks), chain.date(blocks))
        reader = _Reader(content)
        for pages in self._overwritten:
            self._unpack(reader, pages, sequence, range(blocks * BLOCK))
        if not self._keeps_last_states:
            return {}
        return dict(enumerate(self._backend.upload(reader.rest(np.float32, sequence.request.loops)), 1))

    def _forget(self, sequence: Sequence, start: int) -> None:
        """Take back the blocks that were read in vain."""
        for pages in self._growing:
            freed = {0}
            for track in sequence.cache.kv[pages].values():  # a slot is of the first track that lists it
                own = [slot for slot in track.table[start:].tolist() if slot not in freed]
                track.free.extend(reversed(own))
                freed.update(own)
                track.table[start:] = 0

    def _pack(self, pages: Pages, sequence: Sequence, positions: range) -> list[np.ndarray]:
        if pages.store.kv:
            tables = [track.visible(positions).tolist() for track in sequence.cache.kv[pages].values()]
        else:
            tables = [[track.latest] for track in sequence.cache.states[pages].values()]
        numbers = {0: 0}  # by slot. After an early exit, several tracks list the same.
        table = np.array([[numbers.setdefault(slot, len(numbers)) for slot in row] for row in tables], np.int64)
        slots = [pages.memory_of(slot) for slot in numbers if slot]
        return [table, self._backend.download(self._backend.stack(slots))] if slots else [table]

    def _unpack(self, reader: _Reader, pages: Pages, sequence: Sequence, positions: range) -> None:
        """Into slots of the sequence's own, but for the positions that it has already."""
        kv_tracks = list(sequence.cache.kv.get(pages, {}).values())
        state_tracks = list(sequence.cache.states.get(pages, {}).values())
        table = reader.take(np.int64, len(kv_tracks + state_tracks), len(positions) if pages.store.kv else 1)
        stored = self._backend.upload(reader.take(np.uint8, table.max(initial=0), *pages.slot_shape))
        slots: dict[int, int] = {}  # by number
        for track, row in zip(kv_tracks, table.tolist(), strict=False):
            for position, number in zip(positions, row, strict=True):
                if number and position >= len(sequence.depths):
                    if number not in slots:
                        slots[number] = track.add(position)
                    track.entries[position] = slots[number]
        for state_track, row in zip(state_tracks, table.tolist(), strict=False):
            if row[0]:
                state_track.latest = slots[row[0]] = state_track.latest or state_track.new_slot()
        for number, slot in slots.items():
            pages.memory_of(slot)[:] = stored[number - 1]


def _key(before: bytes, more: bytes) -> bytes:
    return hashlib.sha256(before + more).digest()
