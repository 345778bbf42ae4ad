"""The policy that fills a pass with guesses.

Guesses form a tree below a sequence's newest certain token. Each runs the same loops, with the same noise, as it would
if it were certain, so which guesses are made can change only the time. A right guess saves the fixed part of a pass,
and a wrong one wastes a row: both are measured, and a guess runs when it is likely enough to pay.

At a long context, reading one loop's cache costs about as much as the weights, and the rows of a sequence that are at
that loop share the read. So tokens wait for one another after their first loop, and go through the others together.
"""

import heapq
import math
from bisect import bisect
from weakref import WeakKeyDictionary

from looplm.engine.costs import Cost, Rates
from looplm.engine.ngrams import LONGEST_MATCH, NgramIndex
from looplm.engine.runner import Prediction
from looplm.engine.sequence import Node, Sequence

MAX_ROWS = 48  # a pass with this many has no room for guesses
_MARGINS = (0.05, 0.12, 0.25, 0.5, 1, 2)  # between sampling scores; a draft's odds are kept for each band
_PROBE_EVERY = 32  # tokens; such a token drafts after every loop, so that a loop that was given up can come back
_SHORTEST_PASS = 1.5e-4  # seconds; choosing guesses takes a fifth of that, which a shorter pass cannot win back
_LONG = 0.05  # a context at which one loop's cache is this share of the weights, or more
_MOST_WAITING = 6  # tokens


def guess_limit(loops: int) -> int:
    """How many of a sequence's guesses may hold cache slots at once."""
    return min(MAX_ROWS, 12 + 2 * loops)


