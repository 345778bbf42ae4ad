"""Checks a prompt and its options, and makes a sequence of them that the engine can take."""

import operator
import secrets
from collections import abc
from dataclasses import replace
from typing import Any

from looplm.checkpoint.generation import GENERATION_CONFIG, default_options
from looplm.engine.engine import Engine
from looplm.engine.sequence import Request, Sequence, Steering
from looplm.llm.options import Options
from looplm.llm.results import Transcript
from looplm.text import TextStream, Tokenizer
from looplm.util.errors import LooplmError

DEFAULT_TOKENS, DEFAULT_CHAT_TOKENS = 256, 4096
MAX_CHARACTERS_PER_TOKEN = 64  # over a whole prompt; longer text is refused without being tokenised


class RequestBuilder:
    """It changes nothing in the engine, so any thread may use it."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer | None, generation_config: dict[str, Any]) -> None:
        self._engine, self._spec, self._tokenizer = engine, engine.spec, tokenizer
        self._defaults = default_options(generation_config)
        try:
            Options.merged(self._defaults, {})
        except LooplmError as error:
            raise LooplmError(f"{GENERATION_CONFIG}: {error}") from None
        # A model that was trained on plain text never ends its turn, and would fill the context with one answer.
        trained = generation_config.get("trained_context")
        self._longest_default = trained if isinstance(trained, int) and trained > 0 else DEFAULT_CHAT_TOKENS
        eos_ids = tokenizer.eos_ids if tokenizer else frozenset()
        self.stop_ids: frozenset[int] = eos_ids.union(generation_config.get("eos_token_id", []))

    def prompts(self, prompts: abc.Iterable[Any], options: dict[str, Any]) -> list[Transcript]:
        settings = Options.merged(self._defaults, options)
        return [self._transcript(self._encode(prompt), settings, chat=False) for prompt in prompts]

    def chats(self, chats: abc.Iterable[Any], options: dict[str, Any]) -> list[Transcript]:
        options = dict(options)
        named = {name: value for name in ("enable_thinking", "tools") if (value := options.pop(name, None)) is not None}
        variables = (options.pop("template_options", None) or {}) | named
        settings = Options.merged(self._defaults, options)
        return [self._transcript(self._encode_chat(chat, variables), settings, chat=True) for chat in chats]

    def _require_tokenizer(self, what: str) -> Tokenizer:
        if not self._tokenizer:
            raise LooplmError(f"{what} needs a tokenizer, and this model has no tokenizer.json; pass token ids")
        return self._tokenizer

    def _check_length(self, characters: int) -> None:
        if characters > MAX_CHARACTERS_PER_TOKEN * (context := self._spec.context):
            raise LooplmError(f"{characters} characters are more than the model's context of {context} tokens")

    def _encode(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            self._check_length(len(prompt))
            return self._require_tokenizer("a text prompt").encode(prompt) if prompt else []
        try:
            return [operator.index(token) for token in as_list(prompt)]
        except TypeError:
            raise LooplmError(f"a prompt is a string or a list of token ids, not {prompt!r:.60}") from None

    def _encode_chat(self, messages: Any, variables: dict[str, Any]) -> list[int]:
        messages = as_list(messages)
        self._check_length(sum(len(str(each.get("content"))) for each in messages if isinstance(each, abc.Mapping)))
        return self._require_tokenizer("chat").encode_chat(messages, **variables)

    def _transcript(self, prompt: list[int], options: Options, chat: bool) -> Transcript:
        request = self._request(prompt, options, chat)
        tokenizer = self._require_tokenizer("a stop string") if options.stop else self._tokenizer
        text = TextStream(tokenizer, prompt, options.stop, split_reasoning=chat) if tokenizer else None
        return Transcript(Sequence(request, list(prompt)), text)

    def _request(self, prompt: list[int], options: Options, chat: bool) -> Request:
        spec, engine = self._spec, self._engine
        if not prompt:
            raise LooplmError("the prompt is empty")
        spec.check_tokens(min(prompt), max(prompt), *options.logit_bias)
        penalties = options.repetition_penalty, options.frequency_penalty, options.presence_penalty
        steering = Steering(*penalties, options.logit_bias, options.constraint)
        usual = DEFAULT_CHAT_TOKENS if chat else DEFAULT_TOKENS
        request = Request(
            prompt,
            min(usual, self._longest_default) if options.max_tokens is None else options.max_tokens,
            spec.checked_loops(options.loops),
            spec.cutoff(options.exit_threshold),
            (options.temperature, min(options.top_k, spec.vocab_size), options.top_p, options.min_p),
            secrets.randbits(63) if options.seed is None else options.seed,
            options.sample,
            stop_ids=frozenset() if options.ignore_eos else self.stop_ids,
            steering=None if steering == Steering(1, 0, 0, {}, None) else steering,
            logprobs=options.logprobs,
            prompt_logprobs=options.prompt_logprobs,
            score_from=options.score_from,
        )
        if options.max_tokens is None or options.cap_tokens:
            request = replace(request, max_tokens=min(request.max_tokens, max(1, spec.context - len(prompt))))
            while request.max_tokens > 1 and engine.bytes_needed(request) > engine.budget:
                request = replace(request, max_tokens=request.max_tokens * 3 // 4)
        engine.check(request)
        return request


def as_list(value: Any) -> Any:
    """A string stays as it is."""
    if isinstance(value, abc.Mapping | bytes) or not isinstance(value, abc.Iterable):
        raise LooplmError(f"expected a string or a list, not {value!r:.60}")
    return value if isinstance(value, str) else value.tolist() if hasattr(value, "tolist") else list(value)
