"""Scores given text with the engine, reading shallower depths on the way to the deepest where the design allows."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from looplm.engine import Tap
lazy from looplm.engine import log_total
lazy from looplm.llm import LLM
lazy from looplm.llm.results import Result

type Prompt = tuple[list[int], int]  # tokens, and the first of them to score


class Scores(NamedTuple):
    """Each has an entry for each token."""

    logprobs: np.ndarray
    likeliest: np.ndarray
    loops: np.ndarray


class Scorer:
    def __init__(self, llm: LLM, depths: Sequence[int], **options: Any) -> None:
        """The same prompts will be asked for at each of `depths`. `options` are for `generate`."""
        self._llm = llm
        self._options: dict[str, Any] = options | {"max_tokens": 0, "prompt_logprobs": 1}
        shares = llm.engine.reads_early_loops and not options.get("contrast")  # which only the last loop gets
        self._shared = sorted(set(depths)) if shares else []
        self._ready: dict[tuple[bytes, int], list[Scores]] = {}
        self.seconds: dict[int, float] = defaultdict(float)  # that each depth would take alone

    def at(self, depth: int, prompts: list[Prompt]) -> list[Scores]:
        key = hashlib.sha256(repr(prompts).encode()).digest()
        if (key, depth) not in self._ready:
            depths = self._shared if depth in self._shared else [depth]
            self._ready |= {(key, each): scores for each, scores in self._score(prompts, depths).items()}
        return self._ready.pop((key, depth))

    def _score(self, prompts: list[Prompt], depths: list[int]) -> dict[int, list[Scores]]:
        llm = self._llm
        *shallower, deepest = depths
        start = perf_counter()
        read_before = llm.engine.statistics().tap_seconds
        transcripts = [llm.prepare(ids, score_from=first, loops=deepest, **self._options) for ids, first in prompts]
        taps = [_EarlyScores(ids, shallower) for ids, _ in prompts]
        for transcript, tap in zip(transcripts, taps, strict=True):
            transcript.sequence.tap = tap
        results = llm.complete(transcripts)
        scores = {
            depth: [tap.scores(result, depth) for tap, result in zip(taps, results, strict=True)] for depth in depths
        }

        # Rows of all depths share the engine's passes, so a depth gets the share of their time that its loops are.
        reading = llm.engine.statistics().tap_seconds - read_before
        head = reading / max(1, len(shallower))
        looping = max(0.0, perf_counter() - start - reading - head)
        loops = {depth: sum(int(each.loops.sum()) for each in scores[depth]) for depth in depths}
        for depth in depths:
            self.seconds[depth] += head + looping * loops[depth] / loops[deepest]
        return scores


class _EarlyScores(Tap):
    def __init__(self, tokens: list[int], depths: list[int]) -> None:
        self.logit_loops = depths
        self._tokens = tokens
        self._found: dict[tuple[int, int], tuple[float, bool, int]] = {}  # by (position, depth)

    def on_logits(self, position: int, loop: int, logits: np.ndarray) -> None:
        if loop in self.logit_loops:
            shifted = logits - logits.max()
            own = shifted[self._tokens[position + 1]]
            self._found[position, loop] = float(own - log_total(shifted)), bool(own == 0), loop

    def scores(self, result: Result, depth: int) -> Scores:
        """A token that had left the loop by `depth` has its final score."""
        assert result.prompt_logprobs is not None and result.prompt_loops is not None
        first = len(self._tokens) - 1 - len(result.prompt_loops)
        rows = []
        for position, (scored, loops) in enumerate(
            zip(result.prompt_logprobs, result.prompt_loops, strict=True), first
        ):
            logprobs = list(scored.values())  # its own, then the likeliest token's
            final = logprobs[0], logprobs[0] == max(logprobs), loops
            rows.append(final if loops <= depth else self._found[position, depth])
        return Scores(*(np.array(column) for column in zip(*rows, strict=True)))
