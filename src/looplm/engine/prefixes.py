"""The prefix cache: what earlier sequences computed, for later ones that begin with the same tokens.

Keys and values of full attention never change, so their pages are shared, and any shorter prefix is there too.
Windows and recurrent states are overwritten as a sequence goes on, so they are copied, and serve one length only.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from looplm.engine.cache import Cache, KvTrack, Pages, StateTrack
from looplm.engine.sequence import Node, Request, Sequence
from looplm.ops.backend import Array

SHORTEST = 16  # tokens; fewer are not worth the pages that they would hold
_MAX_PREFIXES = 128
_WORTH_WAITING = 32  # tokens


@dataclass(eq=False)
class Prefix:
    key: Hashable
    tokens: np.ndarray
    hiddens: list[Array]  # of the last token, where the next continues from them
    depths: list[int]
    slots: dict[Pages, dict[int, np.ndarray]] = field(default_factory=dict)  # each track's table, or its one state
    pages: dict[Pages, np.ndarray] = field(default_factory=dict)  # sorted


class Prefixes:
    def __init__(self, cache: Cache, prompts_differ_from: int) -> None:
        self.spec = spec = cache.spec
        # From this position, a generated token does not leave what it would as part of a prompt.
        self._alike_until = 0 if spec.kv.kind == "last-loop" else prompts_differ_from
        self.limit = 128 << 20  # bytes. The newest prefix may pass it until another sequence starts.
        self.bytes = 0
        overwrites = any(_is_overwritten(pages) for stage in cache.stages for pages in stage)
        self._rewinds = not overwrites and spec.carry.kind != "shift"
        self._kept: list[Prefix] = []  # least recently used first
        self._uses = Counter[int]()  # page -> how many prefixes hold it

    def _key(self, request: Request) -> Hashable:
        """All that changes the cache, besides the tokens. New weights clear it."""
        return (
            request.cache_salt,
            request.loops,
            request.cutoff,
            (request.seed, request.sample) if self.spec.state_std else None,
        )

    def _match(self, prefix: Prefix, key: Hashable, tokens: np.ndarray) -> int:
        length = _common(prefix.tokens, tokens) if prefix.key == key else 0
        return length if self._rewinds or length == len(prefix.tokens) else 0

    def find(self, request: Request) -> tuple[Prefix | None, int]:
        """The prefix that spares a request the most tokens, and how many."""
        tokens = np.array(request.prompt[: request.first_read])
        key = self._key(request), *request.prompt[:SHORTEST]
        matches = ((prefix, self._match(prefix, key, tokens)) for prefix in reversed(self._kept))
        prefix, length = max(matches, key=lambda match: match[1], default=(None, 0))
        return (prefix, length) if length >= SHORTEST else (None, 0)

    def left_by(self, leader: Sequence) -> tuple[Prefix | None, int]:
        return (leader.prefix, len(leader.tokens)) if leader.prefix in self._kept else (None, 0)

    def is_coming(self, request: Request, length: int, running: list[Sequence]) -> bool:
        """Whether a prompt that is being read will soon give much more than `length` tokens."""
        key, end = self._key(request), length + _WORTH_WAITING
        if not self._rewinds or end > request.first_read:
            return False
        others = (sequence.request for sequence in running if not sequence.output)
        return any(self._key(other) == key and other.prompt[:end] == request.prompt[:end] for other in others)

    def keep(self, sequence: Sequence, room: int) -> None:
        """Keep a sequence's committed tokens. Call it between steps, or when the last prompt token is committed."""
        last, request = sequence.last_committed, sequence.request
        length = last.position + 1 if last else 0
        if length > max(len(request.prompt), self._alike_until):
            return
        if sequence.leader or (length < SHORTEST and not sequence.leads):
            return
        if not last or (length < len(request.prompt) and not self._rewinds):
            return
        key = self._key(request), *sequence.tokens[: min(length, SHORTEST)]  # so that most others differ at a glance
        prefix = Prefix(key, np.array(sequence.tokens[:length]), last.hiddens, sequence.depths[:length])
        kept = next((other for other in self._kept if self._match(other, prefix.key, prefix.tokens) == length), prefix)
        sequence.prefix = kept if sequence.leads else None
        if kept is not prefix:
            return
        for pages, tracks in sequence.cache.tracks.items():
            slots = {index: _slots(track, length) for index, track in tracks.items()}  # type: ignore[arg-type]
            held = _pages_of(slots, np.sort(np.array(sequence.cache.held(pages), np.int64)))
            if _is_overwritten(pages):
                held = _copied(pages, held, slots)
            else:
                pages.share(held.tolist())
            prefix.slots[pages], prefix.pages[pages] = slots, held
            self.bytes += pages.page_bytes * sum(page not in self._uses for page in held.tolist())
            self._uses.update(held.tolist())
        for other in list(self._kept):
            if self._rewinds and self._match(other, prefix.key, prefix.tokens) == len(other.tokens):
                self._drop(other)
        self._kept.append(prefix)
        while len(self._kept) > _MAX_PREFIXES or (len(self._kept) > 1 and self.bytes > self.limit):
            self._drop(self._kept[0])
        self.trim(room)

    def borrowed_bytes(self, prefix: Prefix, length: int) -> int:
        return sum(pages.page_bytes * len(_borrowed(prefix, pages, length)) for pages in prefix.pages)

    def restore(self, prefix: Prefix, length: int, sequence: Sequence) -> None:
        """Start a fresh sequence after the first `length` tokens of a prefix."""
        self._kept.remove(prefix)
        self._kept.append(prefix)
        last = Node.finished(sequence, length - 1, prefix.hiddens)
        for pages, tracks in sequence.cache.tracks.items():
            sequence.cache.borrow(pages, _borrowed(prefix, pages, length))
            for index, track in tracks.items():
                slots = prefix.slots[pages][index]
                if isinstance(track, KvTrack):
                    track.table[:length] = slots[:length]
                elif isinstance(track, StateTrack) and slots[0]:
                    track.latest = track.new_slot(last)
                    pages.copy(track.latest, int(slots[0]))
        sequence.newest, sequence.stats.cached_tokens, sequence.depths = last, length, prefix.depths[:length]

    def trim(self, room: int) -> None:
        while self.bytes > room:
            self._drop(self._kept[0])

    def clear(self) -> None:
        self.trim(0)

    def _drop(self, prefix: Prefix) -> None:
        self._kept.remove(prefix)
        for pages, held in prefix.pages.items():
            pages.give_back(held.tolist())
            for page in held.tolist():
                self._uses[page] -= 1
                if not self._uses[page]:
                    del self._uses[page]
                    self.bytes -= pages.page_bytes


