"""Finds where the end of a text stood before in the same sequence."""

from looplm.engine.sequence import Node

LONGEST_MATCH = 16
_KEY_LENGTHS = (4, 3, 2, 1)


class NgramIndex:
    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens  # the sequence's own list, which grows
        self._latest: dict[tuple[int, ...], int] = {}  # n-gram -> the position of the token that followed it
        self._indexed = 1

    def match(self, node: Node) -> tuple[int, int] | None:
        """(position, length): the `length` tokens before `position` equal those that end with `node`."""
        tokens = self._tokens
        for end in range(self._indexed, len(tokens)):
            for length in _KEY_LENGTHS:
                self._latest[tuple(tokens[max(0, end - length) : end])] = end
        self._indexed = len(tokens)

        inherited = node.parent.match if node.parent else None
        if inherited and inherited[1] >= _KEY_LENGTHS[0] and inherited[0] + 1 < len(tokens):  # noqa: SIM102
            if tokens[inherited[0]] == node.token:
                return inherited[0] + 1, min(inherited[1] + 1, LONGEST_MATCH)
        line = node.uncommitted_line()
        text = tokens[max(0, line[0].position - LONGEST_MATCH) : line[0].position] + [each.token for each in line]
        for length in _KEY_LENGTHS:
            if end := self._latest.get(tuple(text[-length:]), 0):
                matched = 1
                while matched < min(LONGEST_MATCH, end, len(text)) and tokens[end - 1 - matched] == text[-1 - matched]:
                    matched += 1
                return end, matched
        return None
