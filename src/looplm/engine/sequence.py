"""A request, and the tokens of it that are on their way through the model."""

from collections import deque
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from looplm.model.noise import position_key

if TYPE_CHECKING:
    from looplm.engine.cache import SequenceCache, Track
    from looplm.engine.prefixes import Prefix
    from looplm.ops.backend import Array


@runtime_checkable
class Constraint(Protocol):
    """Says which tokens may come next. It never changes, since speculation follows several continuations at once."""

    def allowed(self) -> np.ndarray | None:
        """A boolean mask over the first ids, which forbids all later ones; None allows every token."""

    def after(self, token: int) -> Constraint: ...


class Steering(NamedTuple):
    repetition: float  # penalties: this one counts the prompt, and the next two only generated tokens
    frequency: float
    presence: float
    bias: dict[int, float]
    constraint: Constraint | None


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
    steering: Steering | None = None
    logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen one
    prompt_logprobs: int | None = None  # the same for prompt tokens, from position `score_from` on
    score_from: int = 1
    cache_salt: str = ""  # only requests with the same salt share prefixes

    @property
    def needs_logits(self) -> bool:
        return (self.steering, self.logprobs, self.prompt_logprobs) != (None, None, None)

    @property
    def first_read(self) -> int:
        """The first position whose prediction is wanted."""
        return (len(self.prompt) if self.prompt_logprobs is None else min(self.score_from, len(self.prompt))) - 1

    @property
    def last_position(self) -> int:
        """Of the last token that has to be run."""
        return max(self.first_read, len(self.prompt) + self.max_tokens - 2)


class Token(NamedTuple):
    id: int
    loops: int
    logprobs: dict[int, float] | None


class Node:
    """One token at one position. Its children are the guesses for the next."""

    def __init__(self, sequence: Sequence, token: int, parent: Node | None, start: int = 0) -> None:
        self.sequence, self.token, self.parent = sequence, token, parent
        self.position: int = parent.position + 1 if parent else start
        self.in_prompt = self.position < len(sequence.request.prompt)
        self.predicts_new = self.position + 1 >= len(sequence.request.prompt)
        self.state: Array | None = None  # None until it has entered the model
        self.hiddens: list[Array] = []  # after each loop, where the next position continues from them
        self.states: dict[int, Array] = {}  # after some loops, while the drafter is being fitted
        self.memo: Any = None  # of a halting rule that reads logits
        self.loop = 0  # how many it has run
        self.done = False  # whether it has left the loop
        self.may_leave = False  # whether only the device knows yet
        self.left = False  # whether it has been through the coda too, for good
        self.next: Token | None = None  # what it then predicts
        self.error: str | None = None  # why it predicts nothing
        self.constraint: Constraint | None = None  # after this token
        self.allowed: np.ndarray | None = None
        self.committed = self.dropped = False
        self.slots: dict[Track, int] = {}
        self.owned: list[tuple[Track, int]] = []
        self.children: dict[int, Node] = {}
        self.chance = 0.0  # that this token is right if its parent is
        self.reach = 1.0  # that it and all its ancestors are
        self.read_at = 0  # the loop after which it last drafted
        self.match: tuple[int, int] | None = None  # where the text that it ends stood before, and for how many tokens
        self.evidence: list[tuple[Any, int, int | None]] = []  # (kind of guess, its token, a token that voids it)

    @classmethod
    def finished(cls, sequence: Sequence, position: int, hiddens: list[Array]) -> Node:
        """Stands for a prompt token that an earlier sequence ran."""
        node = cls(sequence, sequence.tokens[position], None, position)
        node.loop, node.hiddens = sequence.request.loops, hiddens
        node.done = node.left = node.committed = True
        return node

    @property
    def only_drafts(self) -> bool:
        """Whether what it predicts now can be no more than a guess."""
        return not (self.done or self.in_prompt or self.may_leave)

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
    cached_tokens: int = 0  # of the prompt, taken from the prefix cache


@dataclass(eq=False)
class Sequence:
    request: Request
    tokens: list[int]  # the prompt, then what was generated
    output: list[Token] = field(default_factory=list)
    scored: list[Token] = field(default_factory=list)  # prompt tokens, with what the position before gave them
    certain: deque[Node] = field(default_factory=deque)  # in flight and not guesses, oldest first
    newest: Node | None = None  # the last node that was certain
    last_committed: Node | None = None
    cache: SequenceCache = field(init=False)
    reserved: int = 0  # bytes of cache
    guess_room: int = 0  # how many more guesses may hold slots
    finish_reason: str | None = None  # "stop", "length", "cancelled" or "error"
    error: str | None = None  # the cause of "error"
    stats: Stats = field(default_factory=Stats)
    clock: float = 0.0
    depths: list[int] = field(default_factory=list)  # the loops that each committed token ran, the prompt's too
    leader: Sequence | None = None  # runs the start of the prompt once, for all its samples, which wait for it
    leads: bool = False
    prefix: Prefix | None = None  # what a leader has left for them

    @cached_property
    def last_position(self) -> int:
        return self.request.last_position

    def key(self, position: int) -> int:
        request = self.leader.request if self.leader and position < len(self.leader.tokens) else self.request
        return position_key(request.seed, request.sample, position)
