"""Holds generation to a grammar, with llguidance. The grammar begins where the reasoning ends."""

import math
import re
import threading
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from decimal import Decimal
from functools import cache, cached_property

import numpy as np
lazy import llguidance

from looplm.text.reasoning import Phase
from looplm.text.stream import Turn
from looplm.text.tokenizer import Tokenizer
from looplm.util.errors import LooplmError

UNENFORCEABLE = "the schema cannot be enforced"
MAX_GRAMMAR_CHARACTERS = 1 << 19
# The compiler recurses through a schema's objects and references, and a stack that overflows in Rust ends the
# process. So each object gets 12 KiB of a stack that is just under the 256 MiB at which Windows refuses one.
MAX_GRAMMAR_OBJECTS = 20_000
_STACK_BYTES = 255 << 20
# A mask for `multipleOf` has a state for each remainder, and llguidance's own limits do not cover them.
MAX_MULTIPLE = 100_000
_MULTIPLE = re.compile(r'"multipleOf": -?(\d[\d.e+-]*)')
_ONE_COMPILER = threading.Lock()  # the size of new stacks is a setting of the whole process

# Think tags of several tokens are part of the grammar.
_SPELLED_REASONING = {
    Phase.REASONING: 'reasoning[lazy]: TEXT "</think>"\nstart: reasoning answer',
    Phase.UNDECIDED: 'reasoning[lazy]: /[ \\n]{0,3}<think>/ TEXT "</think>"\nstart: reasoning? answer',
}


def check_grammar_size(characters: int, objects: int = 0) -> None:
    if characters > MAX_GRAMMAR_CHARACTERS:
        raise LooplmError(f"{UNENFORCEABLE}: its grammar is over the limit of {MAX_GRAMMAR_CHARACTERS} characters")
    if objects > MAX_GRAMMAR_OBJECTS:
        raise LooplmError(f"{UNENFORCEABLE}: its grammar is over the limit of {MAX_GRAMMAR_OBJECTS} objects")


def _check_multiples(grammar: str) -> None:
    """Several may apply to one number, so it is their least common multiple that counts."""
    common = 1
    for number in _MULTIPLE.findall(grammar):
        digits = f"{Decimal(number).normalize():f}".replace(".", "")
        common = math.lcm(common, int(digits) or 1)
        if common > MAX_MULTIPLE:
            raise LooplmError(f"{UNENFORCEABLE}: its multipleOf, as a whole number, is over {MAX_MULTIPLE}")


