"""The paged cache. A sequence has a track of slots for each store of each stage and each loop that keeps its own.

A prompt token writes straight to its tracks. A generated token, which may be only a guess, holds its slots itself
until `commit` adds them to the tracks or `roll_back` frees them. Neither copies anything.
"""

from collections import Counter, deque
from typing import TYPE_CHECKING

import numpy as np

from looplm.ops.backend import Backend, Slab
from looplm.ops.cpu.memory import round_up
from looplm.ops.paging import TABLE_SLACK
from looplm.ops.records import PAGE_SLOTS, record_bytes
from looplm.plan.cache import bytes_in
from looplm.spec import ModelSpec
from looplm.spec.cache import Store, stage_loops, stores

if TYPE_CHECKING:
    from looplm.engine.sequence import Node

_SLAB_BYTES = 16 << 20
_IDLE_BYTES = 1 << 30  # kept between requests, since fresh memory is slow to touch
type View = tuple[int, int, int, int, int]  # a row of `Views`


class Pages:
    """The memory of one store, for all sequences and loops."""

    def __init__(self, store: Store, number_bytes: int, backend: Backend) -> None:
        self.store, self._backend = store, backend
        self.number_bytes = number_bytes
        self.slots = PAGE_SLOTS if store.kv else 1
        self.slot_stride = record_bytes(store.head_dim, number_bytes)
        self.page_bytes = self.slots * bytes_in(store, store.size, number_bytes)
        self.in_use = 0
        self._free: list[int] = []
        self.slabs: list[Slab] = []
        self._sharers = Counter[int]()  # page -> its holders besides the first

    def block_offset(self, block: int) -> int:
        return self.slots * bytes_in(self.store, self.store.offset(block), self.number_bytes)

    def slots_of(self, page: int) -> list[int]:
        return [page + index * self.slot_stride for index in range(self.slots)]

    def take(self) -> int:
        if not self._free:
            size = round_up(_SLAB_BYTES, self.page_bytes)
            self.slabs.append(slab := self._backend.allocate(size))
            self._free = list(reversed(range(slab.address, slab.address + size, self.page_bytes)))
        self.in_use += 1
        return self._free.pop()

    def copy(self, target: int, source: int) -> None:
        self._backend.move(target, source, self.page_bytes)

    def share(self, pages: list[int]) -> None:
        """Each must then be given back once more."""
        self._sharers.update(pages)

    def give_back(self, pages: list[int]) -> None:
        for page in reversed(pages):
            if self._sharers[page]:
                self._sharers[page] -= 1
            else:
                self._free.append(page)
                self.in_use -= 1
        if not self.in_use and len(self._free) * self.page_bytes > _IDLE_BYTES:
            self._free, self.slabs, self._sharers = [], [], Counter()


class Track:
    """A sequence's own pages of one store, and which of their slots are free."""

    def __init__(self, pages: Pages) -> None:
        self.pages = pages
        self.held: list[int] = []
        self.free: deque[int] = deque()  # the next to be used is last

    def new_slot(self, node: Node) -> int:
        if not self.free:
            self.held.append(page := self.pages.take())
            self.free.extendleft(self.pages.slots_of(page))
        node.owned.append((self, slot := self.free.pop()))
        return slot

    def shrink(self) -> None:
        """Give back the pages that hold nothing."""
        free = set(self.free)
        empty = [page for page in self.held if free.issuperset(self.pages.slots_of(page))]
        gone = {slot for page in empty for slot in self.pages.slots_of(page)}
        self.held = [page for page in self.held if page not in gone]
        self.free = deque(slot for slot in self.free if slot not in gone)
        self.pages.give_back(empty)

    def assign(self, node: Node, slot: int) -> None:
        node.slots[self] = slot

    def commit(self, node: Node, slot: int) -> None:
        raise NotImplementedError

    def retire(self, position: int, slot: int) -> None:
        """Take over a slot that a committed token owned."""


class KvTrack(Track):
    """Keys and values: a table from position to slot."""

    def __init__(self, pages: Pages, positions: int) -> None:
        super().__init__(pages)
        self.table = np.zeros(positions + TABLE_SLACK, np.int64)
        self.address = self.table.ctypes.data
        self._aging: deque[tuple[int, int]] = deque()

    def assign(self, node: Node, slot: int) -> None:
        node.slots[self] = slot
        if node.in_prompt:
            self.table[node.position] = slot

    def commit(self, node: Node, slot: int) -> None:
        self.table[node.position] = slot

    def retire(self, position: int, slot: int) -> None:
        if window := self.pages.store.window:
            self._aging.append((position, slot))
            while self._aging and self._aging[0][0] <= position + 1 - window:
                self.free.appendleft(self._aging.popleft()[1])  # as a ring, so that a window spans few pages


