"""`LLM`: generates text from a checkpoint, on the tuned kernels."""

import logging
import os
import threading
from collections import abc, deque
from pathlib import Path
from typing import Any

import torch

from looplm.checkpoint.model import Model
from looplm.engine.drafter_file import Fitted, read_drafter
from looplm.engine.engine import Engine
from looplm.engine.programs import PASS_ROWS
from looplm.engine.sequence import Sequence
from looplm.llm.loading import LoadedModel
from looplm.llm.requests import RequestBuilder, as_list
from looplm.llm.results import Chunk, Result, Stream, Transcript
from looplm.ops.backend import Backend
from looplm.ops.devices import describe, explaining_memory, free_memory
from looplm.util.errors import LooplmError
from looplm.util.machine import usable_cores

type Prompt = str | abc.Sequence[int]
type Messages = abc.Sequence[abc.Mapping[str, Any]]

MAX_THREADS = 1024


class LLM:
    """`model` is a folder, a Hugging Face id, "demo", or a model from `load` or `build`. Threads may share an LLM."""

    def __init__(
        self,
        model: str | os.PathLike[str] | Model,
        dtype: torch.dtype | str | None = None,
        quantize: str | None = None,
        speculate: bool = True,
        *,
        device: str | torch.device | Backend = "auto",
        initial_state: str | None = None,
        halting: str | dict[str, Any] | None = None,
        kv: str | dict[str, Any] | None = None,
        threads: int | None = None,
        cache_bytes: int | None = None,
        cache_dtype: str | None = None,
        prefill_chunk: int = 128,
        prefix_cache: bool = True,
        store_quantized: bool = True,
    ) -> None:
        threads = min(torch.get_num_threads(), usable_cores()) if threads is None else threads
        _check_range("threads", threads, MAX_THREADS)
        _check_range("prefill_chunk", prefill_chunk, PASS_ROWS)
        if cache_bytes is not None:
            _check_range("cache_bytes", cache_bytes, 1 << 60)
        choices = {"initial_state": initial_state, "halting": halting, "kv": kv}
        self._loaded = loaded = LoadedModel(
            model,
            choices,
            dtype=dtype,
            quantize=quantize,
            cache_dtype=cache_dtype,
            device=device,
            threads=threads,
            store_quantized=store_quantized,
        )
        self.spec = loaded.spec
        self.tokenizer = loaded.tokenizer
        self.weight_bytes = loaded.weight_bytes
        backend = loaded.backend
        with explaining_memory("try quantize int4, or device cpu"):
            budget = min(int(0.9 * free_memory(backend.device)), cache_bytes or 1 << 60)
            self.engine = Engine(
                loaded.network,
                backend,
                loaded.bits,
                loaded.cache_number_bytes,
                budget,
                speculate,
                prefill_chunk,
                prefix_cache,
            )
        self.running_on = f"{describe(backend.device)}, with {backend.kernels}"
        logging.getLogger("looplm").info("Running on %s.", self.running_on)
        self._requests = RequestBuilder(self.engine, self.tokenizer, loaded.generation_config)
        self.stop_ids = self._requests.stop_ids
        self._lock = threading.Lock()
        self._abandoned: deque[Sequence] = deque()
        if self.drafter_file and self.engine.fitter is not None:  # noqa: SIM102
            if fitted := read_drafter(self.drafter_file, self.spec):
                self.use_drafter(fitted)

    @property
    def drafter_file(self) -> Path | None:
        """Where `tune` keeps the drafter of these weights."""
        return self._loaded.drafter_file

    def generate(self, prompts: Prompt | abc.Sequence[Prompt], **options: Any) -> list[Result]:
        """Continue each prompt, a string or a list of token ids. For `options`, see `Options`."""
        prompts = as_list(prompts)
        single = isinstance(prompts, str) or (len(prompts) > 0 and not isinstance(prompts[0], abc.Iterable))
        return self.complete(self._requests.prompts([prompts] if single else prompts, options))

    def chat(self, messages: Messages | abc.Sequence[Messages], **options: Any) -> Any:
        """The `Result` of one conversation, or a list for a list of them.

        It also takes `enable_thinking`, `tools`, and in `template_options` any other variable of the chat template.
        """
        messages = as_list(messages)
        many = len(messages) > 0 and isinstance(messages[0], list | tuple)
        results = self.complete(self._requests.chats(messages if many else [messages], options))
        return results if many else results[0]

    def stream(self, prompt: Prompt | Messages, **options: Any) -> Stream:
        """Continue one prompt, or answer one conversation, chunk by chunk."""
        transcript = self.prepare(prompt, **options)
        return Stream(self._run([transcript]), transcript.result)

    def prepare(self, prompt: Prompt | Messages, **options: Any) -> Transcript:
        """Check and tokenise one prompt or conversation, and run nothing yet."""
        given = as_list(prompt)
        is_chat = len(given) > 0 and isinstance(given[0], abc.Mapping)
        return (self._requests.chats if is_chat else self._requests.prompts)([given], options)[0]

    def complete(self, transcripts: list[Transcript]) -> list[Result]:
        """Run what `prepare` gave, in one batch. Each may have options of its own."""
        for _ in self._run(transcripts):
            pass
        return [transcript.result for transcript in transcripts]

    def use_drafter(self, fitted: Fitted) -> None:
        """Draft with what `tune` has fitted, and fit nothing more."""
        with self._lock:
            engine, drafter = self.engine, self.engine.runner.drafter
            assert engine.speculator
            drafter.use_maps(fitted.maps)
            if len(fitted.shortlist) and (head_rows := self._loaded.head_rows(fitted.shortlist)) is not None:
                drafter.use_shortlist(fitted.shortlist, head_rows)
            engine.speculator.forget_drafts()
            engine.fitter = None

    def update(self, read: abc.Callable[[str], torch.Tensor]) -> None:
        """Take new weights in place, such as from `model.get_parameter`. No request may be under way."""
        with self._lock:
            self._free_abandoned()
            if self.engine.running:
                raise LooplmError("the weights cannot change while a request is under way")
            self._loaded.refill(read)
            self.engine.reload(self._loaded.network)

    def _run(self, transcripts: list[Transcript]) -> abc.Generator[Chunk]:
        """Step the engine, which advances other callers' sequences too, until these have ended."""
        queued, started = deque(transcripts), list[Transcript]()
        try:
            while queued or started:
                with self._lock:
                    while queued and len(self.engine.waiting) < 64:  # so that a step never looks at a whole data set
                        started.append(queued.popleft())
                        self.engine.add(started[-1].sequence)
                    self._free_abandoned()
                    if not any(map(_has_news, started)):
                        self.engine.step()
                    chunks = [transcript.update() for transcript in started if _has_news(transcript)]
                    for transcript in [each for each in started if each.result.finish_reason]:
                        self.engine.finish(transcript.sequence, "stop")
                        started.remove(transcript)
                        if transcript.result.finish_reason == "error":
                            raise LooplmError(transcript.sequence.error)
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


def _has_news(transcript: Transcript) -> bool:
    sequence = transcript.sequence
    return len(sequence.output) > len(transcript.result.token_ids) or sequence.finish_reason is not None


def _check_range(name: str, value: object, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= most:
        raise LooplmError(f"{name} must be a whole number from 1 to {most}, not {value!r:.40}")
