"""The engine's step: choose rows, run one pass, read predictions, and commit what is certain."""

from collections import deque
from itertools import chain, islice, takewhile
from time import perf_counter

from looplm.engine.cache import Cache, SequenceCache
from looplm.engine.fitting import Fitter, can_fit
from looplm.engine.prefixes import Prefixes
from looplm.engine.programs import PASS_ROWS
from looplm.engine.runner import Row, Runner
from looplm.engine.sequence import Node, Request, Sequence
from looplm.engine.speculation import MAX_ROWS, Speculator, guess_limit
from looplm.engine.verdict import conclude
from looplm.model.network import Network
from looplm.ops.backend import Backend
from looplm.ops.devices import explaining_memory
from looplm.plan.cache import cache_bytes
from looplm.spec.axes import OVERWRITING_KV
from looplm.util.errors import LooplmError
from looplm.util.machine import in_words

MAX_RUNNING = 64
type _Pass = tuple[int, float, int, bool, tuple[object, ...]]  # rows, `reading`, what `_read` returned, and three marks


class Engine:
    def __init__(
        self,
        network: Network,
        backend: Backend,
        bits: int,
        number_bytes: int,
        budget: int,
        speculate: bool,
        chunk: int,
        reuse: bool,
    ) -> None:
        """Weights have `bits`. The cache holds numbers of `number_bytes`, `budget` bytes at most.

        A pass starts `chunk` prompt tokens.
        """
        self.spec, self.backend, self.budget, self._bits = network.spec, backend, budget, bits
        self.cache = Cache(self.spec, number_bytes, backend)
        self.prefixes, self._reuses = Prefixes(self.cache, backend.prompts_differ_from), reuse
        self.runner = Runner(network, self.cache, backend, bits)
        # With a slot that later loops overwrite, a token may start only when the one before has finished.
        self.chunk = 1 if self.spec.kv.kind == "modulo" else chunk
        can_speculate = self.spec.kv.kind not in OVERWRITING_KV and not self.runner.loops_at_once
        speculates = speculate and can_speculate and backend.keeps_rows_apart
        self.speculator = Speculator(self.runner.cache_share) if speculates else None
        self.fitter = self._new_fitter()
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._untimed: deque[_Pass] = deque()

    def reload(self, network: Network) -> None:
        """After its weights have changed. The programs hold constants made from them, so they are recorded again."""
        self.prefixes.clear()
        self.runner = Runner(network, self.cache, self.backend, self._bits)
        self.fitter = self._new_fitter()

    def _new_fitter(self) -> Fitter | None:
        return Fitter(self.runner) if self.speculator and can_fit(self.runner) else None

    def bytes_needed(self, request: Request, guesses: int = 0, cached: int = 0) -> int:
        tokens = len(request.prompt) - cached, max(0, request.max_tokens - 1)
        return cache_bytes(self.spec, self.cache.number_bytes, *tokens, request.loops, self.chunk, guesses)

    @property
    def _unreserved(self) -> int:
        return self.budget - sum(sequence.reserved for sequence in self.running)

    def check(self, request: Request) -> None:
        prompt, context = len(request.prompt), self.spec.context
        asked = f"{prompt} prompt tokens and {request.max_tokens} new ones"
        if (prompt + request.max_tokens if request.max_tokens else request.last_position + 1) > context:
            raise LooplmError(f"{asked} are more than the model's context of {context}")
        if (needed := self.bytes_needed(request)) > self.budget:
            raise LooplmError(f"{asked} need {in_words(needed)} of cache memory, and there is {in_words(self.budget)}")

    def add(self, sequence: Sequence) -> None:
        self.check(sequence.request)
        self.waiting.append(sequence)

    def finish(self, sequence: Sequence, reason: str) -> None:
        """Take a sequence out and free all that it holds, whatever state it is in."""
        sequence.finish_reason = sequence.finish_reason or reason
        if sequence in self.running:
            self.running.remove(sequence)
            if self._reuses and not sequence.error:
                self.prefixes.keep(sequence, self._unreserved)
            sequence.cache.release()
            sequence.certain.clear()
            sequence.newest = sequence.last_committed = None
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def step(self) -> list[Sequence]:
        """Run one pass. Returns the sequences that gained tokens or ended."""
        try:
            with explaining_memory("a smaller cache_bytes runs fewer requests at once"):
                return self._step()
        except BaseException:  # such as Ctrl-C: half a step has left them in no known state
            self.runner.unheard = None
            for sequence in list(self.running):
                sequence.error = "this request was lost when another call on the same LLM was interrupted"
                self.finish(sequence, "error")
            raise

    def _step(self) -> list[Sequence]:
        self._admit()
        start, speculator = self.backend.mark(), self.speculator
        rows = self._certain_rows()
        prefilling = any(node.in_prompt for node, _ in rows)
        if speculator and speculator.can_pay:
            picked = speculator.pick([node for node, _ in rows if not node.in_prompt], MAX_ROWS - len(rows))
            rows = [row for row in rows if row[0].in_prompt] + [(node, node.loop) for node in picked]
        nodes = list(dict.fromkeys(node for node, _ in rows))
        if entering := [node for node in nodes if node.state is None]:
            self.runner.enter(entering)
        rank = {sequence: index for index, sequence in enumerate(self.running)}
        rows.sort(key=lambda row: (rank[row[0].sequence], row[1]))  # neighbours share their reading of the cache
        reading = speculator.reading(nodes) if speculator else 1
        self.runner.advance(rows)
        if self.fitter is not None:
            self.fitter.watch(nodes)
        for node, _ in rows:
            node.sequence.stats.rows += not node.in_prompt
        for sequence in {node.sequence for node in nodes if not node.in_prompt}:
            sequence.stats.passes += 1

        read_start = self.backend.mark()
        read, is_final = self._read(nodes)
        if speculator and rows and not prefilling:
            self._untimed.append((len(rows), reading, read, is_final, (start, read_start, self.backend.mark())))
            self._learn_costs(speculator)
        return [sequence for sequence in list(self.running) if self._commit(sequence)]

    def _learn_costs(self, speculator: Speculator) -> None:
        """A GPU runs behind the host, so a pass's times may be known only some steps later."""
        while self._untimed:
            rows, reading, read, is_final, (start, read_start, end) = self._untimed[0]
            if (read_seconds := self.backend.seconds(read_start, end)) is None:
                return
            self._untimed.popleft()
            pass_seconds = self.backend.seconds(start, read_start) or 0
            speculator.pass_cost.observe(rows, pass_seconds / reading)
            if read:
                (speculator.read_cost if is_final else speculator.draft_cost).observe(read, read_seconds)
            if self.fitter is not None and speculator.can_pay:
                if self.fitter.refit_when_due(pass_seconds):
                    speculator.forget_drafts()
                if self.fitter.is_done:
                    self.fitter = None

    def _admit(self) -> None:
        """Start waiting sequences while the most that they could need fits, so that none ever runs out."""
        before = len(self.running)
        while self.waiting and len(self.running) < MAX_RUNNING:
            sequence, free = self.waiting[0], self._unreserved
            request = sequence.request
            if self.bytes_needed(request) > free or (sequence.leader and not sequence.leader.finish_reason):
                break
            prefix, cached = self.prefixes.left_by(sequence.leader) if sequence.leader else self.prefixes.find(request)
            if self._reuses and not sequence.leader and self.prefixes.is_coming(request, cached, self.running):
                break
            borrowed = self.prefixes.borrowed_bytes(prefix, cached) if prefix else 0
            if borrowed + self.bytes_needed(request, 0, cached) > free:  # borrowed pages have unused slots
                prefix, cached, borrowed = None, 0, 0
            guesses = guess_limit(request.loops) if self.speculator else 0
            if borrowed + self.bytes_needed(request, guesses, cached) <= (free / 2 if self.running else free):
                sequence.guess_room = guesses
            sequence.reserved = borrowed + self.bytes_needed(request, sequence.guess_room, cached)
            sequence.cache = SequenceCache(self.cache, sequence.last_position + 1, request.loops)
            sequence.clock = perf_counter()
            self.running.append(self.waiting.popleft())
            if prefix:
                self.prefixes.restore(prefix, cached, sequence)
        if len(self.running) > before:
            self.prefixes.trim(min(self.prefixes.limit, self._unreserved))

    def _certain_rows(self) -> list[Row]:
        """The next loop of every token that is not a guess: generated ones first, then a chunk of prompts."""
        rows: list[Row] = []
        room = self.chunk if self.chunk > 1 else PASS_ROWS
        for sequence in sorted(self.running, key=lambda each: not each.output):
            certain, prompt = sequence.certain, sequence.request.prompt
            running = sum(not node.done for node in certain)
            first = sequence.newest.position + 1 if sequence.newest else 0
            count = min(self.chunk - len(certain), room - running, sequence.last_position + 1 - first)
            for token in prompt[first : first + max(0, count)]:
                sequence.newest = Node(sequence, token, sequence.newest)
                certain.append(sequence.newest)
                running += 1
            room -= 0 if sequence.output else running
            rows += [(node, loop) for node in certain if not node.done for loop in self._ready_loops(node)]
        return rows[:PASS_ROWS]

    def _ready_loops(self, node: Node) -> range:
        if not self.runner.loops_at_once:
            return range(node.loop, node.loop + 1)
        loops = node.sequence.request.loops
        return range(node.loop, min(loops, node.parent.loop + 1) if node.parent else loops)

    def _read(self, advanced: list[Node]) -> tuple[int, bool]:
        """Take finished nodes out of the model, and draft from others.

        Returns how many predictions that took, and whether any was more than a draft.
        """
        runner, speculator = self.runner, self.speculator
        leaving = advanced if runner.logit_rule else self._leaving()  # that rule reads every row, to decide
        is_final, nodes = any(node.predicts_new for node in leaving), leaving
        if speculator and speculator.can_pay and not runner.logit_rule:
            nodes = leaving + speculator.drafters([node for node in advanced if node.only_drafts], is_final)
        predictions = runner.read(nodes)
        if runner.unheard:  # it is heard with the first prediction, if there is one
            predictions = chain(list(islice(predictions, 1)), predictions)
            runner.hear_stops()
            leaving = self._leaving()
        count, may_conclude = 0, set(leaving)
        for count, prediction in enumerate(predictions, 1):  # noqa: B007
            node = prediction.node
            if node.dropped:  # by an ancestor's prediction, just now
                continue
            if node.done and node in may_conclude:
                conclude(prediction)
            elif speculator and node.only_drafts:
                speculator.draft(prediction, runner.drafter.maps(node.loop))
        for node in leaving:
            node.left = node.done
        return count, is_final

    def _leaving(self) -> list[Node]:
        """The nodes that have left the loop, and all of whose ancestors have: a coda needs their final entries."""
        nodes = []
        for sequence in self.running:
            line = list(takewhile(lambda node: node.done or node.may_leave, sequence.certain))
            for node in line:  # which grows: only generated tokens have children, and one of those is certain at a time
                line += [child for child in node.children.values() if child.done or child.may_leave]
            nodes += [node for node in line if not node.left]
        return nodes

    def _commit(self, sequence: Sequence) -> bool:
        """Commit the certain tokens that have left the model. A right guess becomes certain; the others go."""
        certain, request, before = sequence.certain, sequence.request, len(sequence.output)
        while certain and certain[0].left:
            node = certain.popleft()
            sequence.cache.commit(node)
            sequence.depths.append(node.loop)
            if self.fitter is not None:
                self.fitter.keep(node)
            node.committed, node.parent, sequence.last_committed = True, None, node
            if node.error:
                sequence.error = node.error
                self.finish(sequence, "error")
                return True
            if not node.predicts_new and node.next and node.position >= request.first_read:
                sequence.scored.append(node.next)
            if not request.max_tokens and node.position == sequence.last_position:
                self.finish(sequence, "length")
                break
            if not node.predicts_new:
                continue
            assert node.next
            if node.in_prompt and self._reuses and request.max_tokens > 1:
                self.prefixes.keep(sequence, self._unreserved)
            sequence.output.append(node.next)
            sequence.tokens.append(node.next.id)
            if self.speculator:
                self.speculator.learn(node, node.next.id)
                self.runner.drafter.saw(node.next.id)
            if node.next.id in request.stop_ids or node.position == sequence.last_position:
                self.finish(sequence, "stop" if node.next.id in request.stop_ids else "length")
                break
            sequence.newest = node.children.pop(node.next.id, None) or Node(sequence, node.next.id, node)
            sequence.guess_room += sequence.newest.state is not None
            certain.append(sequence.newest)
        if len(sequence.output) == before and not sequence.finish_reason:
            return False
        elapsed, stats = perf_counter() - sequence.clock, sequence.stats
        stats.prefill_seconds = stats.prefill_seconds or elapsed
        stats.decode_seconds = elapsed - stats.prefill_seconds
        return True
