"""Scores given text with the engine, reading shallower depths on the way to the deepest where the design allows."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from looplm.engine.verdict import log_total
from looplm.util.errors import LooplmError
lazy from looplm.engine import sequence
lazy from looplm.llm import LLM

type Prompt = tuple[list[int], int]  # tokens, and the first of them to score
type _Early = dict[tuple["sequence.Sequence", int, int], tuple[float, bool, int]]  # by (sequence, position, depth)


class Scores(NamedTuple):
    """Each has an entry for each token."""

    logprobs: np.ndarray
    likeliest: np.ndarray
    loops: np.ndarray


class Scorer:
    def __init__(self, llm: LLM, depths: Sequence[int], **options: Any) -> None:
        """The same prompts will be asked for at each of `depths`. `options` are for `generate`."""
        self._llm, self._options = llm, options | {"max_tokens": 0, "prompt_logprobs": 1}
        spec, runner = llm.spec, llm.engine.runner
        # A coda and a modulo cache hold one depth's entries, and the other designs never rest between loops.
        own = (
            spec.shape.coda or spec.kv.kind == "modulo" or not runner.core or runner.loops_at_once or runner.logit_rule
        )
        self._shared = [] if own else sorted(set(depths))
        self._ready: dict[tuple[bytes, int], list[Scores]] = {}
        self.seconds: dict[int, float] = defaultdict(float)  # that each depth would take alone

    def at(self, depth: int, prompts: list[Prompt]) -> list[Scores]:
        key = hashlib.sha256(repr(prompts).encode()).digest()
        if (key, depth) not in self._ready:
            depths = self._shared if depth in self._shared else [depth]
            self._ready |= {(key, each): scores for each, scores in self._score(prompts, depths).items()}
        return self._ready.pop((key, depth))

    def _score(self, prompts: list[Prompt], depths: list[int]) -> dict[int, list[Scores]]:
        start, llm, (*shallower, deepest) = perf_counter(), self._llm, depths
        transcripts = [llm.prepare(ids, score_from=first, loops=deepest, **self._options) for ids, first in prompts]
        sequences = [transcript.sequence for transcript in transcripts]
        early: _Early = {}
        if not shallower:
            llm.complete(transcripts)
        reading = self._run(sequences, shallower, early) if shallower else 0.0
        scores = {depth: [_scores(each, depth, early) for each in sequences] for depth in depths}
        # Rows of all depths share the engine's passes, so a depth gets the share of their time that its loops are.
        head = reading / max(1, len(shallower))
        looping = max(0.0, perf_counter() - start - reading - head)
        loops = {depth: sum(int(each.loops.sum()) for each in scores[depth]) for depth in depths}
        for depth in depths:
            self.seconds[depth] += head + looping * loops[depth] / loops[deepest]
        return scores

    def _run(self, sequences: list[sequence.Sequence], depths: list[int], early: _Early) -> float:
        """Fills `early` between the engine's steps, and returns the seconds that this took."""
        engine, seconds = self._llm.engine, 0.0
        for each in sequences:
            engine.add(each)
        while engine.waiting or engine.running:
            engine.step()
            start = perf_counter()
            resting = [
                node
                for each in engine.running
                for node in each.certain
                if not node.done and node.loop in depths and (each, node.position, node.loop) not in early
            ]
            for nodes, logits in engine.runner.read_logits(resting):
                logits -= logits.max(1, keepdims=True)
                own = logits[range(len(nodes)), [node.sequence.request.prompt[node.position + 1] for node in nodes]]
                logprobs = own - np.array([log_total(row) for row in logits])
                for node, logprob, likeliest in zip(nodes, logprobs.tolist(), (own == 0).tolist(), strict=True):
                    early[node.sequence, node.position, node.loop] = logprob, likeliest, node.loop
            seconds += perf_counter() - start
        if errors := [each.error for each in sequences if each.error]:
            raise LooplmError(errors[0])
        return seconds


def _scores(scored: sequence.Sequence, depth: int, early: _Early) -> Scores:
    rows = []
    for position, token in enumerate(scored.scored, scored.request.first_read):
        logprobs = list((token.logprobs or {}).values())  # its own, then the likeliest token's
        final = logprobs[0], logprobs[0] == max(logprobs), token.loops
        rows.append(final if token.loops <= depth else early[scored, position, depth])
    return Scores(*map(np.array, zip(*rows, strict=True)))
