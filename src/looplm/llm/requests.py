"""Checks a prompt and its options, and makes a sequence of them that the engine can take."""

import operator
import secrets
from collections import abc
from dataclasses import replace
from functools import cached_property
from typing import Any

from looplm.checkpoint.generation import GENERATION_CONFIG, TRAINED_CONTEXT, default_options, stop_ids
from looplm.engine import Constraint, Contrast, Engine, Request, Sequence, Steering, check_contrast
from looplm.llm.chat import prepare_chat
from looplm.llm.options import ChatOptions, OptionError, Options
from looplm.llm.results import Decoding, Transcript
from looplm.llm.sizes import check_text_size
from looplm.llm.tools import answer_schema
from looplm.text import Tokenizer
from looplm.text.constraint import Grammars
from looplm.text.grammar import answer_grammar
from looplm.text.stream import Turn
from looplm.util.errors import LooplmError
from looplm.util.jsons import check_nesting

DEFAULT_TOKENS = 256
DEFAULT_CHAT_TOKENS = 4096
_NO_STEERING = Steering(1, 0, 0, {}, None)


class RequestBuilder:
    """It changes nothing in the engine, so any thread may use it."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer | None, generation_config: dict[str, Any]) -> None:
        self._engine = engine
        self._spec = engine.spec
        self._tokenizer = tokenizer
        self._defaults = default_options(generation_config, vocab_size=self._spec.vocab_size)
        self._chat_defaults = default_options(generation_config, chat=True, vocab_size=self._spec.vocab_size)
        try:
            Options.merged(self._defaults, {})
            Options.merged(self._chat_defaults, {})
        except LooplmError as error:
            raise LooplmError(f"{GENERATION_CONFIG}: {error}") from None
        # A model that was trained on plain text never ends its turn, and would fill the context with one answer.
        trained = generation_config.get(TRAINED_CONTEXT)
        self._longest_default = trained if isinstance(trained, int) and trained > 0 else DEFAULT_CHAT_TOKENS
        self.stop_ids = stop_ids(tokenizer, generation_config)

    def prompts(self, prompts: abc.Iterable[Any], given: dict[str, Any]) -> list[Transcript]:
        options = Options.merged(self._defaults, given)
        check_nesting(options.response_format)
        schema = answer_schema(options.response_format)
        grammar = None if schema is None else answer_grammar(schema)
        transcripts = []
        for prompt in map(self._encode, prompts):
            constraint = self._constraint(options, grammar, prompt, may_think=False)
            transcripts.append(self._transcript(prompt, options, constraint))
        return transcripts

    def chats(self, chats: abc.Iterable[Any], given: dict[str, Any]) -> list[Transcript]:
        options = ChatOptions.merged(self._chat_defaults, given)
        check_nesting(options.response_format)
        tokenizer = self._require_tokenizer("chat")
        transcripts = []
        for messages in chats:
            chat = prepare_chat(tokenizer, self._spec.context, as_list(messages), options)
            constraint = self._constraint(options, chat.grammar, chat.prompt, chat.may_think, chat.turn)
            transcripts.append(self._transcript(chat.prompt, options, constraint, chat.turn))
        return transcripts

    def _require_tokenizer(self, what: str) -> Tokenizer:
        if not self._tokenizer:
            raise LooplmError(f"{what} needs a tokenizer, and this model has no tokenizer.json; pass token ids")
        return self._tokenizer

    def _encode(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            tokenizer = self._require_tokenizer("a text prompt")
            check_text_size(tokenizer, prompt, self._spec.context)
            return tokenizer.encode(prompt) if prompt else []
        try:
            return list(map(operator.index, as_list(prompt)))
        except TypeError:
            raise LooplmError(f"a prompt is a string or a list of token ids, not {prompt!r:.60}") from None

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self._require_tokenizer("a schema"), self.stop_ids)

    def _constraint(
        self, options: Options, grammar: str | None, prompt: list[int], may_think: bool, turn: Turn | None = None
    ) -> Constraint | None:
        if grammar is None:
            return options.constraint
        for name in ("ignore_eos", "constraint"):
            if getattr(options, name):
                raise OptionError(f"{name} cannot go with a schema or a forced call, which has its own end", name)
        self._check_prompt(prompt)
        return self._grammars.constraint(grammar, prompt, may_think, turn)

    def _check_prompt(self, prompt: list[int]) -> None:
        if not prompt:
            raise LooplmError("the prompt is empty")
        self._spec.check_tokens(min(prompt), max(prompt))

    def _transcript(
        self, prompt: list[int], options: Options, constraint: Constraint | None, turn: Turn | None = None
    ) -> Transcript:
        request = self._request(prompt, options, constraint, DEFAULT_CHAT_TOKENS if turn else DEFAULT_TOKENS)
        if options.max_tokens is None or options.cap_tokens:
            request = self._shrunk_to_fit(request)
        self._engine.check(request)
        decoding = Decoding(self._tokenizer, options.stop, turn) if self._tokenizer else None
        return Transcript(Sequence(request), decoding)

    def _request(self, prompt: list[int], options: Options, constraint: Constraint | None, usual: int) -> Request:
        spec = self._spec
        self._check_prompt(prompt)
        spec.check_tokens(*options.logit_bias, *options.stop_token_ids)
        steering = Steering(
            options.repetition_penalty,
            options.frequency_penalty,
            options.presence_penalty,
            options.logit_bias,
            constraint,
        )
        loops = spec.checked_loops(options.loops)
        contrast = None
        if options.contrast and loops > 1:
            check_contrast(spec)
            contrast = Contrast(options.contrast, options.adaptive_contrast)
        return Request(
            prompt,
            max_tokens=min(usual, self._longest_default) if options.max_tokens is None else options.max_tokens,
            loops=loops,
            cutoff=spec.cutoff(options.exit_threshold),
            rule=(options.temperature, min(options.top_k, spec.vocab_size), options.top_p, options.min_p),
            seed=secrets.randbits(63) if options.seed is None else options.seed,
            sample=options.sample,
            stop_ids=self._stop_ids(options),
            steering=None if steering == _NO_STEERING else steering,
            logprobs=options.logprobs,
            prompt_logprobs=options.prompt_logprobs,
            score_from=options.score_from,
            cache_salt=options.cache_salt,
            contrast=contrast,
        )

    def _stop_ids(self, options: Options) -> frozenset[int]:
        """A stop string that is a special token's whole spelling means that token, in reasoning too."""
        asked = set(options.stop_token_ids)
        if options.stop:
            hidden = self._require_tokenizer("a stop string").hidden
            asked.update(token for token, spelling in hidden.items() if spelling in options.stop)
        return frozenset(asked) if options.ignore_eos else self.stop_ids | asked

    def _shrunk_to_fit(self, request: Request) -> Request:
        room = max(1, self._spec.context - len(request.prompt))
        if request.max_tokens > room:
            request = replace(request, max_tokens=room)
        while request.max_tokens > 1 and self._engine.bytes_needed(request) > self._engine.budget:
            request = replace(request, max_tokens=request.max_tokens * 3 // 4)
        return request


def as_list(value: Any) -> Any:
    """A string stays as it is."""
    if isinstance(value, str):
        return value
    if isinstance(value, abc.Mapping | bytes) or not isinstance(value, abc.Iterable):
        raise LooplmError(f"expected a string or a list, not {value!r:.60}")
    return value.tolist() if hasattr(value, "tolist") else list(value)
