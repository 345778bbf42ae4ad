"""A request, and the tokens of it that are on their way through the model."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from looplm.model.noise import position_key

if TYPE_CHECKING:
    from looplm.engine.cache import SequenceCache, Track


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int
    loops: int
    cutoff: float  # `ModelSpec.cutoff`
    rule: tuple[float, float, float, float] = (0, 0, 1, 0)  # temperature, top_k, top_p, min_p
    seed: int = 0
    sample: int = 0  # tells apart the samples of one prompt
    stop_ids: frozenset[int] = frozenset()
    logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen one


class Token(NamedTuple):
    id: int
    loops: int
    logprobs: dict[int, float] | None


class Node:
    """One token at one position. Its children are the guesses for the next."""

    def __init__(self, sequence: Sequence, token: int, parent: Node | None) -> None:
        self.sequence, self.token, self.parent = sequence, token, parent
        self.position: int = parent.position + 1 if parent else 0
        self.in_prompt = self.position < len(sequence.request.prompt)
        self.state: np.ndarray | None = None  # None until it has entered the model
        self.hiddens: list[np.ndarray] = []  # after each loop, where the next position continues from them
        self.memo: Any = None  # of a halting rule that reads logits
        self.loop = 0  # how many it has run
        self.done = False  # whether it has left the loop
        self.left = False  # whether it has been through the coda too, for good
        self.next: Token | None = None  # what it then predicts
        self.committed = self.dropped = False
        self.slots: dict[Track, int] = {}
        self.owned: list[tuple[Track, int]] = []
        self.children: dict[int, Node] = {}
        self.chance = 0.0  # that this token is right if its parent is
        self.reach = 1.0  # that it and all its ancestors are
        self.read_at = 0  # the loop after which it last drafted
        self.match: tuple[int, int] | None = None  # where the text that it ends stood before, and for how many tokens
        self.evidence: list[tuple[Any, int, int | None]] = []  # (kind of guess, its token, a token that voids it)

    def uncommitted_line(self) -> list[Node]:
        """Its ancestors that are not committed yet, oldest first, then itself."""
        line, node = [self], self.parent
        while node and not node.committed:
            line.append(node)
            node = node.parent
        return line[::-1]


@dataclass
class Stats:
    prefill_seconds: float = 0.0  # until the first new token
    decode_seconds: float = 0.0  # from then until the last
    passes: int = 0  # over the looped weights, after the first new token
    rows: int = 0  # in those passes, wrong guesses included


@dataclass(eq=False)
class Sequence:
    request: Request
    tokens: list[int]  # the prompt, then what was generated
    output: list[Token] = field(default_factory=list)
    certain: deque[Node] = field(default_factory=deque)  # in flight and not guesses, oldest first
    newest: Node | None = None  # the last node that was certain
    cache: SequenceCache = field(init=False)
    reserved: int = 0  # bytes of cache
    guess_room: int = 0  # how many more guesses may hold slots
    finish_reason: str | None = None  # "stop", "length", "cancelled" or "error"
    stats: Stats = field(default_factory=Stats)
    clock: float = 0.0

    @property
    def last_position(self) -> int:
        """Of the last token that has to be run."""
        return len(self.request.prompt) + self.request.max_tokens - 2

    def key(self, position: int) -> int:
        return position_key(self.request.seed, self.request.sample, position)
