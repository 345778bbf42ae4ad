"""One sequence's part of the cache, and what each row of a pass reads and writes there."""

import functools
from typing import NamedTuple

import numpy as np

from looplm.engine.cache.pages import DRAFTER_SLACK, Cache, Pages
from looplm.engine.cache.tracks import KvTrack, StateTrack
from looplm.engine.node import Node
from looplm.ops.paging import TABLE_SLACK
from looplm.spec.cache import Store, stage_loops

type View = tuple[int, int, int, int, int]  # a row of `ops.paging.Views`


class SequenceCache:
    def __init__(self, cache: Cache, positions: int, loops: int, reads: int = 1) -> None:
        self.kv: dict[Pages, dict[int, KvTrack]] = {}  # by store, then by `Store.track`
        self.states: dict[Pages, dict[int, StateTrack]] = {}
        self.visits: dict[Pages, list[tuple[KvTrack, bool]]] = {}  # by loop: the track that it reads, and if it writes
        self._borrowed: dict[Pages, list[int]] = {}  # a prefix's pages, which are only read
        self.recent_loops: dict[Pages, range] = {}  # `Store.recent_loops`, where there are any
        for stage, count in zip(cache.stages, stage_loops(cache.spec, loops, reads), strict=True):
            for pages in stage:
                layout = _layout(pages.store, count)
                if recent_loops := pages.store.recent_loops(count):
                    self.recent_loops[pages] = recent_loops
                if pages.store.kv:
                    self._add_kv_tracks(pages, layout, positions)
                else:
                    self.states[pages] = {index: StateTrack(pages) for index in layout.tracks}
        for pages, count in cache.drafter_stores.items():
            self._add_kv_tracks(pages, _layout(pages.store, count), positions + DRAFTER_SLACK)
        self._windows = [track for tracks in self.kv.values() for track in tracks.values() if track.window]

    def _add_kv_tracks(self, pages: Pages, layout: _Layout, positions: int) -> None:
        indices = list(dict.fromkeys(layout.reads))  # a loop that reads nothing has None, and gets an empty track
        tables = np.zeros((len(indices), positions + TABLE_SLACK), np.int64)
        address = tables.ctypes.data
        tracks = {
            index: KvTrack(pages, tables[row], address + row * tables.strides[0]) for row, index in enumerate(indices)
        }
        self.kv[pages] = {index: tracks[index] for index in layout.tracks}
        self.visits[pages] = [
            (tracks[index], writes) for index, writes in zip(layout.reads, layout.writes, strict=True)
        ]

    def borrow(self, pages: Pages, shared: list[int]) -> None:
        pages.share(shared)
        self._borrowed[pages] = shared

    def first_track(self, pages: Pages) -> KvTrack:
        """The one that the first loop reads."""
        track, _ = self.visits[pages][0]
        return track

    def held(self, pages: Pages) -> list[int]:
        tracks = self.kv[pages] if pages.store.kv else self.states[pages]
        return self._borrowed.get(pages, []) + [page for track in tracks.values() for page in track.held]

    def fill_holes(self, stage: list[Pages], node: Node) -> None:
        """Point the loops that a token skipped at its deepest entry, where the spec says so."""
        for pages in stage:
            if not pages.store.fills_holes or len(self.visits[pages]) <= node.loop:
                continue
            deepest, _ = self.visits[pages][node.loop - 1]
            for track, _ in self.visits[pages][node.loop :]:
                if node.is_guess:
                    node.slots.setdefault(track, node.slots.get(deepest, 0))
                elif not track.entries[node.position]:
                    track.entries[node.position] = deepest.entries[node.position]

    def accept(self, guess: Node) -> None:
        """Enter in the tables what a guess has written so far, now that it is certain."""
        for track, slot in guess.slots.items():
            if isinstance(track, KvTrack):
                track.entries[guess.position] = slot
        for track, slot in guess.owned:
            if isinstance(track, KvTrack) and track.window:
                track.enter(guess.position, slot)

    def roll_back(self, guess: Node) -> None:
        for track, slot in guess.owned:
            track.free.append(slot)

    def commit(self, node: Node) -> None:
        """Keep a finished token. Tokens are committed in order."""
        if self.states:
            for track, slot in node.owned:
                if isinstance(track, StateTrack):
                    track.advance_to(slot)
        for window in self._windows:
            window.slide(node.position)
            if node.position + 1 == node.sequence.prompt_end:  # it no longer needs room for a whole chunk
                window.shrink()
        for pages in self.recent_loops:
            assert pages.store.recent_window
            position = node.position + 1 - pages.store.recent_window
            if position >= node.sequence.prompt_end and not pages.store.window:  # a prefix may share a prompt's slots
                self._keep_last_loop(pages, position)

    def _keep_last_loop(self, pages: Pages, position: int) -> None:
        """Free a token's entries that no later one reads. A slot is of the first track that lists it."""
        last, _ = self.visits[pages][-1]
        seen = {last.entries[position]}
        for loop, (track, _) in enumerate(self.visits[pages]):
            slot = track.entries[position]
            if loop in self.recent_loops[pages]:
                track.entries[position] = 0
                if slot not in seen:
                    track.free.appendleft(slot)
            seen.add(slot)

    def release(self) -> None:
        for pages in (*self.kv, *self.states):
            pages.give_back(self.held(pages))


