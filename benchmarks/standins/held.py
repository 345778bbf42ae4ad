"""Scores a second model's guesses against an answer that is already known, and can hold them to given rates.

A held drafter does all its work, and only the outcome is replaced. That depends on the position alone, so drafting
again mends nothing. Its scores are the same for every guess, so they tell the engine nothing of which are right.
"""

import math
from bisect import bisect
from collections.abc import Sequence
from random import Random

from looplm import LLM
from looplm.engine.node import Node
from looplm.engine.speculation.second_model import Candidates

_SCORES = [math.log(chance) for chance in (0.62, 0.18, 0.08, 0.04, 0.02, 0.01, 0.005)]
_NOWHERE = len(_SCORES)  # as a rank
_SCORED_RANKS = 3


class Guesses:
    def __init__(self, llm: LLM, prompt: list[int], answer: list[int]) -> None:
        """From now on the LLM may only write `answer`, after `prompt`."""
        self._text = prompt + answer
        self._positions = range(len(prompt) + 1, len(self._text))  # that are guessed; the prompt gives the first token
        self._vocab_size = llm.spec.vocab_size
        self._held_ranks: dict[int, int] = {}  # of the right token, by its position
        self._seen_ranks: dict[int, int] = {}
        drafter = llm.engine.scheduler.speculator.second_model
        self._own_candidates = drafter.candidates
        drafter.candidates = self._candidates

    def hold(self, rates: Sequence[float], seed: int) -> None:
        """`rates` are the shares of tokens among the best one, two, ... guesses. The answer has just those shares."""
        count = len(self._positions)
        ranks = [bisect(rates, (index + 0.5) / count) for index in range(count)]
        Random(seed).shuffle(ranks)
        for position, rank in zip(self._positions, ranks, strict=True):
            self._held_ranks[position] = rank if rank < len(rates) else _NOWHERE

    def acceptance(self) -> list[float]:
        """Among the best one, two and three guesses, at the positions that the drafter was asked for."""
        ranks = self._seen_ranks.values()
        return [sum(rank <= top for rank in ranks) / len(ranks) for top in range(_SCORED_RANKS) if ranks]

    def share_drafted(self) -> float:
        """The engine runs a drafter only where it expects that to pay."""
        return len(self._seen_ranks) / len(self._positions)

    def _candidates(self, nodes: list[Node]) -> list[Candidates]:
        return list(map(self._for_node, nodes, self._own_candidates(nodes), strict=True))

    def _for_node(self, node: Node, candidates: Candidates) -> Candidates:
        if self._held_ranks:
            candidates = candidates._replace(scores=_SCORES)
        if any(guess.token != self._text[guess.position] for guess in node.guessed_line()):
            return candidates
        position = node.position + 1
        right = self._text[position]
        tokens = candidates.tokens
        if position in self._held_ranks:
            tokens = [(token + 1) % self._vocab_size if token == right else token for token in tokens]
            tokens.insert(self._held_ranks[position], right)
            tokens.pop()
        self._seen_ranks[position] = tokens.index(right) if right in tokens else _NOWHERE
        return candidates._replace(tokens=tokens)
