"""`LLM`: generates text from a checkpoint, on the tuned kernels."""

import json
import operator
import os
import secrets
import tempfile
import threading
from collections import abc, deque
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from looplm.checkpoint.generation import GENERATION_CONFIG, default_options, generation_config
from looplm.checkpoint.model import Model, checked_dtype
from looplm.checkpoint.reader import Checkpoint, check_fits
from looplm.engine import weights
from looplm.engine.engine import Engine
from looplm.engine.programs import PASS_ROWS
from looplm.engine.sequence import Request, Sequence
from looplm.errors import LooplmError
from looplm.machine import available_memory, usable_cores
from looplm.model.network import Network
from looplm.ops.cpu.pool import Pool
from looplm.options import Options
from looplm.results import Chunk, Result, Stream, Transcript
from looplm.text import TextStream, Tokenizer

Prompt = str | abc.Sequence[int]
Messages = abc.Sequence[abc.Mapping[str, Any]]

QUANTIZED_BITS = {"int8": 8, "int4": 4}
DEFAULT_TOKENS, DEFAULT_CHAT_TOKENS = 256, 4096
MAX_THREADS = 1024
MAX_CHARACTERS_PER_TOKEN = 64  # over a whole prompt; longer text is refused without being tokenised


class LLM:
    """`model` is a folder, a Hugging Face id, "demo", or a model from `load` or `build`. Threads may share an LLM."""

    def __init__(
        self,
        model: str | os.PathLike[str] | Model,
        dtype: torch.dtype | str | None = None,
        quantize: str | None = None,
        speculate: bool = True,
        *,
        initial_state: str | None = None,
        halting: str | dict[str, Any] | None = None,
        kv: str | dict[str, Any] | None = None,
        threads: int | None = None,
        cache_bytes: int | None = None,
        prefill_chunk: int = 128,
    ) -> None:
        if quantize not in (None, *QUANTIZED_BITS):
            raise LooplmError(f"quantize must be int8 or int4, not {quantize!r:.40}")
        threads = min(torch.get_num_threads(), usable_cores()) if threads is None else threads
        _check_range("threads", threads, MAX_THREADS)
        _check_range("prefill_chunk", prefill_chunk, PASS_ROWS)
        if cache_bytes is not None:
            _check_range("cache_bytes", cache_bytes, 1 << 60)
        choices = {"initial_state": initial_state, "halting": halting, "kv": kv}
        source = _InMemory(model, **choices) if isinstance(model, Model) else Checkpoint(model, **choices)
        self.spec = source.spec
        self.tokenizer = source.tokenizer() if isinstance(source, _InMemory) else Tokenizer.from_folder(source.folder)
        settings = source.settings if isinstance(source, _InMemory) else generation_config(source.folder, source.config)
        self._defaults = default_options(settings)
        try:
            Options.merged(self._defaults, {})
        except LooplmError as error:
            raise LooplmError(f"{GENERATION_CONFIG}: {error}") from None
        self._stop_ids = frozenset(
            [*settings.get("eos_token_id", []), *(self.tokenizer.eos_ids if self.tokenizer else [])]
        )

        precise_bits = 8 * checked_dtype(dtype, source.dtype).itemsize
        bits, cache = QUANTIZED_BITS[quantize] if quantize else precise_bits, None
        if quantize and isinstance(source, Checkpoint):
            cache = weights.cache_file(source.folder, source.fingerprint() + repr(self.spec), bits, precise_bits)
        network, pool = Network(self.spec).eval(), Pool(threads)
        self.weight_bytes = weights.install(network, source.read, bits, precise_bits, pool, cache)
        number_bytes = 2 if quantize and dtype is None else precise_bits // 8
        budget = min(int(0.9 * available_memory()), cache_bytes or 1 << 60)
        self.engine = Engine(network, pool, number_bytes, budget, speculate, prefill_chunk)
        self._lock = threading.Lock()
        self._abandoned: deque[Sequence] = deque()

    def generate(self, prompts: Prompt | abc.Sequence[Prompt], **options: Any) -> list[Result]:
        """Continue each prompt, a string or a list of token ids. For `options`, see `Options`."""
        prompts = _as_list(prompts)
        single = isinstance(prompts, str) or (len(prompts) > 0 and not isinstance(prompts[0], abc.Iterable))
        settings = Options.merged(self._defaults, options)
        return self._complete(
            [self._request(self._encode(p), settings) for p in ([prompts] if single else prompts)], settings
        )

    def chat(self, messages: Messages | abc.Sequence[Messages], **options: Any) -> Any:
        """The `Result` of one conversation, or a list for a list of them.

        It also takes `enable_thinking`, `tools`, and in `template_options` any other variable of the chat template.
        """
        messages = _as_list(messages)
        many = len(messages) > 0 and isinstance(messages[0], list | tuple)
        variables = _template_variables(options)
        settings = Options.merged(self._defaults, options)
        prompts = [self._encode_chat(each, variables) for each in (messages if many else [messages])]
        results = self._complete([self._request(prompt, settings, chat=True) for prompt in prompts], settings, True)
        return results if many else results[0]

    def stream(self, prompt: Prompt | Messages, **options: Any) -> Stream:
        """Continue one prompt, or answer one conversation, chunk by chunk."""
        given = _as_list(prompt)
        chat = len(given) > 0 and isinstance(given[0], abc.Mapping)
        ids = self._encode_chat(given, _template_variables(options)) if chat else self._encode(given)
        settings = Options.merged(self._defaults, options)
        transcript = self._transcript(self._request(ids, settings, chat), settings, chat)
        return Stream(self._run([transcript]), transcript.result)

    def _require_tokenizer(self, what: str) -> Tokenizer:
        if not self.tokenizer:
            raise LooplmError(f"{what} needs a tokenizer, and this model has no tokenizer.json; pass token ids")
        return self.tokenizer

    def _check_length(self, characters: int) -> None:
        if characters > MAX_CHARACTERS_PER_TOKEN * self.spec.context:
            raise LooplmError(
                f"{characters} characters are more than the model's context of {self.spec.context} tokens"
            )

    def _encode(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            self._check_length(len(prompt))
            return self._require_tokenizer("a text prompt").encode(prompt) if prompt else []
        try:
            return [operator.index(token) for token in _as_list(prompt)]
        except TypeError:
            raise LooplmError(f"a prompt is a string or a list of token ids, not {prompt!r:.60}") from None

    def _encode_chat(self, messages: Any, variables: dict[str, Any]) -> list[int]:
        self._check_length(sum(len(str(each.get("content"))) for each in messages if isinstance(each, abc.Mapping)))
        return self._require_tokenizer("chat").encode_chat(messages, **variables)

    def _request(self, prompt: list[int], options: Options, chat: bool = False) -> Request:
        if not prompt:
            raise LooplmError("the prompt is empty")
        self.spec.check_tokens(min(prompt), max(prompt))
        room = max(1, self.spec.context - len(prompt))
        request = Request(
            prompt,
            options.max_tokens or min(room, DEFAULT_CHAT_TOKENS if chat else DEFAULT_TOKENS),
            self.spec.checked_loops(options.loops),
            self.spec.cutoff(options.exit_threshold),
            (options.temperature, min(options.top_k, self.spec.vocab_size), options.top_p, options.min_p),
            secrets.randbits(63) if options.seed is None else options.seed,
            stop_ids=frozenset() if options.ignore_eos else self._stop_ids,
            logprobs=options.logprobs,
        )
        while (
            not options.max_tokens and request.max_tokens > 1 and self.engine.bytes_needed(request) > self.engine.budget
        ):
            request = replace(request, max_tokens=request.max_tokens * 3 // 4)  # nobody asked for that many
        self.engine.check(request)
        return request

    def _transcript(self, request: Request, options: Options, chat: bool) -> Transcript:
        tokenizer = self._require_tokenizer("a stop string") if options.stop else self.tokenizer
        text = TextStream(tokenizer, request.prompt, options.stop, split_reasoning=chat) if tokenizer else None
        return Transcript(Sequence(request, list(request.prompt)), text)

    def _complete(self, requests: list[Request], options: Options, chat: bool = False) -> list[Result]:
        transcripts = [self._transcript(request, options, chat) for request in requests]
        for _ in self._run(transcripts):
            pass
        return [transcript.result for transcript in transcripts]

    def _run(self, transcripts: list[Transcript]) -> abc.Generator[Chunk, None, None]:
        """Step the engine, which advances other callers' sequences too, until these have ended."""
        queued, started = deque(transcripts), list[Transcript]()
        try:
            while queued or started:
                with self._lock:
                    while queued and len(self.engine.waiting) < 64:  # so that a step never looks at a whole data set
                        started.append(queued.popleft())
                        self.engine.waiting.append(started[-1].sequence)
                    self._free_abandoned()
                    if not any(map(_has_news, started)):
                        self.engine.step()
                    chunks = [transcript.update() for transcript in started if _has_news(transcript)]
                    for transcript in [each for each in started if each.result.finish_reason]:
                        self.engine.finish(transcript.sequence, "stop")
                        started.remove(transcript)
                        if transcript.result.finish_reason in _FAILURES:
                            raise LooplmError(_FAILURES[transcript.result.finish_reason])
                yield from chunks
        finally:
            # The garbage collector may close a stream in the middle of a step, so this must not wait for the lock.
            self._abandoned += [transcript.sequence for transcript in started]
            if self._lock.acquire(blocking=False):
                try:
                    self._free_abandoned()
                finally:
                    self._lock.release()

    def _free_abandoned(self) -> None:
        while self._abandoned:
            self.engine.finish(self._abandoned.popleft(), "cancelled")


_FAILURES = {
    "error": "the model's logits are not finite: its weights are damaged, or its state has overflowed at this depth",
    "cancelled": "this request was lost when another call on the same LLM was interrupted",
}


class _InMemory:
    """A model from `load` or `build`, read like a checkpoint."""

    def __init__(self, model: Model, **options: Any) -> None:
        self._parameters, self._companions = dict(model.named_parameters()), model.companions
        self.spec, self.dtype = model.spec.with_options(**options), model.embedding.dtype
        check_fits(Network(self.spec), {name: value.shape for name, value in self._parameters.items()})
        self.settings = json.loads(model.companions.get(GENERATION_CONFIG, "{}"))

    def read(self, name: str) -> torch.Tensor:
        return self._parameters[name].detach().to("cpu", copy=True)  # training on must not change this LLM

    def tokenizer(self) -> Tokenizer | None:
        with tempfile.TemporaryDirectory() as folder:
            for name, content in self._companions.items():
                Path(folder, name).write_bytes(content)
            return Tokenizer.from_folder(Path(folder))


def _has_news(transcript: Transcript) -> bool:
    sequence = transcript.sequence
    return len(sequence.output) > len(transcript.result.token_ids) or sequence.finish_reason is not None


def _template_variables(options: dict[str, Any]) -> dict[str, Any]:
    """Take the chat template's variables out of `options`."""
    named = {name: options.pop(name, None) for name in ("enable_thinking", "tools")}
    return (options.pop("template_options", None) or {}) | {k: v for k, v in named.items() if v is not None}


def _as_list(value: Any) -> Any:
    if isinstance(value, abc.Mapping | bytes) or not isinstance(value, abc.Iterable):
        raise LooplmError(f"expected a string or a list, not {value!r:.60}")
    return value if isinstance(value, str) else value.tolist() if hasattr(value, "tolist") else list(value)


def _check_range(name: str, value: object, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= most:
        raise LooplmError(f"{name} must be a whole number from 1 to {most}, not {value!r:.40}")
