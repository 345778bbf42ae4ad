"""Which sequences run: a fair queue, the memory that each is promised, and pre-emption.

A sequence is promised cache for the tokens that it has and a few more, and asks again as it grows. When that cannot be
granted, another is pre-empted: it gives up its cache and waits. Later it runs its known tokens again, and goes on with
the same bits. The oldest running sequence is never pre-empted, so every request ends.
"""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from time import perf_counter
from weakref import WeakKeyDictionary

from looplm.engine.cache import Budget, Cache, Prefixes, SequenceCache
from looplm.engine.sequence import Request, Sequence
from looplm.engine.speculation.tree import guess_limit
from looplm.plan.cache import cache_bytes
from looplm.util.machine import in_words

MAX_RUNNING = 64  # a client with nothing running still gets a place, while fewer clients than this have one
GROWTH = 32  # tokens that a sequence is promised at a time
_MOST_OVERTAKEN = 16  # later sequences that may start while one waits for memory
_SHORTEST_LOOKAHEAD = 64  # tokens
_LONGEST_LOOKAHEAD = 512


@dataclass
class Promise:
    """The cache that a running sequence may take."""

    positions: int  # that it covers
    cached: int = 0  # how many of them lie in a prefix's pages
    borrowed: int = 0  # the bytes of those pages
    guesses: int = 0
    size: int = 0  # bytes, in all
    final_size: int = 0  # if it runs to its last token


