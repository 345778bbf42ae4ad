"""A token on its way through the model."""

from enum import IntEnum
from typing import TYPE_CHECKING, Any

from looplm.ops.backend import Array

if TYPE_CHECKING:
    from looplm.engine.cache.tracks import Track
    from looplm.engine.sequence import Sequence, Token
    from looplm.engine.speculation.odds import Odds
    from looplm.engine.steering import Mask


class Progress(IntEnum):
    """A node only ever moves down this list, but for UNDECIDED, which may turn out to be LOOPING."""

    NEW = 0
    LOOPING = 1
    UNDECIDED = 2  # only the device knows yet whether it has left the loop
    EXITED = 3  # it has left the loop, and its prediction has not been read
    FINISHED = 4  # it has been through the coda and the head
    COMMITTED = 5  # its cache entries and its prediction belong to the sequence
    DROPPED = 6  # it was a wrong guess


class Node:
    """One token at one position. Its children are the guesses for the next position."""

    __slots__ = (
        "children",
        "error",
        "first_state",
        "halting_memo",
        "in_prompt",
        "is_guess",
        "loop",
        "mask",
        "next",
        "odds",
        "owned",
        "parent",
        "position",
        "predicts_new",
        "progress",
        "sequence",
        "slots",
        "state",
        "states",
        "token",
        "visits",
    )

    def __init__(self, sequence: Sequence, token: int, position: int, parent: Node | None) -> None:
        self.sequence = sequence
        self.token = token
        self.position = position
        self.parent = parent  # None once it is committed
        self.in_prompt = position < sequence.prompt_end
        self.predicts_new = position + 1 >= len(sequence.tokens)

        # The runner writes these.
        self.progress = Progress.NEW
        self.loop = 0  # how many it has run
        self.state: Array = None
        self.first_state: Array = None  # after one loop, for a contrast
        self.states: dict[int, Array] = {}  # after those loops that a tap or the next position will ask for
        self.visits: list[Array] = []  # by loop: the outputs of the visits that the runner exposes

        # The predictor writes these.
        self.next: Token | None = None
        self.error: str | None = None  # why it predicts nothing
        self.mask: Mask | None = None  # under a constraint
        self.halting_memo: Any = None  # of a halting rule that reads logits

        # The cache writes these, for entries that may yet be taken back.
        self.slots: dict[Track, int] = {}
        self.owned: list[tuple[Track, int]] = []

        # Speculation writes these.
        self.is_guess = False
        self.children: dict[int, Node] = {}
        self.odds: Odds | None = None

    @property
    def only_drafts(self) -> bool:
        """Whether what it predicts now can be no more than a guess."""
        return self.progress is Progress.LOOPING and self.predicts_new and not self.in_prompt

    def guessed_line(self) -> list[Node]:
        """The guesses that lead from a certain token to this node, itself included. Empty if it is certain."""
        line = []
        node: Node | None = self
        while node and node.is_guess:
            line.append(node)
            node = node.parent
        line.reverse()
        return line

    def uncommitted_line(self) -> list[Node]:
        """Of a sequence that is generating: its newest certain token, and then `guessed_line`."""
        return [self.sequence.certain[0], *self.guessed_line()]


def drop_guess(first: Node) -> None:
    """Free a guess that its parent has let go of, and all below it."""
    sequence = first.sequence
    dropped = [first]
    for guess in dropped:  # which grows by their descendants
        dropped += guess.children.values()
        sequence.cache.roll_back(guess)
        sequence.guess_room += guess.progress is not Progress.NEW
        guess.progress = Progress.DROPPED
        guess.children = {}
        guess.state = None
