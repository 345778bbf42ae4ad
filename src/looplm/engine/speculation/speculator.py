"""Speculation as the rest of the engine sees it: the tree, its drafters, and the clock that prices them."""

from collections import deque
from typing import Any, NamedTuple

from looplm.engine.batch import Batch
from looplm.engine.node import Node
from looplm.engine.speculation.costs import Costs
from looplm.engine.speculation.drafter import Drafter
from looplm.engine.speculation.early_loop import EarlyLoopDrafter
from looplm.engine.speculation.fitted_map import FittedMapDrafter
from looplm.engine.speculation.head import DraftHead
from looplm.engine.speculation.ngrams import NgramDrafter
from looplm.engine.speculation.second_model import SecondModelDrafter
from looplm.engine.speculation.tree import MAX_ROWS, Tree
from looplm.ops.backend import Backend

_SHORTEST_PASS = 1.5e-4  # seconds; choosing guesses takes a fifth of that, which a shorter pass cannot win back


class _Timed(NamedTuple):
    batch_rows: int
    weight_reads: float  # the bytes that the batch read, in units of the looped weights'
    head_rows: int
    is_final: bool
    speculated: bool
    marks: tuple[Any, Any, Any]  # before the batch, between it and the head, and after


class Speculator:
    def __init__(self, backend: Backend, cache_share: float, head: DraftHead) -> None:
        """`cache_share` is the bytes that one loop keeps of a token, over the bytes of the looped weights."""
        self.costs = Costs()
        self.tree = Tree(self.costs, cache_share, self._on_start)
        self.fitted_map = FittedMapDrafter(self.tree, head)
        self.ngrams = NgramDrafter(self.tree)
        self.second_model: SecondModelDrafter | None = None
        self._drafters: list[Drafter] = [self.fitted_map, EarlyLoopDrafter(self.tree), self.ngrams]
        self._backend = backend
        self._timed: deque[_Timed] = deque()

    def use_second_model(self, drafter: SecondModelDrafter) -> None:
        self._drafters = [*(each for each in self._drafters if each is not self.second_model), drafter]
        self.second_model = drafter

    def can_pay(self, certain_rows: int) -> bool:
        return certain_rows < MAX_ROWS and not 0 < self.costs.loop.fixed < _SHORTEST_PASS

    def pick(self, certain: list[Node], prompt_rows: int) -> list[Node]:
        """The rows of a pass, besides its prompts. Neighbours at one loop share their reading of the cache."""
        # A tap on logits would be told of guesses too.
        tapped = [node for node in certain if node.sequence.tap and node.sequence.tap.logit_loops]
        free = [node for node in certain if node not in tapped] if tapped else certain
        room = MAX_ROWS - len(certain) - prompt_rows
        self.tree.set_prices(len(free))
        while self.second_model and self._draft_before_pass(self.tree.starting(free, room)):
            pass
        nodes = self.tree.pick(free, room)
        nodes.sort(key=lambda node: (id(node.sequence), node.loop))
        return nodes + tapped

    def worth_reading(self, nodes: list[Node], head_is_read: bool) -> list[Node]:
        """Those of `nodes`, still in the loop, whose prediction is worth reading now."""
        costs = self.costs
        chosen = []
        profit = 0.0
        for node in nodes:
            if node.odds and node.only_drafts and node.position < node.sequence.last_position:
                gain = self._reader(node).reading_gain(node)
                if gain >= costs.read.per_row:
                    chosen.append(node)
                    profit += gain - costs.read.per_row
        if head_is_read or not chosen:
            return chosen
        # After a right draft, later ones share the reads that give final tokens. So only a wrong one costs a read.
        # That decides it where a read costs as much as a pass, as it does through a long coda.
        wrong = 1 - max(self._reader(node).reading_chance(node) for node in chosen)
        return chosen if profit >= wrong * (costs.draft.fixed or costs.read.fixed) else []

    def draft(self, node: Node, tokens: list[int], scores: list[float]) -> None:
        """From the prediction of a node that is still in the loop."""
        self._reader(node).on_prediction(node, tokens, scores)

    def on_commit(self, node: Node) -> None:
        for drafter in self._drafters:
            drafter.on_commit(node)

    def learn(self, node: Node, token: int) -> None:
        self.tree.learn(node, token)
        self.fitted_map.head.saw(token)

    def _on_start(self, node: Node) -> None:
        for drafter in self._drafters:
            drafter.on_start(node)

    def _draft_before_pass(self, starting: list[Node]) -> bool:
        return any(drafter.before_pass(starting) for drafter in self._drafters)

    def _reader(self, node: Node) -> Drafter:
        return next(drafter for drafter in self._drafters if drafter.reads(node))

    def observe(self, batch: Batch, head_rows: int, is_final: bool, marks: tuple[Any, Any, Any]) -> None:
        """Learn from a step's times. A GPU runs behind the host, so they may be known only some steps later."""
        if batch.has_prompts or (len(batch.nodes) >= MAX_ROWS and not batch.speculates):
            return
        contexts = {(node.sequence, loop): node.position for node, loop in zip(batch.nodes, batch.loops, strict=True)}
        weight_reads = batch.passes * (1 + self.tree.cache_share * sum(contexts.values()))
        self._timed.append(_Timed(len(batch.nodes), weight_reads, head_rows, is_final, batch.speculates, marks))
        while self._timed and self._learn_costs(self._timed[0]):
            self._timed.popleft()

    def _learn_costs(self, step: _Timed) -> bool:
        """False if the device has not finished that step."""
        began, ran, ended = step.marks
        read_seconds = self._backend.seconds(ran, ended)
        if read_seconds is None:
            return False
        loop_seconds = self._backend.seconds(began, ran) or 0
        self.costs.loop.observe(step.batch_rows, loop_seconds / step.weight_reads)
        if step.head_rows:
            cost = self.costs.read if step.is_final else self.costs.draft
            cost.observe(step.head_rows, read_seconds)
        if step.speculated:
            self.fitted_map.refit(loop_seconds)
        return True
