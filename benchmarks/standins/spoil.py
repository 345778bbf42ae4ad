"""Measures how often early loops agree with the last, and lowers that with noise on the drafts' logits."""

from collections import defaultdict

import numpy as np

from looplm import LLM
from looplm.engine.node import Progress
from looplm.ops.reference import gumbel

# The share of the first loop's misses that later loops still miss. With 0.60 it gives 0.81 and 0.94, which is how a
# small Ouro agrees with itself before it is trained to.
STILL_MISSED = (1, 0.475, 0.15)


class Drafts:
    """Every early loop's logits along one sampled text. Tokens do not depend on drafts, so a rerun writes the same."""

    def __init__(self, llm: LLM, prompt: list[int], options: dict) -> None:
        head = llm.engine.predictor.head
        speculator = llm.engine.scheduler.speculator
        logits_of = head.logits
        seen = []

        def recording(nodes, x):
            logits = logits_of(nodes, x)
            rows = zip(nodes, logits, strict=True)
            seen.extend((node, node.loop, row.copy()) for node, row in rows if node.only_drafts)
            return logits

        head.logits = recording
        speculator.worth_reading = lambda nodes, _head_is_read: [node for node in nodes if node.only_drafts]
        speculator.fitted_map.fitter = None  # these are the loops' own drafts
        llm.generate([prompt], **options)
        self._vocab = llm.spec.vocab_size
        self._temperature = options["temperature"]
        self._noise = np.random.default_rng(0).standard_normal(2 * self._vocab, np.float32)
        self._by_loop = defaultdict(list)
        for node, loop, logits in seen:
            if node.progress is Progress.COMMITTED:
                scores = logits + self._temperature * gumbel(node.sequence.key(node.position + 1), self._vocab).numpy()
                self._by_loop[loop].append((node.position, scores, node.next.id))

    def _noise_at(self, position: int, loop: int) -> np.ndarray:
        start = (7919 * position + 104729 * loop) % self._vocab
        return self._noise[start : start + self._vocab]

    def agreement(self, loop: int, strength: float = 0.0) -> float:
        hits = []
        for position, scores, right in self._by_loop[loop]:
            noisy = scores + strength * self._noise_at(position, loop)
            hits.append(noisy.argmax() == right)
        return float(np.mean(hits))

    def agreements(self, strengths: dict[int, float] | None = None) -> list[float]:
        return [self.agreement(loop, strengths[loop] if strengths else 0) for loop in sorted(self._by_loop)]

    def strengths(self, first: float) -> dict[int, float]:
        """For each loop, the least noise that brings it down to its rate when the first loop's is `first`."""
        found = {}
        for loop in self._by_loop:
            rate = 1 - (1 - first) * STILL_MISSED[min(loop, len(STILL_MISSED)) - 1]
            low = 0.0
            high = 16.0
            for _ in range(10):
                middle = (low + high) / 2
                if self.agreement(loop, middle) > rate:
                    low = middle
                else:
                    high = middle
            found[loop] = high
        return found

    def spoil(self, llm: LLM, strengths: dict[int, float]) -> None:
        logits_of = llm.engine.predictor.head.logits

        def noisy(nodes, x):
            logits = logits_of(nodes, x)
            for node, row in zip(nodes, logits, strict=True):
                if node.only_drafts:
                    row += strengths[node.loop] * self._noise_at(node.position, node.loop)
            return logits

        llm.engine.predictor.head.logits = noisy
