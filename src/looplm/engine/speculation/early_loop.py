"""Drafts from the model itself: what a token would predict if it left the loop now is a guess at what it will."""

import math
from bisect import bisect
from collections.abc import Hashable

from looplm.engine.node import Node
from looplm.engine.speculation.odds import Offer, odds_of
from looplm.engine.speculation.tree import Tree

_MARGINS = (0.05, 0.12, 0.25, 0.5, 1, 2)  # between sampling scores; a draft's odds are kept for each band
_PROBE_EVERY = 32  # tokens; such a token drafts after every loop, so that a loop that was given up can come back


class EarlyLoopDrafter:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree

    def worth_reading(self, nodes: list[Node], head_is_read: bool) -> list[Node]:
        """Those of `nodes`, still in the loop, whose prediction is worth reading now."""
        tree = self._tree
        costs = tree.costs
        chosen = []
        profit = 0.0 if head_is_read else -(costs.draft.fixed or costs.read.fixed)
        for node in nodes:
            if node.position == node.sequence.last_position:
                continue
            odds = odds_of(node)
            unguessed = 1 - max([odds_of(child).chance for child in node.children.values()], default=0)
            # The longer a wrong guess has stood unread, the longer it is likely to stand.
            passes = min(max(1, (node.loop - odds.read_at) / 2), node.sequence.request.loops - node.loop)
            gain = odds.reach * unguessed * tree.rates.estimate(_mending(node), 0.5) * passes * tree.saving
            if node.position % _PROBE_EVERY == 0 and odds.reach > 0.5:
                gain = math.inf
            if gain >= costs.read.per_row:
                chosen.append(node)
                profit += gain - costs.read.per_row
        return chosen if profit >= 0 else []

    def draft(self, node: Node, tokens: list[int], scores: list[float], is_mapped: bool) -> None:
        """Offer an early loop's choice and its runners-up."""
        if tokens[0] < 0:
            return
        earlier = {token: odds_of(child).chance for token, child in node.children.items()}
        favourite = max(earlier, key=lambda token: earlier[token], default=None)
        odds = odds_of(node)
        odds.offers.append(Offer(_mending(node), tokens[0], favourite))
        odds.read_at = node.loop
        for child in node.children.values():
            odds_of(child).chance = 0
        # Until its rate is known, a draft is trusted more from a deeper loop, and less from a fitted map.
        sharpness = 0.5 if is_mapped else 3 * node.loop
        trust = 0.8 if is_mapped else 0.95
        weights = [math.exp(sharpness * (score - scores[0])) for score in scores]
        share = trust / sum(weights)
        loops = node.sequence.request.loops
        covered = 0.0
        for rank, token in enumerate(tokens):
            if token >= 0:
                band = bisect(_MARGINS, scores[0] - scores[rank or 1])
                covered += self._tree.offer(node, token, ("draft", node.loop, loops, rank, band), share * weights[rank])
        for token, chance in earlier.items():
            child_odds = odds_of(node.children[token])
            child_odds.chance = max(child_odds.chance, chance * (1 - covered))


def _mending(node: Node) -> Hashable:
    """The kind of event "the draft after this loop is right, where the best guess so far was not"."""
    return "mend", node.loop, node.sequence.request.loops
