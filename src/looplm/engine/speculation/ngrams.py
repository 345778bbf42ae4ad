"""Drafts by copying: the text may go on as it did the last time that it ended like this."""

from weakref import WeakKeyDictionary

from looplm.engine.node import Node
from looplm.engine.sequence import Sequence
from looplm.engine.speculation.drafter import Drafter
from looplm.engine.speculation.odds import odds_of
from looplm.engine.speculation.tree import Tree

_LONGEST_MATCH = 16
_KEY_LENGTHS = (4, 3, 2, 1)


class NgramDrafter(Drafter):
    def __init__(self, tree: Tree) -> None:
        super().__init__(tree)
        self.is_on = True
        self._indexes = WeakKeyDictionary[Sequence, _Index]()

    def on_start(self, node: Node) -> None:
        if not self.is_on:
            return
        sequence = node.sequence
        index = self._indexes.get(sequence)
        if index is None:
            index = self._indexes[sequence] = _Index()
        match = odds_of(node).match = index.match(node)
        if match:
            position, length = match
            band = length if length < 5 else 5 + length * 2 // _LONGEST_MATCH
            is_greedy = sequence.request.rule[0] == 0
            self.tree.offer(node, sequence.tokens[position], ("copy", is_greedy, band), length**2 / (length**2 + 20))


class _Index:
    """Of one sequence's certain tokens."""

    def __init__(self) -> None:
        self._latest: dict[tuple[int, ...], int] = {}  # n-gram -> the position of the token that followed it
        self._indexed = 1

    def match(self, node: Node) -> tuple[int, int] | None:
        """(position, length): the `length` tokens before `position` equal those that end with `node`."""
        tokens = node.sequence.tokens
        for end in range(self._indexed, len(tokens)):
            for length in _KEY_LENGTHS:
                self._latest[tuple(tokens[max(0, end - length) : end])] = end
        self._indexed = len(tokens)

        if node.parent and node.parent.odds and node.parent.odds.match:
            position, length = node.parent.odds.match
            if length >= _KEY_LENGTHS[0] and position + 1 < len(tokens) and tokens[position] == node.token:
                return position + 1, min(length + 1, _LONGEST_MATCH)
        text = tokens[-_LONGEST_MATCH:] + [guess.token for guess in node.guessed_line()]
        for length in _KEY_LENGTHS:
            if end := self._latest.get(tuple(text[-length:]), 0):
                matched = 1
                while matched < min(_LONGEST_MATCH, end, len(text)) and tokens[end - 1 - matched] == text[-1 - matched]:
                    matched += 1
                return end, matched
        return None