class Speculator:
    def __init__(self, cache_share: float) -> None:
        """`cache_share` is the bytes that one loop keeps of a token, over the bytes of the looped weights."""
        self.cache_share = cache_share
        self.pass_cost, self.read_cost, self.rates = Cost(), Cost(), Rates()
        self.draft_cost = Cost()  # of a read for drafts alone, which may need only a shortlist
        self.uses_ngrams = True
        self._indexes: WeakKeyDictionary[Sequence, NgramIndex] = WeakKeyDictionary()
        self._saving = 0.0  # seconds that one sequence gains from a pass less
        self._bar = 0.5  # the least chance at which a guess pays

    @property
    def can_pay(self) -> bool:
        return not 0 < self.pass_cost.fixed < _SHORTEST_PASS

    def forget_drafts(self) -> None:
        """Call it when the drafter has changed."""
        self.rates = Rates()

    def reading(self, nodes: list[Node]) -> float:
        """The bytes that a pass reads, in units of the weights'."""
        contexts = {(node.sequence, node.loop): node.position for node in nodes}
        return 1 + self.cache_share * sum(contexts.values())

    def pick(self, certain: list[Node], room: int) -> list[Node]:
        """What to run in this pass, parents first: guesses below `certain`, and those of them that should not wait."""
        nodes = certain + self._guesses(certain, room)
        lines: dict[Sequence, list[Node]] = {}
        for node in nodes:
            if node.loop < 2 and self.cache_share * node.position * len(certain) > _LONG:
                lines.setdefault(node.sequence, []).append(node)
        waiting = {node for line in lines.values() if self._should_wait(line) for node in line if node.loop}
        return [node for node in nodes if node not in waiting]

    def _should_wait(self, line: list[Node]) -> bool:
        """For a sequence's nodes before their first and second loops, the likeliest first.

        With n tokens together, each pays 1/n of the later loops' reads, and a wrong one is found n/2 passes later.
        """
        starting, waiting = (next((node for node in line if node.loop == loop), None) for loop in (0, 1))
        if not starting or not waiting or not 0 < (count := starting.position - waiting.position) < _MOST_WAITING:
            return False
        loops, read = waiting.sequence.request.loops, self._read_seconds(waiting)
        first_loop = self._saving + read + loops * self.pass_cost.per_row
        return (count + 1) * (1 - starting.reach / waiting.reach) / 2 * first_loop < (loops - 1) * read

    def _read_seconds(self, node: Node) -> float:
        return self.pass_cost.fixed * self.cache_share * node.position

    def _guesses(self, certain: list[Node], room: int) -> list[Node]:
        self._saving = self.pass_cost.fixed / max(1, len(certain))
        price = self.pass_cost.per_row + self.read_cost.per_row
        self._bar = bar = price / (price + self._saving) if price else 0.5
        picked: list[Node] = []
        frontier: list[tuple[float, int, Node]] = []

        def offer_children(node: Node) -> None:
            if node.state is None:
                self._copy(node)
            for child in node.children.values():
                child.reach = node.reach * child.chance
                if child.reach > bar:
                    heapq.heappush(frontier, (-child.reach, id(child), child))

        being_read = {(node.sequence, node.loop) for node in certain}
        for node in certain:
            node.reach = 1.0
            offer_children(node)
        while frontier and len(picked) < room:
            node = heapq.heappop(frontier)[2]
            if not node.done and (node.sequence, node.loop) not in being_read:
                dearer = price + self._read_seconds(node)
                if node.reach * (dearer + self._saving) < dearer:
                    continue
            if node.state is None:
                if not node.sequence.guess_room:
                    continue
                node.sequence.guess_room -= 1
            if not node.done:
                picked.append(node)
                being_read.add((node.sequence, node.loop))
            offer_children(node)
        return picked

    def _copy(self, node: Node) -> None:
        """Guess that the text goes on as it did the last time that it ended like this."""
        sequence = node.sequence
        if not self.uses_ngrams:
            return
        if sequence not in self._indexes:
            self._indexes[sequence] = NgramIndex(sequence.tokens)
        node.match = self._indexes[sequence].match(node)
        if node.match:
            position, length = node.match
            kind = "copy", sequence.request.rule[0] == 0, length if length < 5 else 5 + length * 2 // LONGEST_MATCH
            self._guess(node, sequence.tokens[position], kind, length**2 / (length**2 + 20))

    def _guess(self, node: Node, token: int, kind: tuple[object, ...], prior: float) -> float:
        chance, sequence = self.rates.estimate(kind, prior), node.sequence
        node.evidence.append((kind, token, None))
        could_run = chance > self._bar / 2 or token in node.children
        if could_run and node.position < sequence.last_position and token not in sequence.request.stop_ids:
            if token not in node.children:
                node.children[token] = Node(sequence, token, node)
            node.children[token].chance = max(node.children[token].chance, chance)
        return chance

    def drafters(self, nodes: list[Node], head_is_read: bool) -> list[Node]:
        """Those of `nodes`, still in the loop, whose prediction is worth reading now."""
        chosen, profit = [], 0.0 if head_is_read else -(self.draft_cost.fixed or self.read_cost.fixed)
        for node in nodes:
            if node.position == node.sequence.last_position:
                continue
            unguessed = 1 - max((child.chance for child in node.children.values()), default=0)
            # The longer a wrong guess has stood unread, the longer it is likely to stand.
            passes = min(max(1, (node.loop - node.read_at) / 2), node.sequence.request.loops - node.loop)
            gain = node.reach * unguessed * self.rates.estimate(_mending(node), 0.5) * passes * self._saving
            if node.position % _PROBE_EVERY == 0 and node.reach > 0.5:
                gain = math.inf
            if gain >= self.read_cost.per_row:
                chosen.append(node)
                profit += gain - self.read_cost.per_row
        return chosen if profit >= 0 else []

    def draft(self, prediction: Prediction, is_mapped: bool) -> None:
        """Make guesses of an early loop's choice and its runners-up."""
        node, tokens, scores, _ = prediction
        if tokens[0] < 0:
            return
        favourite = max(node.children.values(), key=lambda child: child.chance, default=None)
        node.evidence.append((_mending(node), tokens[0], favourite.token if favourite else None))
        earlier = {child: child.chance for child in node.children.values()}
        for child in earlier:
            child.chance = 0
        # Until its odds are known, a draft is trusted more from a deeper loop, and less from a fitted map.
        sharpness, trust = (0.5, 0.8) if is_mapped else (3 * node.loop, 0.95)
        odds = [math.exp(sharpness * (score - scores[0])) for score in scores]
        covered, share = 0.0, trust / sum(odds)
        for rank, token in enumerate(tokens):
            if token >= 0:
                band = bisect(_MARGINS, scores[0] - scores[max(rank, 1)])
                kind = "draft", node.loop, node.sequence.request.loops, rank, band
                covered += self._guess(node, token, kind, share * odds[rank])
        for child, chance in earlier.items():
            child.chance = max(child.chance, chance * (1 - covered))
        node.read_at = node.loop

    def learn(self, node: Node, token: int) -> None:
        """Score the guesses of a committed node against the token that it gave."""
        for kind, guessed, unless in node.evidence:
            if token != unless:
                self.rates.observe(kind, guessed == token)


def _mending(node: Node) -> tuple[object, ...]:
    """The kind of event "the draft after this loop is right, where the best guess so far was not"."""
    return "mend", node.loop, node.sequence.request.loops
