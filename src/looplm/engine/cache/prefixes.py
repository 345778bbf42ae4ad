"""The prefix cache: what earlier sequences computed, for later ones that begin with the same tokens.

Keys and values of full attention never change, so their pages are shared, and any shorter prefix is there too.
Windows and recurrent states are overwritten as a sequence goes on, so they are copied, and serve one length only.

A client can tell how much of its prompt was reused, by a count or by the time. If that could be any number of tokens,
it could spell out another's prompt one token at a time. It could also leave guesses here, and watch which of them the
other's prompt uses or replaces. So with a `block` above 1, two clients' tokens are compared in whole blocks alone. A
prefix that serves one length only is then taken at the prompt's last whole block.

The entries of a prompt that attends both ways depend on all of it, so they serve that very prompt alone. With a
`block` above 1 they serve no other client, since the prompt's end is no whole block.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

import numpy as np

from looplm.engine.cache.pages import Cache, Pages
from looplm.engine.cache.prefix_files import PrefixFiles
from looplm.engine.cache.prefix_store import BLOCK, PrefixStore
from looplm.engine.node import Node, Progress
from looplm.engine.sequence import Request, Sequence
from looplm.ops.backend import Array

SHORTEST = 16  # tokens; fewer are not worth the pages that they would hold
_MAX_PREFIXES = 128
_WORTH_WAITING = 32  # tokens


@dataclass(eq=False)
class Prefix:
    key: Hashable  # the settings and the first tokens, so that most prompts differ from it at a glance
    client: int
    tokens: np.ndarray
    states: dict[int, Array]  # of the last token, where the next position continues from them
    depths: list[int]
    slots: dict[Pages, dict[int, np.ndarray]] = field(default_factory=dict)  # each track's table, or its one state
    pages: dict[Pages, np.ndarray] = field(default_factory=dict)  # sorted


class Prefixes:
    def __init__(self, cache: Cache, is_on: bool) -> None:
        """When it is off, it still keeps what a leader has read for its samples."""
        self.limit = 128 << 20  # bytes. The newest prefix may pass it until another sequence starts.
        self.block = 1  # tokens
        self.bytes = 0
        self.on_disk: PrefixStore | None = None
        self._cache = cache
        self._spec = spec = cache.spec
        self._is_on = is_on
        # From this position on, a generated token does not leave what it would as part of a prompt.
        self.alike_until = 0 if spec.kv.keeps_prompts_whole else cache.backend.prompts_differ_from
        overwrites = any(pages.is_overwritten for pages in cache.all_pages)
        self._serves_any_length = not overwrites and not spec.carry.from_previous_position
        self._kept: dict[Prefix, None] = {}  # least recently used first
        self._by_key: dict[Hashable, list[Prefix]] = {}
        self._uses = Counter[int]()  # page -> how many prefixes hold it

    def find(self, sequence: Sequence) -> tuple[Prefix | None, int]:
        """The prefix that spares a sequence the most tokens, and how many."""
        if leader := sequence.leader:
            length = min(len(leader.tokens), len(sequence.request.prompt) - 1)
            return (leader.prefix, length) if leader.prefix in self._kept else (None, 0)
        candidates = self._by_key.get(self._key(sequence.request, sequence.tokens), [])
        if not candidates:
            return None, 0
        tokens = np.array(sequence.tokens[: min(sequence.read_from, sequence.prompt_end)])
        lengths = {prefix: self._match(prefix, tokens, sequence.client) for prefix in reversed(candidates)}
        best = max(lengths, key=lambda prefix: lengths[prefix])
        return (best, lengths[best]) if lengths[best] >= SHORTEST else (None, 0)

    def is_coming(self, sequence: Sequence, cached: int, running: Iterable[Sequence]) -> bool:
        """Whether a prompt that is being read will soon spare a sequence much more than `cached` tokens."""
        request = sequence.request
        end = -(-(cached + _WORTH_WAITING) // self.block) * self.block
        if not self._is_on or not self._serves_any_length or sequence.leader or end > request.first_read:
            return False
        settings = self._settings(request)
        start = request.prompt[:end]
        # A prefix is kept only once the whole prompt is read, so a short request must not wait for a long one's.
        most_unread = 2 * (len(request.prompt) - cached)
        readers = (other for other in running if not other.output and not other.leader)
        others = (other.request for other in readers if len(other.tokens) - len(other.depths) <= most_unread)
        return any(other.prompt[:end] == start and self._settings(other) == settings for other in others)

    def stopping_point(self, request: Request) -> int:
        """After how many tokens a prompt must be kept before the rest are run, or 0."""
        block = math.lcm(self.block, BLOCK) if self.on_disk else self.block
        if self._serves_any_length or block == 1 or not self._is_on:
            return 0
        return request.first_read - request.first_read % block

    def keep(self, sequence: Sequence, room: int) -> None:
        """Keep a sequence's committed tokens. Call it between steps, or when the last prompt token is committed."""
        last = sequence.last_committed
        if not last or not self._can_keep(sequence, last.position + 1):
            return
        length = last.position + 1
        key = self._key(sequence.request, sequence.tokens[:length])
        states = last.states if self._spec.carry.from_previous_position else {}
        prefix = Prefix(key, sequence.client, np.array(sequence.tokens[:length]), states, sequence.depths[:length])
        matches = {other: self._match(other, prefix.tokens, prefix.client) for other in self._by_key.get(key, [])}
        covering = next((other for other, matched in matches.items() if matched == length), None)
        if sequence.leads and length == len(sequence.tokens):  # its samples need all of it
            sequence.prefix = covering or prefix
        if covering:
            return
        self._add(prefix, sequence)
        for other, matched in matches.items():
            if self._serves_any_length and 0 < matched == self._shareable(other, len(other.tokens), prefix.client):
                self._drop(other)
        while len(self._kept) > _MAX_PREFIXES or (len(self._kept) > 1 and self.bytes > self.limit):
            self._drop(next(iter(self._kept)))
        self.trim(room)

    def borrowed_pages(self, prefix: Prefix, length: int) -> dict[Pages, list[int]]:
        """What a sequence shares if it starts after `length` tokens. Recurrent states it copies."""
        borrowed = {}
        for pages, held in prefix.pages.items():
            if pages.store.kv:
                tables = [table[:length] for table in prefix.slots[pages].values()]
                borrowed[pages] = _pages_of(tables, held).tolist()
        return borrowed

    def restore(self, prefix: Prefix, length: int, borrowed: dict[Pages, list[int]], sequence: Sequence) -> None:
        """Start a sequence, whose cache is empty, after the first `length` tokens of a prefix."""
        if length == self._shareable(prefix, length, sequence.client):  # or its survival would tell that it matched
            self._kept[prefix] = self._kept.pop(prefix)
        for pages, kv_tracks in sequence.cache.kv.items():
            sequence.cache.borrow(pages, borrowed[pages])
            for index, kv_track in kv_tracks.items():
                kv_track.table[:length] = prefix.slots[pages][index][:length]
        for pages, state_tracks in sequence.cache.states.items():
            for index, state_track in state_tracks.items():
                if source := int(prefix.slots[pages][index][0]):
                    state_track.latest = state_track.new_slot()
                    pages.copy(state_track.latest, source)
        _continue_after(sequence, prefix.depths[:length], prefix.states)

    def use_disk(self, files: PrefixFiles, identity: str) -> None:
        """No sequence may be running."""
        self.on_disk = PrefixStore(files, identity, self._cache, needs_snapshots=not self._serves_any_length)

    def read_from_disk(self, sequence: Sequence, room: int) -> None:
        """Take a sequence that is starting as far on as the disk can. Those in memory keep only `room` bytes."""
        if not self.on_disk or not self._may_use_disk(sequence):
            return
        self.trim(room)
        most = min(sequence.read_from, sequence.prompt_end)
        depths, states = self.on_disk.load(sequence, self._settings(sequence.request), most)
        if depths:
            _continue_after(sequence, sequence.depths + depths, states)

    def on_commit(self, sequence: Sequence) -> None:
        length = len(sequence.depths)
        if not self.on_disk or length % BLOCK:
            return
        if self._may_use_disk(sequence) and self._is_reusable(sequence, length):
            self.on_disk.save(sequence)

    def trim(self, room: int) -> None:
        while self._kept and self.bytes > room:
            self._drop(next(iter(self._kept)))

    def clear(self) -> None:
        for prefix in list(self._kept):
            self._drop(prefix)

    def forget(self) -> None:
        """As `clear`, for when the cache is about to lose all its pages anyway."""
        self._kept.clear()
        self._by_key.clear()
        self._uses.clear()
        self.bytes = 0

    def compact(self) -> None:
        """Gather the prefixes into few slabs, so that the others can be given back. No sequence may be running."""
        for pages in self._cache.all_pages:
            moves = pages.compact()
            for prefix in self._kept:
                before = prefix.pages[pages]
                after = np.array([moves.get(page, page) for page in before.tolist()], np.int64)
                _repoint(prefix.slots[pages].values(), before, after)
                prefix.pages[pages] = np.sort(after)
            self._uses = Counter({moves.get(page, page): count for page, count in self._uses.items()})
        self._cache.backend.release_memory()

    def _settings(self, request: Request) -> Hashable:
        """All that changes the cache, besides the tokens. New weights clear it."""
        noise = (request.seed, request.sample) if self._spec.state_std else None
        coda_reads = request.reads if self._spec.shape.coda else 0
        both_ways = tuple(request.given) if self._spec.prefix_lm else None
        return request.cache_salt, request.loops, request.cutoff, noise, coda_reads, both_ways

    def _key(self, request: Request, tokens: list[int]) -> Hashable:
        return self._settings(request), *tokens[:SHORTEST]

    def _match(self, prefix: Prefix, tokens: np.ndarray, client: int) -> int:
        """How many of a client's `tokens` the prefix serves."""
        length = min(len(prefix.tokens), len(tokens))
        length = int(np.append(prefix.tokens[:length] != tokens[:length], True).argmax())
        length = self._shareable(prefix, length, client)
        return length if self._serves_any_length or length == len(prefix.tokens) else 0

    def _shareable(self, prefix: Prefix, length: int, client: int) -> int:
        if client == prefix.client or self.block == 1:
            return length
        return 0 if self._spec.prefix_lm else length - length % self.block

    def _may_use_disk(self, sequence: Sequence) -> bool:
        """A file does not know its client, and a prompt that attends both ways must serve no other."""
        return not sequence.leader and not (self._spec.prefix_lm and self.block > 1)

    def _is_reusable(self, sequence: Sequence, length: int) -> bool:
        """Whether so many of its tokens have left what they would as anyone's prompt."""
        return not sequence.leader and length <= max(len(sequence.request.prompt), self.alike_until)

    def _can_keep(self, sequence: Sequence, length: int) -> bool:
        if not self._is_reusable(sequence, length):
            return False
        if not self._serves_any_length:
            if length < sequence.prompt_end and sequence.certain:
                return False  # tokens in flight have overwritten some of it
            if length % self.block and not sequence.leads:
                return False
        return sequence.leads or (self._is_on and length >= SHORTEST)

    def _add(self, prefix: Prefix, sequence: Sequence) -> None:
        cache = sequence.cache
        positions = range(len(prefix.tokens))
        for pages, kv_tracks in cache.kv.items():
            prefix.slots[pages] = {index: track.visible(positions) for index, track in kv_tracks.items()}
        for pages, state_tracks in cache.states.items():
            prefix.slots[pages] = {index: np.array([track.latest], np.int64) for index, track in state_tracks.items()}
        for pages, slots in prefix.slots.items():
            held = _pages_of(slots.values(), np.array(sorted(cache.held(pages)), np.int64))
            if pages.is_overwritten:
                held = _copied(pages, held, slots.values())
            else:
                pages.share(held.tolist())
            prefix.pages[pages] = held
            self.bytes += pages.page_bytes * sum(page not in self._uses for page in held.tolist())
            self._uses.update(held.tolist())
        self._kept[prefix] = None
        self._by_key.setdefault(prefix.key, []).append(prefix)

    def _drop(self, prefix: Prefix) -> None:
        del self._kept[prefix]
        self._by_key[prefix.key].remove(prefix)
        if not self._by_key[prefix.key]:
            del self._by_key[prefix.key]
        for pages, held in prefix.pages.items():
            pages.give_back(held.tolist())
            for page in held.tolist():
                self._uses[page] -= 1
                if not self._uses[page]:
                    self._uses.pop(page)
                    self.bytes -= pages.page_bytes