class Grammars:
    """Compiles grammars for one tokenizer. The first reads the whole vocabulary, so keep this."""

    def __init__(self, tokenizer: Tokenizer, stop_ids: Collection[int]) -> None:
        self._stops = sorted(token for token in stop_ids if token < tokenizer.size)
        if not self._stops:
            raise LooplmError("a grammar needs an end-of-text token, and this model names none")
        self._tokenizer = tokenizer
        self._vocabularies: dict[frozenset[int], llguidance.LLTokenizer] = {}  # by the hidden tokens that they show
        self._until_end_of_reasoning = np.ones(tokenizer.size, bool)
        self._until_end_of_reasoning[self._stops] = False

    def constraint(
        self, grammar: str, prompt_ids: Sequence[int], may_think: bool, turn: Turn | None = None
    ) -> Constraint:
        """With `may_think`, the model may open its reasoning itself, unless the prompt has opened or closed it."""
        check_grammar_size(len(grammar), grammar.count("{"))
        _check_multiples(grammar)
        tokenizer = self._tokenizer
        turn = turn or Turn()
        phase = turn.phase(tokenizer.think_tag_at_end(prompt_ids))
        if (phase is Phase.UNDECIDED and not may_think) or tokenizer.message_tokens:  # their grammar has the reasoning
            phase = Phase.ANSWER
        start = "start: answer"
        if not tokenizer.think_ids:
            start = _SPELLED_REASONING.get(phase, start)
        with _ONE_COMPILER:
            compiler = _compiler()
        answer = compiler.submit(self._compiled, f"{grammar}\n{start}", turn).result()
        if phase is Phase.ANSWER or tokenizer.think_start_id is None or tokenizer.think_end_id is None:
            return answer
        reasoning = _Reasoning(self._until_end_of_reasoning, tokenizer.think_end_id, answer)
        return reasoning if phase is Phase.REASONING else _Undecided(tokenizer.think_start_id, reasoning)

    def _compiled(self, grammar: str, turn: Turn) -> _Answer:
        limits = llguidance.LLParserLimits(verbose_errors=False)  # verbose ones would quote the whole grammar
        shown = {} if self._tokenizer.message_tokens else turn.call_tokens  # a grammar names those by their ids
        matcher = llguidance.LLMatcher(self._vocabulary(shown), grammar, log_level=0, limits=limits)
        answer = _Answer(matcher)
        answer.allowed()  # so that a bad grammar is refused now
        prefill = self._prefilled(turn)
        if not prefill:
            return answer
        if not matcher.consume_tokens(prefill):
            raise LooplmError("the last message does not begin an answer that the schema or the tools allow")
        return _Answer(matcher)

    def _prefilled(self, turn: Turn) -> list[int]:
        """The tokens of the grammar that the prompt already holds."""
        answer = self._tokenizer.encode_rendered(turn.prefilled_answer.lstrip())
        tokens = self._tokenizer.message_tokens
        if not tokens or not turn.continues:
            return answer
        return [tokens.start, tokens.thinking if turn.phase(None) is Phase.REASONING else tokens.text, *answer]

    def _vocabulary(self, shown: Mapping[int, str]) -> llguidance.LLTokenizer:
        key = frozenset(shown)
        if key not in self._vocabularies:
            wrapper = llguidance.TokenizerWrapper(_Vocabulary(self._tokenizer, self._stops, shown))
            self._vocabularies[key] = llguidance.LLTokenizer(wrapper, eos_token=self._stops)
        return self._vocabularies[key]


@cache
def _compiler() -> ThreadPoolExecutor:
    """One thread, with a stack of its own size."""
    compiler = ThreadPoolExecutor(1, "grammar")
    usual = threading.stack_size(_STACK_BYTES)
    try:
        compiler.submit(int)  # starts the thread
    finally:
        threading.stack_size(usual)
    return compiler


class _Vocabulary:
    """The tokens as `TextStream` will decode them, so that the grammar and the reader see the same text."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, stops: list[int], shown: Mapping[int, str]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = stops[0]
        visible = list(map(tokenizer.visible_bytes, range(tokenizer.size)))
        for token, spelling in shown.items():
            visible[token] = spelling.encode()
        for token in (*stops, *tokenizer.think_ids):
            visible[token] = b""
        self.special_token_ids = [token for token, data in enumerate(visible) if not data]
        self.tokens = [data or b"<%d>" % token for token, data in enumerate(visible)]

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode(text.decode())


@dataclass(frozen=True)
class _Answer:
    matcher: llguidance.LLMatcher

    @cached_property
    def _mask(self) -> np.ndarray:
        mask = np.frombuffer(self.matcher.compute_logit_bias(), np.uint8) != 0
        if self.matcher.is_error():
            cause = self.matcher.get_error().splitlines()[0].partition("failed to compile JSON schema: ")
            raise LooplmError(f"{UNENFORCEABLE}: {cause[2] or cause[0]:.300}")
        return mask

    def allowed(self) -> np.ndarray:
        return self._mask

    def after(self, token: int) -> Constraint:
        matcher = self.matcher.deep_copy()
        matcher.consume_token(token)
        return _Answer(matcher)


@dataclass(frozen=True)
class _Reasoning:
    mask: np.ndarray  # all but the stop tokens, since the answer is still to come
    end: int
    answer: _Answer

    def allowed(self) -> np.ndarray:
        return self.mask

    def after(self, token: int) -> Constraint:
        return self.answer if token == self.end else self


@dataclass(frozen=True)
class _Undecided:
    start: int
    reasoning: _Reasoning

    def allowed(self) -> np.ndarray:
        mask = self.reasoning.answer.allowed().copy()
        mask[self.start] = True
        return mask

    def after(self, token: int) -> Constraint:
        return self.reasoning if token == self.start else self.reasoning.answer.after(token)


type Constraint = _Answer | _Reasoning | _Undecided
