"""Drafts with a block drafter (DSpark, DFlash), which guesses several tokens in one pass from the target's states.

Any node that is about to enter can be a block's anchor, once its parent has run a loop. Its ancestors give their
context from the loops that they have run so far, so a new block is drafted while the last one's survivors go deeper.
The block's rows then fill the tree a level at a time, each row's logits corrected for the token before it.
"""

from bisect import bisect
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from looplm.engine.cache import SequenceCache
from looplm.engine.node import Node
from looplm.engine.programs import HEAD_ROWS, Readout
from looplm.engine.runner import Runner
from looplm.engine.sequence import Sequence
from looplm.engine.speculation.block_programs import BlockPrograms
from looplm.engine.speculation.costs import Cost
from looplm.engine.speculation.odds import odds_of
from looplm.engine.speculation.second_model import Candidates, SecondModelDrafter
from looplm.engine.speculation.tree import Tree
from looplm.model.block_drafter import MAX_BLOCK
from looplm.ops.backend import Array

_MOST_UNWRITTEN = 64  # committed tokens, whose states wait to become context
_CONFIDENCES = (0.5, 0.8)  # a guess's odds are kept for each band


class Block(NamedTuple):
    position: int  # of its anchor
    rows: Array  # row i predicts the token after position + i


@dataclass
class _State:
    """Of one sequence, for as long as it has its cache."""

    slots: list[int]  # for a block's own keys and values
    unwritten: list[Node] = field(default_factory=list)


class BlockDrafting(SecondModelDrafter):
    def __init__(self, tree: Tree, programs: BlockPrograms, runner: Runner) -> None:
        """`runner` is the target's."""
        super().__init__(tree, Readout(programs.head))
        self.block_cost = Cost()
        self._programs = programs
        self._spec = programs.spec
        self._runner = runner
        self._states = WeakKeyDictionary[SequenceCache, _State]()
        self._drafted_at = -1.0  # by the tree's clock; a pass gets one round of blocks
        runner.expose(self._spec.taps)

    def on_commit(self, node: Node) -> None:
        sequence = node.sequence
        if not sequence.may_guess:
            return
        unwritten = self._state(sequence).unwritten
        unwritten.append(node)
        node.visits = [self._runner.exposed(node)]  # a copy, since a row would keep its whole batch alive
        if _ends_a_prefix(node) or len(unwritten) == _MOST_UNWRITTEN:
            self._write_context(unwritten)
            unwritten.clear()

    def before_pass(self, starting: list[Node]) -> bool:
        nodes = [node for node in starting if self.can_draft(node)]
        if self._drafted_at != self.tree.clock:
            self._drafted_at = self.tree.clock
            if anchors := self._anchors(nodes):
                self._draft_blocks(anchors)
                return True
        gains = {node: self.gain(node) for node in nodes if odds_of(node).proposed is None and _block_of(node)}
        chosen = self.paying(gains, self.cost)[:HEAD_ROWS]
        if chosen:
            self.draft(chosen)
        return bool(chosen)

    def candidates(self, nodes: list[Node]) -> list[Candidates]:
        programs = self._programs
        blocks = [block for block in map(_block_of, nodes) if block]
        depths = [node.position - block.position for node, block in zip(nodes, blocks, strict=True)]
        programs.head.token[: len(nodes)] = [node.token for node in nodes]
        found = self.sample(nodes, programs.head([block.rows[row] for block, row in zip(blocks, depths, strict=True)]))
        if programs.confidence is None:
            hints = [min(depth, 2) for depth in depths]
        else:
            confidences = self._runner.backend.download(programs.confidence[: len(nodes), 0])
            hints = [bisect(_CONFIDENCES, confidence) for confidence in confidences.tolist()]
        return [candidates._replace(hint=hint) for candidates, hint in zip(found, hints, strict=True)]

    def _anchors(self, nodes: list[Node]) -> list[Node]:
        """The likeliest of each sequence, as far as their blocks pay."""
        gains: dict[Node, float] = {}
        best: dict[Sequence, Node] = {}
        for node in filter(_can_anchor, nodes):
            gains[node] = self.gain(node, levels=self._spec.drafts)
            rival = best.get(node.sequence)
            if rival is None or gains[node] > gains[rival]:
                best[node.sequence] = node
        return self.paying({node: gains[node] for node in best.values()}, self.block_cost, self._spec.block_size)

    def _draft_blocks(self, anchors: list[Node]) -> None:
        size = self._spec.block_size
        at_once = MAX_BLOCK // size
        with self.timing(self.block_cost, size * len(anchors)):
            context: list[Node] = []
            for anchor in anchors:
                unwritten = self._state(anchor.sequence).unwritten
                in_flight = anchor.uncommitted_line()[:-1]
                context += unwritten + in_flight
                unwritten.clear()
            self._write_context(context)
            for start in range(0, len(anchors), at_once):
                group = anchors[start : start + at_once]
                outputs = self._programs.run_blocks(group, [self._state(anchor.sequence).slots for anchor in group])
                for anchor, rows in zip(group, outputs, strict=True):
                    _begin_block(anchor, rows[self._spec.first_row :])
            self._runner.backend.download(outputs[0, 0, :1])  # so that a GPU's time is counted here

    def _write_context(self, nodes: list[Node]) -> None:
        self._programs.write_context(nodes, [self._runner.exposed(node) for node in nodes])

    def _state(self, sequence: Sequence) -> _State:
        if sequence.cache not in self._states:
            track = sequence.cache.first_track(self._programs.pages)
            self._states[sequence.cache] = _State([track.new_slot() for _ in range(self._spec.block_size)])
        return self._states[sequence.cache]


def _ends_a_prefix(node: Node) -> bool:
    """Whether the prefix cache is about to keep its sequence, whose context should then be whole."""
    sequence = node.sequence
    stops = node.predicts_new and node.next is not None and node.next.id in sequence.request.stop_ids
    return stops or node.position in (sequence.kept_at - 1, sequence.prompt_end - 1, sequence.last_position)


def _can_anchor(node: Node) -> bool:
    block = odds_of(node).block
    is_anchor_already = block is not None and block.position == node.position
    has_context = not node.is_guess or bool(node.parent and node.parent.visits)
    return has_context and not is_anchor_already


def _begin_block(anchor: Node, rows: Array) -> None:
    """What an older block guessed below the anchor has not run yet, and is forgotten."""
    anchor.children.clear()
    odds = odds_of(anchor)
    odds.block = Block(anchor.position, rows)
    odds.proposed = None
    odds.has_started = False


def _block_of(node: Node) -> Block | None:
    """The block that has a row for it: its own, or else its parent's."""
    odds = odds_of(node)
    inherited = odds_of(node.parent).block if node.parent else None
    if not odds.block and inherited and node.position < inherited.position + len(inherited.rows):
        odds.block = inherited
    return odds.block