class StateTrack(Track):
    """A recurrent state: the one after the last committed token. Each guess has a snapshot of its own."""

    def __init__(self, pages: Pages) -> None:
        super().__init__(pages)
        self.latest = 0

    def commit(self, node: Node, slot: int) -> None:
        if self.latest and self.latest != slot:
            self.free.append(self.latest)
        self.latest = slot


class Cache:
    def __init__(self, spec: ModelSpec, number_bytes: int, backend: Backend) -> None:
        self.spec, self.number_bytes = spec, number_bytes
        self.stages = [[Pages(store, number_bytes, backend) for store in stores(stage)] for stage in spec.stages]

    @property
    def bytes_in_use(self) -> int:
        return sum(pages.in_use * pages.page_bytes for stage in self.stages for pages in stage)


class SequenceCache:
    def __init__(self, cache: Cache, positions: int, loops: int) -> None:
        self.tracks: dict[Pages, dict[int, Track]] = {}
        self._by_loop: dict[Pages, list[tuple[Track | None, bool]]] = {}
        for stage, count in zip(cache.stages, stage_loops(cache.spec, loops), strict=True):
            for pages in stage:
                store = pages.store
                own = self.tracks[pages] = {}
                for index in store.tracks(count):
                    own[index] = KvTrack(pages, positions) if store.kv else StateTrack(pages)
                by_loop = [store.track(loop) for loop in range(count)]
                self._by_loop[pages] = [(None if i is None else own[i], store.writes(n)) for n, i in enumerate(by_loop)]
        self._nothing = np.zeros(positions + TABLE_SLACK, np.int64)
        self._borrowed: dict[Pages, list[int]] = {}  # only read

    def borrow(self, pages: Pages, shared: list[int]) -> None:
        pages.share(shared)
        self._borrowed[pages] = shared

    def held(self, pages: Pages) -> list[int]:
        return self._borrowed.get(pages, []) + [page for track in self.tracks[pages].values() for page in track.held]

    def view(self, pages: Pages, node: Node, loop: int, tails: list[int]) -> View:
        """What a row reads and writes. The slots of its uncommitted ancestors, and its own, are added to `tails`."""
        track, writes = self._by_loop[pages][loop]
        if not isinstance(track, KvTrack):
            return self._nothing.ctypes.data, node.position + 1, 0, node.position, 0
        slot = node.slots.get(track, 0)
        if writes and not slot:
            slot = track.new_slot(node)
            merges = pages.store.merges_generated and not node.in_prompt
            for each in self.tracks[pages].values() if merges else (track,):
                each.assign(node, slot)
        if node.in_prompt:
            return track.address, node.position + 1, 0, node.position, slot if writes else 0
        start, line = len(tails), node.uncommitted_line()
        tails += [member.slots.get(track, 0) for member in line]
        return track.address, node.position + 1 - len(line), start, node.position, slot if writes else 0

    def link(self, pages: Pages, node: Node, loop: int) -> tuple[int, int]:
        """The recurrent state that a row starts from, and where it leaves its own."""
        track = self._by_loop[pages][loop][0]
        assert isinstance(track, StateTrack)
        source = track.latest
        if node.in_prompt:  # never rolled back, so updated in place
            track.latest = source or track.new_slot(node)
            return source, track.latest
        for ancestor in node.uncommitted_line()[:-1]:
            source = ancestor.slots.get(track, source)
        if track not in node.slots:
            track.assign(node, track.new_slot(node))
        return source, node.slots[track]

    def fill_holes(self, stage: list[Pages], node: Node) -> None:
        """Point the loops that a token skipped at its deepest entry, where the spec says so."""
        for pages in stage:
            if pages.store.fills_holes and len(by_loop := self._by_loop[pages]) > node.loop:
                deepest = node.slots[by_loop[node.loop - 1][0]]  # type: ignore[index]
                for track in self.tracks[pages].values():
                    if track not in node.slots:
                        track.assign(node, deepest)

    def commit(self, node: Node) -> None:
        """Keep a finished token. Tokens are committed in order."""
        if not node.in_prompt:
            for track, slot in node.slots.items():
                track.commit(node, slot)
        for track, slot in node.owned:
            track.retire(node.position, slot)
        if node.in_prompt and node.predicts_new:  # a window no longer needs room for a whole chunk
            for pages, tracks in self.tracks.items():
                for track in tracks.values() if pages.store.window else ():
                    track.shrink()

    def roll_back(self, node: Node) -> None:
        for track, slot in node.owned:
            track.free.append(slot)

    def release(self) -> None:
        for pages in self.tracks:
            pages.give_back(self.held(pages))
        self.tracks = {}
