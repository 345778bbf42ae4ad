"""What drafters that run a second model share: sampling as the target would, and knowing when that pays.

A second model samples with the target's own noise, so where the two agree on the odds, they agree on the token. Its
keys and values lie in the target's cache, so they are accepted, dropped and kept as a prefix along with the target's.
"""

import math
from bisect import bisect
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import NamedTuple

from looplm.engine.node import Node
from looplm.engine.programs import Readout
from looplm.engine.speculation.costs import Cost
from looplm.engine.speculation.drafter import Drafter
from looplm.engine.speculation.odds import Offer, odds_of
from looplm.engine.speculation.tree import Tree
from looplm.engine.steering import steer_rows
from looplm.ops.backend import Array

_USUAL_RATES = (0.6, 0.17, 0.07, 0.04)  # how often a drafter's first four tokens are right, until that is known
_MARGINS = (0.3, 0.7, 1.5, 3)  # between sampling scores; a guess's odds are kept for each band
_COLD_RUNS = 3  # which touch memory for the first time, and say nothing of later ones
_TRIAL_RUNS = 8  # that it gets, whether or not they seem to pay
_PROBE_SHARE = 0.01  # of the time, that may be lost to a drafter that does not pay, in case it has begun to


class Candidates(NamedTuple):
    """A second model's choice of the next token, and its runners-up."""

    tokens: list[int]
    scores: list[float]
    hint: Hashable = None  # whatever else tells good guesses from bad ones


class SecondModelDrafter(Drafter):
    def __init__(self, tree: Tree, readout: Readout) -> None:
        super().__init__(tree)
        self.cost = Cost()  # of `candidates`
        self._readout = readout
        self._last_ran = 0.0  # by the tree's clock
        self._runs = 0

    def candidates(self, nodes: list[Node]) -> list[Candidates]:
        raise NotImplementedError

    def draft(self, nodes: list[Node]) -> None:
        """Add a level to the tree, below each of at most HEAD_ROWS nodes."""
        with self.timing(self.cost, len(nodes)):
            for node, candidates in zip(nodes, self.candidates(nodes), strict=True):
                self._offer(node, candidates)

    def sample(self, nodes: list[Node], logits: Array) -> list[Candidates]:
        """`logits` is the output of the readout's head, and is steered in place."""
        if any(node.sequence.request.steering for node in nodes):
            steer_rows(nodes, logits, self._readout.head.backend)
        tokens, scores, _ = self._readout.sample(nodes)
        return list(map(Candidates, tokens, scores, strict=True))

    def can_draft(self, node: Node) -> bool:
        return node.sequence.may_guess and node.position < node.sequence.last_position

    def rates(self, node: Node) -> list[float]:
        """How often its tokens of each rank were right lately."""
        return [self.tree.rates.estimate(_kind(node, rank), usual) for rank, usual in enumerate(_USUAL_RATES)]

    def gain(self, node: Node, levels: int = 1) -> float:
        """The seconds that so many levels below a node are expected to save, beyond what free guesses do."""
        odds = odds_of(node)
        proposed = odds.proposed or {}
        free = [odds_of(child).chance for token, child in node.children.items() if token not in proposed]
        reach = odds.reach * (1 - max(free, default=0))
        rates = self.rates(node)
        total = 0.0
        for _ in range(min(levels, node.sequence.last_position - node.position)):
            total += sum(self.tree.worth(reach * rate) for rate in rates)
            reach *= rates[0]
        return total

    def paying(self, gains: dict[Node, float], cost: Cost, rows_each: int = 1) -> list[Node]:
        """Those nodes, the best first, that together earn the cost of a run. Now and then the best, even if none do."""
        each = rows_each * cost.per_row
        ranked = sorted(gains, key=lambda node: (gains[node], odds_of(node).reach), reverse=True)
        chosen = [node for node in ranked if gains[node] > each]
        if sum(gains[node] - each for node in chosen) > cost.fixed:
            return chosen
        if not ranked:
            return []
        loss = cost.fixed + each - gains[ranked[0]]
        is_due = self._runs < _TRIAL_RUNS or _PROBE_SHARE * (self.tree.clock - self._last_ran) > loss
        return ranked[:1] if is_due else []

    @contextmanager
    def timing(self, cost: Cost | None, rows: int) -> Iterator[None]:
        began = perf_counter()
        yield
        self._last_ran = self.tree.clock
        self._runs += 1
        if cost and self._runs > _COLD_RUNS:
            cost.observe(rows, perf_counter() - began)
            self.tree.spend(cost.fixed + cost.per_row * rows)

    def _offer(self, node: Node, candidates: Candidates) -> None:
        tokens, scores, hint = candidates
        odds = odds_of(node)
        odds.proposed = {}
        if tokens[0] < 0:  # its logits are not finite
            return
        weights = [math.exp(score - scores[0]) for score in scores]
        share = sum(_USUAL_RATES) / sum(weights)
        for rank, rate in enumerate(self.rates(node)):
            token = tokens[rank]
            odds.offers.append(Offer(_kind(node, rank), token))
            if token >= 0:
                margin = scores[0] - scores[max(1, rank)]  # the first token's lead, or another's lag
                band = bisect(_MARGINS, margin)
                prior = min(0.98, share * weights[rank] * rate / _USUAL_RATES[rank])
                odds.proposed[token] = self.tree.offer(node, token, (*_kind(node, rank), band, hint), prior)


def _kind(node: Node, rank: int) -> tuple[str, bool, int]:
    is_greedy = node.sequence.request.rule[0] == 0
    return "second model", is_greedy, rank
