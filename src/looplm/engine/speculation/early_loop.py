"""Drafts from the model itself: what a token would predict if it left the loop now is a guess at what it will.

The same prediction reviews the guesses that are already there, so a wrong one seldom runs a second loop.
"""

import math
from bisect import bisect

from looplm.engine.node import Node
from looplm.engine.speculation.drafter import Drafter
from looplm.engine.speculation.odds import Kind, Offer, odds_of

_MARGINS = (0.05, 0.12, 0.25, 0.5, 1, 2)  # between sampling scores; a draft's odds are kept for each band
_SUPPORTS = (0.01, 0.4)  # likewise, of the chance that a second model gave the token
_UNSUPPORTED = 0.05  # what stands for that chance if it gave none
_PROBE_EVERY = 32  # tokens; such a token drafts after every loop, so that a loop that was given up can come back


class EarlyLoopDrafter(Drafter):
    trust = 0.95  # that the right token is among a draft's, until the rates are known

    def sharpness(self, loop: int) -> float:
        """How much a lead in score counts, until the rates are known."""
        return 3 * loop

    def reads(self, node: Node) -> bool:
        return True

    def reading_chance(self, node: Node) -> float:
        unguessed = 1 - max([odds_of(child).chance for child in node.children.values()], default=0)
        return odds_of(node).reach * unguessed * self.tree.rates.estimate(_mending(node), 0.5)

    def reading_gain(self, node: Node) -> float:
        odds = odds_of(node)
        if node.position % _PROBE_EVERY == 0 and odds.reach > 0.5:
            return math.inf
        # The longer a wrong guess has stood unread, the longer it is likely to stand.
        passes = min(max(1, (node.loop - odds.read_at) / 2), node.sequence.request.loops - node.loop)
        return self.reading_chance(node) * passes * self.tree.saving

    def on_prediction(self, node: Node, tokens: list[int], scores: list[float]) -> None:
        if tokens[0] < 0:
            return
        earlier = {token: odds_of(child).chance for token, child in node.children.items()}
        favourite = max(earlier, key=lambda token: earlier[token], default=None)
        odds = odds_of(node)
        odds.offers.append(Offer(_mending(node), tokens[0], favourite))
        odds.read_at = node.loop
        for child in node.children.values():
            odds_of(child).chance = 0
        covered = self._offer(node, tokens, scores)
        for token, chance in earlier.items():
            child_odds = odds_of(node.children[token])
            child_odds.chance = max(child_odds.chance, chance * (1 - covered))

    def _offer(self, node: Node, tokens: list[int], scores: list[float]) -> float:
        """Returns the chance that one of the tokens is right."""
        proposed = odds_of(node).proposed
        sharpness = self.sharpness(node.loop)
        weights = [math.exp(sharpness * (score - scores[0])) for score in scores]
        if proposed:  # two opinions, taken to be independent
            weights = [w * (_UNSUPPORTED + proposed.get(token, 0)) for token, w in zip(tokens, weights, strict=True)]
        share = self.trust / sum(weights)
        loops = node.sequence.request.loops
        covered = 0.0
        for rank, token in enumerate(tokens):
            if token >= 0:
                band = bisect(_MARGINS, scores[0] - scores[rank or 1])
                support = bisect(_SUPPORTS, proposed.get(token, 0)) if proposed else None
                kind = "draft", node.loop, loops, rank, band, support
                covered += self.tree.offer(node, token, kind, share * weights[rank])
        return covered


def _mending(node: Node) -> Kind:
    """The kind of event "the draft after this loop is right, where the best guess so far was not"."""
    return "mend", node.loop, node.sequence.request.loops
