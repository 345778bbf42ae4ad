"""What speculation believes about a node, and how often each kind of guess is right."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

from looplm.engine.node import Node

if TYPE_CHECKING:
    from looplm.engine.speculation.block import Block

type Kind = tuple[Hashable, ...]  # its first entry names the family


class Offer(NamedTuple):
    """A drafter's guess at a node's next token, to be scored when that is known."""

    kind: Kind  # guesses of one kind share a rate
    token: int
    unless: int | None = None  # a next token with which the guess is not scored


class Odds:
    __slots__ = ("block", "chance", "has_started", "match", "offers", "proposed", "reach", "read_at")

    def __init__(self, chance: float) -> None:
        self.chance = chance  # that this token is right if its parent is
        self.reach = 1.0  # that it and all its ancestors are
        self.offers: list[Offer] = []
        self.has_started = False  # whether the drafters have been told that it is about to enter

        # Each of these is one drafter's.
        self.read_at = 0  # the loop after which it last drafted
        self.match: tuple[int, int] | None = None  # where the text that it ends stood before, and for how many tokens
        self.proposed: dict[int, float] | None = None  # a second model's next tokens, with their chances
        self.block: Block | None = None  # the drafted block that it lies in


def odds_of(node: Node) -> Odds:
    """A certain token has none until speculation first looks at it."""
    if node.odds is None:
        node.odds = Odds(1.0)
    return node.odds


class Rates:
    """How often guesses of each kind were right lately."""

    _MEMORY = 0.99
    _PRIOR_WEIGHT = 3

    def __init__(self) -> None:
        self._counts: dict[Kind, tuple[float, float]] = {}

    def estimate(self, kind: Kind, prior: float) -> float:
        hits, trials = self._counts.get(kind, (0, 0))
        return (hits + self._PRIOR_WEIGHT * prior) / (trials + self._PRIOR_WEIGHT)

    def observe(self, kind: Kind, hit: bool) -> None:
        hits, trials = self._counts.get(kind, (0, 0))
        self._counts[kind] = self._MEMORY * hits + hit, self._MEMORY * trials + 1

    def forget(self, *families: str) -> None:
        self._counts = {kind: counts for kind, counts in self._counts.items() if kind[0] not in families}
