"""`LLM`: generates text from a checkpoint, on the tuned kernels."""

import json
import logging
import os
import threading
from collections import abc, deque
from typing import Any

import torch

from looplm.checkpoint.generation import GENERATION_CONFIG, generation_config
from looplm.checkpoint.model import Model, checked_dtype
from looplm.checkpoint.reader import Checkpoint, check_fits
from looplm.devices import describe, explaining_memory, free_memory, open_backend
from looplm.engine import weights
from looplm.engine.drafter_file import Fitted, drafter_file, read_drafter
from looplm.engine.engine import Engine
from looplm.engine.programs import PASS_ROWS
from looplm.engine.sequence import Sequence
from looplm.engine.weights import QUANTIZED_BITS
from looplm.errors import LooplmError
from looplm.intake import Intake, as_list
from looplm.machine import usable_cores
from looplm.model.network import Network
from looplm.ops.backend import Backend
from looplm.ops.cpu.backend import CpuBackend
from looplm.results import Chunk, Result, Stream, Transcript
from looplm.text import Tokenizer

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
        if quantize not in (None, *QUANTIZED_BITS):
            raise LooplmError(f"quantize must be one of {', '.join(QUANTIZED_BITS)}, not {quantize!r:.40}")
        if cache_dtype not in (None, "int8"):
            raise LooplmError(f"cache_dtype must be int8, not {cache_dtype!r:.40}")
        threads = min(torch.get_num_threads(), usable_cores()) if threads is None else threads
        _check_range("threads", threads, MAX_THREADS)
        _check_range("prefill_chunk", prefill_chunk, PASS_ROWS)
        if cache_bytes is not None:
            _check_range("cache_bytes", cache_bytes, 1 << 60)
        choices = {"initial_state": initial_state, "halting": halting, "kv": kv}
        source = _InMemory(model, **choices) if isinstance(model, Model) else Checkpoint(model, **choices)
        self.spec = source.spec
        if isinstance(source, _InMemory):
            self.tokenizer, settings = Tokenizer.from_files(source.companions), source.settings
        else:
            self.tokenizer = Tokenizer.from_folder(source.folder)
            settings = generation_config(source.folder, source.config)

        self._checkpoint = checkpoint = source if isinstance(source, Checkpoint) else None
        precise_bits = 8 * checked_dtype(dtype, source.dtype).itemsize
        bits = QUANTIZED_BITS[quantize] if quantize else precise_bits
        number_bytes = 1 if cache_dtype else 2 if quantize and dtype is None else precise_bits // 8
        calibration, stored, self.drafter_file = weights.calibration_for(quantize, checkpoint), None, None
        if checkpoint:
            state = checkpoint.fingerprint() + repr(self.spec)
            self.drafter_file = drafter_file(checkpoint.folder, state)
            if quantize and store_quantized:
                stored = weights.cache_file(checkpoint.folder, state, bits, precise_bits, calibration)

        self._network = network = Network(self.spec).eval()
        device = "cpu" if (cache_dtype or calibration) and device == "auto" else device
        backend = open_backend(device, threads, bool(quantize), sum(x.numel() for x in network.parameters()), bits)
        if cache_dtype and not isinstance(backend, CpuBackend):
            raise LooplmError("an int8 cache needs device cpu")
        with explaining_memory("try quantize int4, or device cpu"):
            self.weight_bytes = weights.install(network, source.read, bits, precise_bits, backend, stored, calibration)
            budget = min(int(0.9 * free_memory(backend.device)), cache_bytes or 1 << 60)
            self.engine = Engine(network, backend, bits, number_bytes, budget, speculate, prefill_chunk, prefix_cache)
        self.running_on = f"{describe(backend.device)}, with {backend.kernels}"
        logging.getLogger("looplm").info("Running on %s.", self.running_on)
        self._intake = Intake(self.engine, self.tokenizer, settings)
        self.stop_ids = self._intake.stop_ids
        self._lock = threading.Lock()
        self._abandoned: deque[Sequence] = deque()
        if self.drafter_file and self.engine.fitter is not None:  # noqa: SIM102
            if fitted := read_drafter(self.drafter_file, self.spec):
                self.use_drafter(fitted)

    def generate(self, prompts: Prompt | abc.Sequence[Prompt], **options: Any) -> list[Result]:
        """Continue each prompt, a string or a list of token ids. For `options`, see `Options`."""
        prompts = as_list(prompts)
        single = isinstance(prompts, str) or (len(prompts) > 0 and not isinstance(prompts[0], abc.Iterable))
        return self.complete(self._intake.prompts([prompts] if single else prompts, options))

    def chat(self, messages: Messages | abc.Sequence[Messages], **options: Any) -> Any:
        """The `Result` of one conversation, or a list for a list of them.

        It also takes `enable_thinking`, `tools`, and in `template_options` any other variable of the chat template.
        """
        messages = as_list(messages)
        many = len(messages) > 0 and isinstance(messages[0], list | tuple)
        results = self.complete(self._intake.chats(messages if many else [messages], options))
        return results if many else results[0]

    def stream(self, prompt: Prompt | Messages, **options: Any) -> Stream:
        """Continue one prompt, or answer one conversation, chunk by chunk."""
        transcript = self.prepare(prompt, **options)
        return Stream(self._run([transcript]), transcript.result)

    def prepare(self, prompt: Prompt | Messages, **options: Any) -> Transcript:
        """Check and tokenise one prompt or conversation, and run nothing yet."""
        given = as_list(prompt)
        is_chat = len(given) > 0 and isinstance(given[0], abc.Mapping)
        return (self._intake.chats if is_chat else self._intake.prompts)([given], options)[0]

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
            if len(fitted.shortlist) and self._checkpoint:
                head = self._checkpoint.read("embedding" if self.spec.tied_head else "head.weight")
                drafter.use_shortlist(fitted.shortlist, head[fitted.shortlist])
            engine.speculator.forget_drafts()
            engine.fitter = None

    def update(self, read: abc.Callable[[str], torch.Tensor]) -> None:
        """Take new weights in place, such as from `model.get_parameter`. No request may be under way."""
        with self._lock:
            self._free_abandoned()
            if self.engine.running:
                raise LooplmError("the weights cannot change while a request is under way")
            weights.refill(self._network, read, self.engine.backend)
            self.engine.reload(self._network)
            self._checkpoint = self.drafter_file = None  # these weights are no longer those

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


class _InMemory:
    """A model from `load` or `build`, read like a checkpoint."""

    def __init__(self, model: Model, **options: Any) -> None:
        self._parameters, self.companions = dict(model.named_parameters()), model.companions
        self.spec, self.dtype = model.spec.with_options(**options), model.embedding.dtype
        check_fits(Network(self.spec), {name: value.shape for name, value in self._parameters.items()})
        self.settings = json.loads(model.companions.get(GENERATION_CONFIG, "{}"))

    def read(self, name: str) -> torch.Tensor:
        return self._parameters[name].detach().to("cpu", copy=True)  # training on must not change this LLM


def _has_news(transcript: Transcript) -> bool:
    sequence = transcript.sequence
    return len(sequence.output) > len(transcript.result.token_ids) or sequence.finish_reason is not None


def _check_range(name: str, value: object, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= most:
        raise LooplmError(f"{name} must be a whole number from 1 to {most}, not {value!r:.40}")
