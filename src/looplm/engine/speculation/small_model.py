"""Drafts with a small model of the same vocabulary, a level of the tree at a time.

It runs only when that pays, so its cache may be behind the text. It then first reads the tokens that it has missed.
"""

from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from looplm.engine.cache import Cache, Pages, SequenceCache
from looplm.engine.cache.tracks import KvTrack
from looplm.engine.node import Node
from looplm.engine.programs import HEAD_ROWS, PASS_ROWS, Program, Readout
from looplm.engine.runner import Runner
from looplm.engine.sequence import Sequence
from looplm.engine.speculation.odds import odds_of
from looplm.engine.speculation.second_model import Candidates, SecondModelDrafter
from looplm.engine.speculation.tree import MAX_ROWS, Tree
from looplm.model.network import Network
from looplm.spec.cache import stage_loops, stores

_FEW = 4  # missed tokens, which are read along with a level
_HORIZON = 256  # tokens, over which reading a long backlog must pay


class SmallModelDrafter(SecondModelDrafter):
    def __init__(self, tree: Tree, network: Network, cache: Cache) -> None:
        spec = network.spec
        backend = cache.backend
        super().__init__(tree, Readout(Program(backend, spec.width, HEAD_ROWS).record(network.logits)))
        # A window's slots would be freed as the text goes on, while this model may still be behind.
        stages = [
            [cache.add_for_drafter(replace(store, window=None), loops) for store in stores(stage)]
            for stage, loops in zip(spec.stages, stage_loops(spec, spec.loops), strict=True)
        ]
        self._runner = Runner(network, stages, backend)
        self._pages: Pages = stages[0][0]  # whatever has been run has an entry here
        self._context = spec.context
        self._known = WeakKeyDictionary[SequenceCache, int]()  # all positions below it have been run

    def before_pass(self, starting: list[Node]) -> bool:
        gains = {node: self.gain(node) for node in starting if odds_of(node).proposed is None and self.can_draft(node)}
        gains = {node: gain for node, gain in gains.items() if self._is_worth_catching_up(node.sequence, gain)}
        nodes = self.paying(gains, self.cost)[:HEAD_ROWS]
        self._catch_up(list(dict.fromkeys(node.sequence for node in nodes)))
        nodes = [node for node in nodes if len(self._missed(node.sequence)) <= _FEW]
        if nodes:
            self.draft(nodes)
        return bool(nodes)

    def can_draft(self, node: Node) -> bool:
        if not super().can_draft(node) or node.position >= self._context:
            return False
        # Guesses that never enter the target hold slots here too, and must stay within the promised memory.
        return self._track(node.sequence).slots_in_use <= len(node.sequence.tokens) + MAX_ROWS

    def candidates(self, nodes: list[Node]) -> list[Candidates]:
        rows: dict[Node, None] = {}  # parents first, and a sequence's together
        for sequence in dict.fromkeys(node.sequence for node in nodes):
            track = self._track(sequence)
            rows |= dict.fromkeys(_nodes_at(sequence, self._missed(sequence)))
            for node in [node for node in nodes if node.sequence is sequence]:
                not_run = [ancestor for ancestor in node.uncommitted_line()[:-1] if not _has_entry(ancestor, track)]
                rows |= dict.fromkeys([*not_run, node])
        order = list(rows)
        outputs: dict[Node, np.ndarray] = {}
        for start in range(0, len(order), PASS_ROWS):
            group = order[start : start + PASS_ROWS]
            outputs |= zip(group, self._runner.backend.copy(self._runner.run_through(group)), strict=True)
        return self.sample(nodes, self._readout.head([outputs[node] for node in nodes]))

    def _is_worth_catching_up(self, sequence: Sequence, gain: float) -> bool:
        tokens_left = min(_HORIZON, sequence.last_position + 1 - len(sequence.tokens))
        missed = len(self._missed(sequence))
        return missed <= PASS_ROWS or missed * self.cost.per_row < gain * tokens_left

    def _catch_up(self, sequences: list[Sequence]) -> None:
        """One pass's worth at a time, so that tokens keep coming meanwhile."""
        rows: list[Node] = []
        for sequence in sequences:
            missed = self._missed(sequence)
            if len(missed) > _FEW:
                rows += _nodes_at(sequence, missed[: PASS_ROWS - len(rows)])
        if rows:
            with self.timing(None, len(rows)):
                self._runner.run_through(rows)

    def _missed(self, sequence: Sequence) -> range:
        """The committed positions that it has not run."""
        entries = self._track(sequence).entries
        end = len(sequence.tokens) - 1
        known = self._known.get(sequence.cache, 0)
        while known < end and entries[known]:
            known += 1
        self._known[sequence.cache] = known
        return range(known, end)

    def _track(self, sequence: Sequence) -> KvTrack:
        return sequence.cache.first_track(self._pages)


def _nodes_at(sequence: Sequence, positions: range) -> list[Node]:
    return [Node(sequence, sequence.tokens[position], position, None) for position in positions]


def _has_entry(node: Node, track: KvTrack) -> bool:
    return track in node.slots if node.is_guess else bool(track.entries[node.position])