def _continue_after(sequence: Sequence, depths: list[int], states: dict[int, Array]) -> None:
    """Its cache now holds a token for each of `depths`."""
    last = Node(sequence, sequence.tokens[len(depths) - 1], len(depths) - 1, None)
    last.progress = Progress.COMMITTED
    last.loop = sequence.request.loops
    last.states = states
    sequence.last_committed = last
    sequence.depths = depths


def _pages_of(tables: Iterable[np.ndarray], held: np.ndarray) -> np.ndarray:
    """Those of the sorted pages `held` in which the slots lie. After an early exit, a track points into another's."""
    used = np.concatenate([np.zeros(0, np.int64), *tables])
    is_used = np.zeros(len(held), bool)
    is_used[held.searchsorted(used[used != 0], "right") - 1] = True
    return held[is_used]


def _copied(pages: Pages, held: np.ndarray, tables: Iterable[np.ndarray]) -> np.ndarray:
    """Copies of the pages, to which `tables` then point."""
    copies = np.array(sorted(pages.take() for _ in held), np.int64)
    for source, target in zip(held.tolist(), copies.tolist(), strict=True):
        pages.copy(target, source)
    _repoint(tables, held, copies)
    return copies


def _repoint(tables: Iterable[np.ndarray], before: np.ndarray, after: np.ndarray) -> None:
    """Make slots that lie in the sorted pages `before` point into the pages `after`."""
    for table in tables:
        used = table != 0
        table[used] += (after - before)[before.searchsorted(table[used], "right") - 1]