def kv_views(
    pages: Pages, nodes: list[Node], loops: list[int], both_ways: bool = False
) -> tuple[list[View], list[int]]:
    """What each row of a pass reads and writes, and the tails that those views index. Parents come first.

    A tail lists the slots that a row reads after its table: those of the guesses before it, and its own. A row
    that attends `both_ways` has the view of the token after its prompt, with a hole for that token's own entry.
    """
    views: list[View] = []
    tails: list[int] = []
    merges_generated = pages.store.merges_generated
    reads_last_loop = pages.store.reads_last_loop
    has_recent_window = pages.store.recent_window is not None
    for node, loop in zip(nodes, loops, strict=True):
        track, writes = node.sequence.cache.visits[pages][loop]
        position = node.position
        if node.is_guess:
            if writes and track not in node.slots:
                _give_slot(node, track)
            line = node.guessed_line()
            slot = node.slots[track] if writes else 0
            views.append((track.address, position + 1 - len(line), len(tails), position, slot))
            if has_recent_window:
                _read_last_loop_beyond_window(pages, node, loop, views, tails)
            tails += [guess.slots.get(track, 0) for guess in line]
            continue
        slot = track.entries[position]
        if writes and not slot:
            slot = track.add(position)
            if merges_generated and not node.in_prompt:
                for other in node.sequence.cache.kv[pages].values():
                    other.entries[position] = slot
        if both_ways and position < (end := node.sequence.both_ways_end):
            views.append((track.address, end, len(tails), end, slot if writes else 0))
            tails.append(0)
            continue
        if node.in_prompt:
            views.append((track.address, position + 1, 0, position, slot if writes else 0))
            continue
        if reads_last_loop:
            track, _ = node.sequence.cache.visits[pages][-1]
        views.append((track.address, position, len(tails), position, slot if writes else 0))
        if has_recent_window:
            _read_last_loop_beyond_window(pages, node, loop, views, tails)
        tails.append(slot)  # a backend knows a generated token by its tail
    return views, tails


def _read_last_loop_beyond_window(pages: Pages, node: Node, loop: int, views: list[View], tails: list[int]) -> None:
    """Change the newest view: its table becomes the last loop's, and its tail begins with its own loop's window."""
    cache = node.sequence.cache
    if loop not in cache.recent_loops.get(pages, ()):
        return
    assert pages.store.recent_window
    own, _ = cache.visits[pages][loop]
    last, _ = cache.visits[pages][-1]
    _, settled, tail, position, slot = views[-1]
    oldest = max(0, position + 1 - pages.store.recent_window)
    views[-1] = (last.address, oldest, tail, position, slot)
    tails += own.table[oldest:settled].tolist()


def state_links(pages: Pages, nodes: list[Node], loops: list[int]) -> list[tuple[int, int]]:
    """For each row of a pass, the recurrent state that it starts from, and where it leaves its own."""
    links = []
    for node, loop in zip(nodes, loops, strict=True):
        track = node.sequence.cache.states[pages][loop]
        source = track.latest
        if node.in_prompt:
            track.latest = source or track.new_slot()
            links.append((source, track.latest))
            continue
        ancestor = node.parent
        while ancestor and track not in ancestor.slots:  # an early exit leaves no snapshot
            ancestor = ancestor.parent
        if track not in node.slots:
            _give_slot(node, track)
        links.append((ancestor.slots[track] if ancestor else source, node.slots[track]))
    return links


def _give_slot(node: Node, track: KvTrack | StateTrack) -> None:
    slot = track.new_slot()
    node.slots[track] = slot
    node.owned.append((track, slot))


class _Layout(NamedTuple):
    tracks: list[int]
    reads: list[int | None]  # by loop
    writes: list[bool]


@functools.lru_cache(maxsize=256)
def _layout(store: Store, loops: int) -> _Layout:
    reads = [store.track(loop) for loop in range(loops)]
    return _Layout(store.tracks(loops), reads, [store.writes(loop) for loop in range(loops)])