def _is_overwritten(pages: Pages) -> bool:
    return pages.store.window is not None or pages.store.kv is None


def _common(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


def _slots(track: KvTrack | StateTrack, length: int) -> np.ndarray:
    """What a token at position `length` reads of a track; 0 stands for nothing."""
    if isinstance(track, StateTrack):
        return np.array([track.latest], np.int64)
    slots = track.table[:length].copy()
    slots[: max(0, length + 1 - (track.pages.store.window or length + 1))] = 0
    return slots


def _pages_of(slots: dict[int, np.ndarray], held: np.ndarray) -> np.ndarray:
    """Those of `held` in which the slots lie. After an early exit, a track may point into another's."""
    used = np.concatenate([np.zeros(0, np.int64), *slots.values()])
    return held[np.unique(np.searchsorted(held, used[used != 0], "right") - 1)]


def _copied(pages: Pages, held: np.ndarray, slots: dict[int, np.ndarray]) -> np.ndarray:
    """Copies of the pages, to which `slots` then point."""
    copies = np.sort(np.array([pages.take() for _ in held], np.int64))
    for source, target in zip(held.tolist(), copies.tolist(), strict=True):
        pages.copy(target, source)
    for table in slots.values():
        table[table != 0] += (copies - held)[np.searchsorted(held, table[table != 0], "right") - 1]
    return copies


def _borrowed(prefix: Prefix, pages: Pages, length: int) -> list[int]:
    if not pages.store.kv:  # a prompt updates states in place, so they are copied once more
        return []
    slots = {index: table[:length] for index, table in prefix.slots[pages].items()}
    return _pages_of(slots, prefix.pages[pages]).tolist()
