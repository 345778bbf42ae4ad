"""The tree of guesses below each sequence's newest certain token, and which of them run.

A right guess saves the fixed part of a pass, or its share of that where a pass gives several tokens. A wrong one wastes
a row. So a guess runs when the chance that it and all its ancestors are right is above a bar, which the measured costs
set.

At a long context, reading one loop's cache costs about as much as the weights, and the rows of a sequence that are at
that loop share the read. So tokens wait for one another after their first loop, and go through the others together.
"""

import heapq
from collections.abc import Callable

from looplm.engine.node import Node, Progress, drop_guess
from looplm.engine.runner import Runner
from looplm.engine.sequence import Sequence
from looplm.engine.speculation.costs import Costs
from looplm.engine.speculation.odds import Kind, Odds, Offer, Rates, odds_of
from looplm.model.layers import Part
from looplm.spec.axes import Kv

MAX_ROWS = 48  # a pass with this many has no room for guesses
_LONG = 0.05  # a context at which one loop's cache is this share of the weights, or more
_MOST_WAITING = 6  # tokens
_HOPELESS = 0.1  # of a new guess's reach; a guess with less gives up its cache slots to it
_MEMORY = 0.95  # from pass to pass, of what tokens have cost
_MOST_TOKENS_A_PASS = 4  # that the price of a guess allows for


def guess_limit(loops: int, kv: Kv) -> int:
    """How many of a sequence's guesses may hold cache slots at once."""
    most = min(MAX_ROWS, 12 + 2 * loops)
    # Beyond such a window a guess reads the last loop's entries, which only a committed token is sure to have.
    return min(most, kv.recent_window - 1) if kv.recent_window else most


def cache_share(runner: Runner) -> float:
    """What one loop keeps of a token for itself and for good, over the looped weights, in bytes."""
    if not runner.core or not runner.core_module or runner.spec.kv.shared or runner.spec.kv.recent_window:
        return 0.0
    growing = [pages for pages in runner.core.stores if pages.store.kv and not pages.store.window]
    stage = runner.core_module
    parts = [part for block in stage.spec.order for part in stage.blocks[block].modules() if isinstance(part, Part)]
    weights = sum(getattr(part, name).size for part in parts for name in part.matrices)
    return sum(pages.page_bytes / pages.slots for pages in growing) / max(1, weights)


