"""A request, and the sequence that follows it through the engine."""

from collections import deque
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Protocol, runtime_checkable

import numpy as np

from looplm.model.noise import position_key

if TYPE_CHECKING:
    from looplm.engine.cache import Prefix, SequenceCache
    from looplm.engine.node import Node
    from looplm.engine.taps import Tap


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


class Contrast(NamedTuple):
    weight: float
    is_adaptive: bool  # whether `weight` is only the most, for a tie between the two likeliest tokens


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
    contrast: Contrast | None = None

    @property
    def reads(self) -> int:
        """How many of a token's states go through the coda, each with a cache of its own."""
        return 2 if self.contrast else 1

    @property
    def needs_logits(self) -> bool:
        return (self.steering, self.logprobs, self.prompt_logprobs) != (None, None, None)

    @property
    def first_read(self) -> int:
        """The first position whose prediction is wanted."""
        return (len(self.prompt) if self.prompt_logprobs is None else min(self.score_from, len(self.prompt))) - 1

    @property
    def given(self) -> list[int]:
        """The prompt up to its first scored token. Only these may attend both ways, or a score would see its token."""
        return self.prompt[: self.first_read + 1]

    @property
    def positions(self) -> int:
        """How many tokens it may come to hold in the cache. The last new token is never run."""
        return len(self.prompt) + max(0, self.max_tokens - 1)

    @property
    def last_position(self) -> int:
        """Of the last token that has to be run."""
        return max(self.first_read, len(self.prompt) + self.max_tokens - 2)


class Token(NamedTuple):
    id: int
    loops: int
    logprobs: dict[int, float] | None


@dataclass
class Stats:
    prefill_seconds: float = 0.0  # until the first new token
    decode_seconds: float = 0.0  # from then until the last
    passes: int = 0  # over the looped weights, after the first new token
    rows: int = 0  # in those passes, wrong guesses included
    cached_tokens: int = 0  # of the prompt, taken from the prefix cache
    preemptions: int = 0  # how often it gave up its cache, and later resumed


class Sequence:
    cache: SequenceCache  # while it runs

    def __init__(self, request: Request) -> None:
        self.request = request
        self.last_position = request.last_position
        self.stats = Stats()
        self.both_ways_end = 0  # the tokens before it see one another, and so run together. The engine sets it.

        # Whoever adds it to the engine may set these first.
        self.client = 0  # the engine is fair between clients, and keeps their prompts from one another
        self.tap: Tap | None = None
        self.leader: Sequence | None = None  # runs the start of the prompt once, for all its samples, which wait for it
        self.leads = False

        # What has come of it so far. Pre-emption keeps these.
        self.tokens = list(request.prompt)  # the prompt, then what was generated
        self.output: list[Token] = []
        self.scored: list[Token] = []  # prompt tokens, with what the position before gave them
        self.constraint: Constraint | None = None  # as it stood when the last new token was chosen
        self.prefix: Prefix | None = None  # what a leader has left for its samples
        self.started_at: float | None = None
        self.finish_reason: str | None = None  # "stop", "length", "cancelled" or "error"
        self.error: str | None = None  # the cause of "error", in one line
        self.exception: Exception | None = None  # behind that error, if there is one

        self.rewind(len(request.prompt))

    def rewind(self, prompt_end: int) -> None:
        """Forget the tokens in flight. The known ones will be run again, those before `prompt_end` as a prompt."""
        self.prompt_end = prompt_end
        self.read_from = self.request.first_read + len(self.scored) + len(self.output)  # the first wanted prediction
        self.certain: deque[Node] = deque()  # in flight and not guesses, oldest first
        self.last_committed: Node | None = None
        self.depths: list[int] = []  # the loops that each committed token ran, the prompt's too
        self.kept_at = 0  # later tokens wait until so many have been committed, and kept as a prefix
        self.may_guess = False  # whether it has been promised memory for guesses
        self.guess_room = 0  # how many more guesses may hold cache slots

    @cached_property
    def bias(self) -> tuple[np.ndarray, np.ndarray]:
        """Its request's token ids and what is added to their logits, as arrays: a ban list can be long."""
        bias = self.request.steering.bias if self.request.steering else {}
        return np.array(list(bias), np.int64), np.array(list(bias.values()), np.float64)

    @property
    def end_reason(self) -> str | None:
        """Why its last new token is the last, if it is."""
        if self.output and self.output[-1].id in self.request.stop_ids:
            return "stop"
        return "length" if 0 < self.request.max_tokens <= len(self.output) else None

    def key(self, position: int) -> int:
        """For the randomness at a position, which is the same whenever and beside whatever that is run."""
        request = self.leader.request if self.leader and position < len(self.leader.tokens) else self.request
        return position_key(request.seed, request.sample, position)
