"""Holds generation to a grammar, with llguidance. The grammar begins where the reasoning ends."""

import threading
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import llguidance
import numpy as np

from looplm.text.tokenizer import Tokenizer
from looplm.util.errors import LooplmError

UNENFORCEABLE = "the schema cannot be enforced"
MAX_GRAMMAR_CHARACTERS = 1 << 19
TOO_LARGE = f"{UNENFORCEABLE}: its grammar is over the limit of {MAX_GRAMMAR_CHARACTERS} characters"
# The compiler recurses through a schema's references, and a stack that overflows in Rust ends the process.
_STACK_BYTES = 1024 * MAX_GRAMMAR_CHARACTERS
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)  # verbose ones would quote the whole grammar


class Grammars:
    """Compiles grammars for one tokenizer. Making it reads the whole vocabulary, so keep it."""

    def __init__(self, tokenizer: Tokenizer, stop_ids: Collection[int]) -> None:
        stops = sorted(token for token in stop_ids if token < tokenizer.size)
        if not stops:
            raise LooplmError("a grammar needs an end-of-text token, and this model names none")
        self._tokenizer = tokenizer
        wrapper = llguidance.TokenizerWrapper(_Vocabulary(tokenizer, stops))
        self._vocabulary = llguidance.LLTokenizer(wrapper, eos_token=stops)
        self._until_end_of_reasoning = np.ones(tokenizer.size, bool)
        self._until_end_of_reasoning[stops] = False
        self._compiler = ThreadPoolExecutor(1, "grammar")
        usual = threading.stack_size(_STACK_BYTES)
        try:
            self._compiler.submit(int)  # starts its thread
        finally:
            threading.stack_size(usual)

    def constraint(self, grammar: str, prompt_ids: Sequence[int], may_think: bool) -> Constraint:
        """With `may_think`, the model may open its reasoning itself, unless the prompt has opened or closed it."""
        if len(grammar) > MAX_GRAMMAR_CHARACTERS:
            raise LooplmError(TOO_LARGE)
        answer = self._compiler.submit(self._compiled, grammar).result()
        tokenizer = self._tokenizer
        start, end, tag = tokenizer.think_start_id, tokenizer.think_end_id, tokenizer.final_tag(prompt_ids)
        if start is None or end is None or tag == end:
            return answer
        reasoning = _Reasoning(self._until_end_of_reasoning, end, answer)
        return reasoning if tag == start else _Undecided(start, reasoning) if may_think else answer

    def _compiled(self, grammar: str) -> _Answer:
        answer = _Answer(llguidance.LLMatcher(self._vocabulary, grammar, log_level=0, limits=_LIMITS))
        answer.allowed()  # so that a bad grammar is refused now
        return answer


class _Vocabulary:
    """The tokens as `TextStream` will decode them, so that the grammar and the reader see the same text."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, stops: list[int]) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, stops[0]
        unseen = {*stops, tokenizer.think_start_id, tokenizer.think_end_id}
        visible = [b"" if token in unseen else tokenizer.visible_bytes(token) for token in range(tokenizer.size)]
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