class Tree:
    def __init__(self, costs: Costs, cache_share: float, on_start: Callable[[Node], None]) -> None:
        """`on_start` may offer guesses for each node that is about to enter the model."""
        self.costs = costs
        self.cache_share = cache_share
        self.rates = Rates()
        self.clock = 0.0  # the seconds that passes have taken, by `costs`
        self.saving = 0.0  # seconds that a right guess saves
        self._passes_a_token = 1.0  # whose fixed part a token costs, where that is more than one
        self._price = 0.0  # seconds that a guess's row costs
        self._bar = 0.5  # the least chance at which a guess pays
        self._overhead = 0.0  # seconds spent lately on anything but the rows of right tokens
        self._tokens = 0.0  # committed in that time
        self._on_start = on_start

    def set_prices(self, sequences: int) -> None:
        """Call it once before each pass."""
        fixed = self.costs.loop.fixed
        most = fixed / max(1, sequences)
        overhead_a_token = self._overhead / self._tokens if self._tokens else most
        self.saving = min(most, max(overhead_a_token, most / _MOST_TOKENS_A_PASS))
        self._passes_a_token = max(1, overhead_a_token / most) if most else 1
        self._price = self.costs.loop.per_row + self.costs.read.per_row
        self._bar = self._price / (self._price + self.saving) if self._price else 0.5
        self.clock += fixed
        self._overhead = _MEMORY * self._overhead + fixed + self.costs.read.fixed
        self._tokens *= _MEMORY

    def spend(self, seconds: float) -> None:
        self._overhead += seconds

    def worth(self, reach: float) -> float:
        """The seconds that a guess is expected to save. One that would lose time does not run."""
        return self._passes_a_token * max(0, reach * self.saving - (1 - reach) * self._price)

    def offer(self, node: Node, token: int, kind: Kind, prior: float) -> float:
        """A drafter guesses a node's next token. `prior` stands until the kind's rate is known. Returns the chance."""
        chance = self.rates.estimate(kind, prior)
        odds_of(node).offers.append(Offer(kind, token))
        sequence = node.sequence
        if child := node.children.get(token):
            odds = odds_of(child)
            odds.chance = max(odds.chance, chance)
        elif chance > self._bar / 2 and node.position < sequence.last_position:  # noqa: SIM102
            if token not in sequence.request.stop_ids:
                child = node.children[token] = Node(sequence, token, node.position + 1, node)
                child.is_guess = True
                child.odds = Odds(chance)
        return chance

    def learn(self, node: Node, token: int) -> None:
        """Score the offers for a committed node against the token that it gave."""
        self._tokens += 1
        self.spend(-self._price * node.loop)
        for kind, guessed, unless in odds_of(node).offers:
            if token != unless:
                self.rates.observe(kind, guessed == token)

    def starting(self, certain: list[Node], room: int) -> list[Node]:
        """The nodes that would enter the model if the pass were picked now, parents first."""
        for node in certain:
            odds_of(node).reach = 1.0
        likely = list(certain)
        for node in likely:  # which grows by their children
            if node.position < len(node.sequence.tokens) + room:  # a sure copy could go on for thousands
                likely += self._likely_children(node)
        likely.sort(key=lambda node: -odds_of(node).reach)
        return [node for node in likely[: len(certain) + room] if node.progress is Progress.NEW]

    def pick(self, certain: list[Node], room: int) -> list[Node]:
        """What to run in this pass, parents first: `certain` and up to `room` guesses, less those that should wait."""
        nodes = certain + self._likeliest_guesses(certain, room)
        lines: dict[Sequence, list[Node]] = {}
        for node in nodes:
            if node.loop < 2 and self.cache_share * node.position * len(certain) > _LONG:
                lines.setdefault(node.sequence, []).append(node)
        waiting = {node for line in lines.values() if self._should_wait(line) for node in line if node.loop}
        self.spend(self._price * (len(nodes) - len(waiting)))
        return [node for node in nodes if node not in waiting] if waiting else nodes

    def _likely_children(self, node: Node) -> list[Node]:
        odds = odds_of(node)
        if node.progress is Progress.NEW and not odds.has_started:
            odds.has_started = True
            self._on_start(node)
        likely = []
        for child in node.children.values():
            child_odds = odds_of(child)
            child_odds.reach = odds.reach * child_odds.chance
            if child_odds.reach > self._bar:
                likely.append(child)
        return likely

    def _likeliest_guesses(self, certain: list[Node], room: int) -> list[Node]:
        picked: list[Node] = []
        frontier: list[tuple[float, int, Node]] = []

        def open_children(node: Node) -> None:
            for child in self._likely_children(node):
                heapq.heappush(frontier, (-odds_of(child).reach, id(child), child))

        being_read = {(node.sequence, node.loop) for node in certain}  # caches that the pass reads anyway
        for node in certain:
            odds_of(node).reach = 1.0
            open_children(node)
        while frontier and len(picked) < room:
            negated_reach, _, node = heapq.heappop(frontier)
            reach = -negated_reach
            has_loops_left = node.progress < Progress.EXITED
            if has_loops_left and (node.sequence, node.loop) not in being_read:
                price = self._price + self._cache_seconds(node)
                if reach * (price + self.saving) < price:
                    continue
            if node.progress is Progress.NEW:
                if not node.sequence.guess_room and not _make_room(node.sequence, reach):
                    continue
                node.sequence.guess_room -= 1
            if has_loops_left:
                picked.append(node)
                being_read.add((node.sequence, node.loop))
            open_children(node)
        return picked

    def _should_wait(self, line: list[Node]) -> bool:
        """For a sequence's nodes before their first and second loops, the likeliest first.

        With n tokens together, each pays 1/n of the later loops' reads, and a wrong one is found n/2 passes later.
        """
        starting = next((node for node in line if node.loop == 0), None)
        waiting = next((node for node in line if node.loop == 1), None)
        if not starting or not waiting:
            return False
        count = starting.position - waiting.position
        if not 0 < count < _MOST_WAITING:
            return False
        loops = waiting.sequence.request.loops
        read = self._cache_seconds(waiting)
        first_loop = self.saving + read + loops * self.costs.loop.per_row
        wrong = 1 - odds_of(starting).reach / odds_of(waiting).reach
        return (count + 1) * wrong / 2 * first_loop < (loops - 1) * read

    def _cache_seconds(self, node: Node) -> float:
        """To read one loop's cache at its position."""
        return self.costs.loop.fixed * self.cache_share * node.position


def _make_room(sequence: Sequence, reach: float) -> bool:
    """For a guess with that reach, drop those that hold cache slots and have become far less likely."""
    line = [(sequence.certain[0], 1.0)]
    for node, node_reach in line:  # which grows by the guesses that stay
        for token, child in list(node.children.items()):
            child_reach = node_reach * odds_of(child).chance
            if child.progress is Progress.NEW:
                continue
            if child_reach < _HOPELESS * reach:
                drop_guess(node.children.pop(token))
            else:
                line.append((child, child_reach))
    return sequence.guess_room > 0