class Admission:
    def __init__(self, cache: Cache, prefixes: Prefixes, budget: Budget, chunk: int, speculates: bool) -> None:
        self.running: dict[Sequence, Promise] = {}
        self.queued = 0
        self.preemptions = 0
        self.places = MAX_RUNNING
        self._cache = cache
        self._prefixes = prefixes
        self._budget = budget
        self._chunk = chunk
        self._speculates = speculates
        self._queues: dict[int, OrderedDict[Sequence, int]] = {}  # by client; each with how often it was overtaken
        self._arrivals = WeakKeyDictionary[Sequence, int]()
        self._arrival_counter = count()
        self._lookahead = _SHORTEST_LOOKAHEAD  # how far the running are expected to grow; pre-emption raises it
        self._may_admit = False  # whether anything has changed that could let a sequence start

    def bytes_needed(self, request: Request, promise: Promise | None = None) -> int:
        """By default, to run it to its last token with no guesses."""
        promise = promise or Promise(request.positions)
        prompt = max(0, len(request.prompt) - promise.cached)
        generated = promise.positions - promise.cached - prompt
        cache = self._cache
        own = cache_bytes(
            cache.spec,
            cache.number_bytes,
            prompt,
            generated,
            request.loops,
            self._chunk,
            promise.guesses,
            request.reads,
        )
        return promise.borrowed + own + (cache.drafter_bytes(promise.positions) if promise.guesses else 0)

    def add(self, sequence: Sequence) -> None:
        has_waited = sequence in self._arrivals
        if not has_waited:
            self._arrivals[sequence] = next(self._arrival_counter)
        queue = self._queues.setdefault(sequence.client, OrderedDict())
        queue[sequence] = 0
        queue.move_to_end(sequence, last=not has_waited)
        self.queued += 1
        self._may_admit = True

    def remove(self, sequence: Sequence) -> None:
        """Take a sequence out, whatever state it is in. What it has computed goes to the prefix cache."""
        if sequence in self.running:
            self._budget.reserved -= self.running.pop(sequence).size
            if not sequence.error:
                self.keep_prefix(sequence)
            self._release(sequence)
            self.places = min(MAX_RUNNING, self.places + 1)
            self._lookahead = max(_SHORTEST_LOOKAHEAD, self._lookahead * 9 // 10)
        elif sequence in self._queues.get(sequence.client, ()):
            self._dequeue(sequence)
        self._may_admit = True
        self._cache.drop_empty_slabs()
        if not self.running and self._cache.excess_bytes:
            self._prefixes.compact()

    def first_queued(self) -> list[Sequence]:
        """The one that has waited longest, if any waits."""
        firsts = [next(iter(queue)) for queue in self._queues.values()]
        return sorted(firsts, key=self._arrivals.__getitem__)[:1]

    def keep_prefix(self, sequence: Sequence) -> None:
        self._prefixes.keep(sequence, self._budget.unreserved())
        self._may_admit = True

    def on_commit(self, sequence: Sequence) -> None:
        """Call it for each token."""
        self._prefixes.on_commit(sequence)
        if len(sequence.depths) == sequence.kept_at:
            self.keep_prefix(sequence)

    def restart(self) -> list[Sequence]:
        """After a step that broke off: trust nothing in the cache, and queue the running again. Returns those."""
        sequences = list(self.running)
        self.running.clear()
        self._budget.reserved = 0
        self._prefixes.forget()
        self._cache.clear()
        for sequence in reversed(sequences):
            if sequence not in self._queues.get(sequence.client, ()):
                self.add(sequence)
        return sequences

    def update(self) -> list[Sequence]:
        """Call it before each pass. Returns the sequences that failed, since no memory is left even for one."""
        failed = []
        for sequence in [each for each, promise in self.running.items() if len(each.tokens) > promise.positions]:
            if sequence in self.running and not self._grow(sequence):
                failed.append(sequence)
        if self._queues and (self._may_admit or not self.running):
            self._may_admit = False
            queued = self.queued
            failed += self._admit()
            self._prefixes.trim(self._budget.unreserved())
            if self.queued < queued:  # only now, since several may have started from the newest prefix
                self._prefixes.trim(self._prefixes.limit)
        for sequence in failed:
            sequence.error = f"only {in_words(self._room_alone())} of memory is left for the cache, which is too little"
        return failed

    # Growing and pre-empting

    def _grow(self, sequence: Sequence) -> bool:
        """Promise it more, or else pre-empt it. False if it runs alone, and still cannot go on."""
        promise = self.running[sequence]
        promise.positions = min(sequence.request.positions, len(sequence.tokens) + GROWTH)
        more = self.bytes_needed(sequence.request, promise) - promise.size
        while more > self._budget.unreserved(is_last_resort=len(self.running) == 1):
            if len(self.running) == 1:
                return False
            victim, _ = self._by_priority()[-1]
            self._preempt(victim)
            self._lookahead = min(_LONGEST_LOOKAHEAD, 2 * self._lookahead)
            if victim is sequence:
                return True
        promise.size += more
        self._budget.reserved += more
        self._prefixes.trim(self._budget.unreserved())
        return True

    def _by_priority(self) -> list[tuple[Sequence, int]]:
        """The running, each with how many of its client's are older. Every client's first comes before any second."""
        older = Counter[int]()
        ranked = []
        for sequence in sorted(self.running, key=self._arrivals.__getitem__):
            ranked.append((sequence, older[sequence.client]))
            older[sequence.client] += 1
        return sorted(ranked, key=lambda pair: pair[1])

    def _preempt(self, sequence: Sequence) -> None:
        self._budget.reserved -= self.running.pop(sequence).size
        self._release(sequence)
        self.add(sequence)
        sequence.stats.preemptions += 1
        self.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        sequence.cache.release()
        del sequence.cache
        sequence.certain.clear()
        sequence.last_committed = None

    # Starting

    def _admit(self) -> list[Sequence]:
        """Start what fits. The next turn is always that of the client with the fewest sequences running."""
        running = Counter(sequence.client for sequence in self.running)
        candidates = {client: self._candidates(client) for client in self._queues}
        turns = [(running[client], self._arrivals[next(iter(queue))], client) for client, queue in self._queues.items()]
        heapq.heapify(turns)
        overtaken: list[Sequence] = []
        while turns:
            own, arrival, client = heapq.heappop(turns)
            if (len(self.running) if own else len(running)) >= self.places:
                break
            sequence = next(candidates[client], None)
            if sequence is None:
                continue
            if self._start(sequence, is_clients_first=not own):
                running[client] += 1
                heapq.heappush(turns, (own + 1, arrival, client))
                for other in overtaken:
                    self._queues[other.client][other] += 1
            elif not self.running:
                return [sequence]
            elif self._queues[client][sequence] >= _MOST_OVERTAKEN:
                break
            else:
                overtaken.append(sequence)
        return []

    def _candidates(self, client: int) -> Iterator[Sequence]:
        """A client's next sequences, without those whose prompt another is reading just now."""
        for sequence in list(islice(self._queues[client], 2 * MAX_RUNNING)):
            if sequence.leader and not sequence.leader.finish_reason and self.running:
                return
            # Where it can, it runs what it has generated as a prompt too, which is faster.
            as_prompt = min(len(sequence.tokens) - 1, self._prefixes.alike_until)
            sequence.rewind(max(len(sequence.request.prompt), as_prompt))
            _, cached = self._prefixes.find(sequence)
            if not self._prefixes.is_coming(sequence, cached, self.running):
                yield sequence

    def _start(self, sequence: Sequence, is_clients_first: bool) -> bool:
        """Run it if it fits, on a prefix and with guesses if those fit too."""
        request = sequence.request
        promise = Promise(min(request.positions, len(sequence.tokens) + GROWTH))
        self._price(request, promise)
        if not self._has_room(sequence, promise) and not (is_clients_first and self._take_room(promise.size)):
            return False

        prefix, cached = self._prefixes.find(sequence)
        borrowed = self._prefixes.borrowed_pages(prefix, cached) if prefix else {}
        room = self._budget.unreserved(is_last_resort=not self.running)
        if prefix:  # its pages have unused slots, so it may cost more than it saves
            size = sum(pages.page_bytes * len(shared) for pages, shared in borrowed.items())
            promise = self._if_it_fits(request, Promise(promise.positions, cached, size), room) or promise
        if self._speculates:
            guesses = guess_limit(request.loops, self._cache.spec.kv)
            guessing = Promise(promise.positions, promise.cached, promise.borrowed, guesses)
            promise = self._if_it_fits(request, guessing, room // 2 if self.running else room) or promise

        sequence.cache = SequenceCache(self._cache, sequence.last_position + 1, request.loops, request.reads)
        sequence.kept_at = self._prefixes.stopping_point(request)
        sequence.guess_room = promise.guesses
        sequence.may_guess = promise.guesses > 0
        self.running[sequence] = promise
        self._budget.reserved += promise.size
        self._dequeue(sequence)
        is_first_start = sequence.started_at is None
        if is_first_start:
            sequence.started_at = perf_counter()
        if prefix and promise.cached:
            self._prefixes.restore(prefix, cached, borrowed, sequence)
        self._prefixes.read_from_disk(sequence, self._budget.unreserved())
        if is_first_start:
            sequence.stats.cached_tokens = len(sequence.depths)
        return True

    def _price(self, request: Request, promise: Promise) -> None:
        promise.size = promise.final_size = self.bytes_needed(request, promise)
        if promise.positions < request.positions:
            final = Promise(request.positions, promise.cached, promise.borrowed, promise.guesses)
            promise.final_size = self.bytes_needed(request, final)

    def _if_it_fits(self, request: Request, promise: Promise, room: int) -> Promise | None:
        """It must fit to the end too, when it runs alone, since nothing could then make room for it."""
        self._price(request, promise)
        return promise if promise.size <= room and promise.final_size <= self._budget.limit else None

    def _has_room(self, sequence: Sequence, promise: Promise) -> bool:
        """For it, and for it and the running to grow a while: starting what is soon pre-empted only wastes work."""
        room = self._budget.unreserved(is_last_resort=not self.running) - promise.size
        if not self.running or room < 0:
            return room >= 0
        for each, promised in ((sequence, promise), *self.running.items()):
            if promised.final_size > promised.size:
                share = min(1, self._lookahead / (each.request.positions - promised.positions))
                room -= int(share * (promised.final_size - promised.size))
        return room >= 0

    def _take_room(self, size: int) -> bool:
        """Pre-empt for a client that has nothing running, if others' second and later sequences hold enough."""
        victims = [sequence for sequence, older in self._by_priority() if older]
        if not victims or self._budget.unreserved() + sum(self.running[each].size for each in victims) < size:
            return False
        while victims and self._budget.unreserved() < size:
            self._preempt(victims.pop())
        return self._budget.unreserved() >= size

    def _room_alone(self) -> int:
        return max(0, self._budget.unreserved(is_last_resort=True) + self._budget.reserved)

    def _dequeue(self, sequence: Sequence) -> None:
        queue = self._queues[sequence.client]
        del queue[sequence]
        if not queue:
            del self._queues[sequence.client]
        self.queued -= 1
