"""Decides what each pass runs, and commits what has come of it. It computes nothing of the model.

A pass holds the next loop of every sequence's newest token, then guesses if they would pay, then a chunk of prompts.
Prompts share their chunk, the shortest first. Where nothing has to be decided between loops, a batch runs several.
A prompt that attends both ways is never cut, so it may make a batch larger than a pass.
"""

import math
from collections.abc import Callable
from operator import attrgetter
from time import perf_counter

from looplm.engine.admission import Admission
from looplm.engine.batch import Batch
from looplm.engine.node import Node, Progress
from looplm.engine.sequence import Sequence
from looplm.engine.speculation import Speculator
from looplm.spec import ModelSpec

_MOST_PASSES = 8  # in one step, since a new request waits for the step to end


class Scheduler:
    def __init__(self, spec: ModelSpec, admission: Admission, chunk: int, most_rows: int) -> None:
        """A pass has `most_rows` at most, of which `chunk` read prompts."""
        self.admission = admission
        self.speculator: Speculator | None = None
        self.on_visits: Callable[[Node], None] | None = None  # for each committed node that has exposed visits
        self._chunk = chunk
        self._most_rows = most_rows
        self._both_ways = spec.prefix_lm
        self._loops_at_once = spec.carry.from_previous_position
        self._decides_each_loop = self._loops_at_once or spec.halting.reads_logits or spec.shape.order != "cycle"

    def schedule(self) -> Batch:
        generating: list[Node] = []
        reading: list[Sequence] = []
        for sequence in self.admission.running:
            certain = sequence.certain
            if certain and certain[0].predicts_new and not certain[0].in_prompt:
                generating.append(certain[0])
            else:
                reading.append(sequence)
        prompts = self._prompt_nodes(reading, self._most_rows - len(generating)) if reading else []

        speculator = self.speculator
        speculates = speculator is not None and speculator.can_pay(len(generating) + len(prompts))
        if speculator and speculates:
            generating = speculator.pick(generating, len(prompts))
        nodes = generating + prompts
        if self._loops_at_once:
            batch = self._diagonal(nodes)
        else:
            batch = Batch(nodes, [node.loop for node in nodes], 1 if speculates else self._passes(nodes))
        batch.has_prompts = bool(prompts)
        batch.speculates = speculates
        _count_rows(batch)
        return batch

    def _prompt_nodes(self, reading: list[Sequence], rows: int) -> list[Node]:
        """The known tokens that run in this pass. `reading` is in the order in which the sequences started."""
        in_flight = sum(node.progress < Progress.EXITED for sequence in reading for node in sequence.certain)
        room = min(rows, self._chunk if self._chunk > 1 else rows) - in_flight
        # The oldest always gets a part, or a stream of short prompts could hold it up for ever.
        room -= self._start_tokens(reading[0], min(room, max(1, self._chunk // 4) - len(reading[0].certain)))
        for sequence in sorted(reading, key=_tokens_to_start) if room > 0 else ():
            room -= self._start_tokens(sequence, room)
            if room <= 0:
                break
        nodes: list[Node] = []
        for sequence in reading:
            looping = [node for node in sequence.certain if node.progress < Progress.EXITED]
            if not self._both_ways:
                looping = looping[: rows - len(nodes)]
            # Neighbours at one loop share their reading of the cache.
            nodes += sorted(looping, key=attrgetter("loop"))
        return nodes

    def _start_tokens(self, sequence: Sequence, most: int) -> int:
        """Put up to `most` of its known tokens in flight, or more if they attend both ways. Returns how many."""
        certain = sequence.certain
        newest = certain[-1] if certain else sequence.last_committed
        first = newest.position + 1 if newest else 0
        if first < sequence.prompt_end:
            end = min(sequence.prompt_end, sequence.last_position + 1, first + self._chunk - len(certain))
        elif certain and certain[0].in_prompt:
            return 0
        else:  # a pre-empted answer is run as it was generated, with a slot to each token as a guess would have
            end = min(len(sequence.tokens), first + 1 + sequence.guess_room - len(certain))
        if len(sequence.depths) < sequence.kept_at:
            end = min(end, sequence.kept_at)
        end = min(end, first + most)
        if first < end < sequence.both_ways_end:
            end = sequence.both_ways_end
        for position in range(first, end):
            newest = Node(sequence, sequence.tokens[position], position, newest)
            certain.append(newest)
        return max(0, end - first)

    def _diagonal(self, nodes: list[Node]) -> Batch:
        """Where a loop continues the previous position, a token runs every loop that its parent has got ready for."""
        batch = Batch([], [])
        for node in sorted(nodes, key=lambda node: (node.in_prompt, id(node.sequence), node.position)):
            end = node.sequence.request.loops
            if node.parent:
                end = min(end, node.parent.loop + 1)
            end = min(end, node.loop + self._most_rows - len(batch.nodes))
            batch.nodes += [node] * (end - node.loop)
            batch.loops += range(node.loop, end)
        return batch

    def _passes(self, nodes: list[Node]) -> int:
        """How many loops all of them can run before any may leave, or has to be read."""
        if self._decides_each_loop or len(nodes) > self._most_rows:
            return 1
        passes = _MOST_PASSES
        for node in nodes:
            sequence = node.sequence
            if sequence.request.cutoff < math.inf or (sequence.tap and sequence.tap.logit_loops):
                return 1
            if sequence.request.loops - node.loop < passes:
                passes = sequence.request.loops - node.loop
        return passes

    def commit(self, sequences: list[Sequence]) -> list[Sequence]:
        """Commit their certain tokens that have finished. Returns the sequences that gained tokens or ended."""
        now = perf_counter()
        changed = []
        for sequence in sequences:
            before = len(sequence.output)
            certain = sequence.certain
            while certain and certain[0].progress is Progress.FINISHED and not sequence.finish_reason:
                self._commit_node(sequence, certain.popleft())
            if sequence.finish_reason:
                self.admission.remove(sequence)
            elif len(sequence.output) == before:
                continue
            assert sequence.started_at is not None
            stats = sequence.stats
            stats.prefill_seconds = stats.prefill_seconds or now - sequence.started_at
            stats.decode_seconds = now - sequence.started_at - stats.prefill_seconds
            changed.append(sequence)
        return changed

    def _commit_node(self, sequence: Sequence, node: Node) -> None:
        sequence.cache.commit(node)
        sequence.depths.append(node.loop)
        sequence.last_committed = node
        node.progress = Progress.COMMITTED
        node.parent = None
        if sequence.tap and node.states:
            sequence.tap.on_states(node.position, node.states)
        if node.visits and self.on_visits:
            self.on_visits(node)
        if node.error:
            sequence.error = node.error
            sequence.finish_reason = "error"
            return
        self.admission.on_commit(sequence)
        if node.predicts_new and sequence.request.max_tokens:
            self._append(sequence, node)
        else:
            if node.next and not node.predicts_new and node.position >= sequence.read_from:
                sequence.scored.append(node.next)
            if node.position == sequence.last_position:
                sequence.finish_reason = "length"

    def _append(self, sequence: Sequence, node: Node) -> None:
        """Take the token that a node predicts. If it was guessed, that guess becomes certain."""
        token = node.next
        assert token
        if node.in_prompt and sequence.request.max_tokens > 1:
            self.admission.keep_prefix(sequence)
        if node.mask:
            sequence.constraint = node.mask.constraint
        sequence.output.append(token)
        sequence.tokens.append(token.id)
        if node.odds and self.speculator:
            self.speculator.learn(node, token.id)
        sequence.finish_reason = sequence.end_reason
        if sequence.finish_reason:
            return
        child = node.children.pop(token.id, None)
        if child:
            sequence.cache.accept(child)
            child.is_guess = False
            sequence.guess_room += child.progress is not Progress.NEW
        sequence.certain.append(child or Node(sequence, token.id, node.position + 1, node))


def _tokens_to_start(sequence: Sequence) -> int:
    return len(sequence.tokens) - len(sequence.depths) - len(sequence.certain)


def _count_rows(batch: Batch) -> None:
    """A sequence's rows are neighbours."""
    previous = None
    for node in batch.nodes:
        if node.predicts_new and not node.in_prompt:
            stats = node.sequence.stats
            stats.rows += batch.passes
            if stats is not previous:
                stats.passes += batch.passes
                previous = stats
