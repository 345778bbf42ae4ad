"""`LLM`: generates text from a checkpoint, on the tuned kernels."""

import gc
import logging
import os
from collections import abc
from pathlib import Path
from typing import Any, NamedTuple, Self, Unpack, overload

import torch

from looplm.checkpoint.model import Model
from looplm.engine import MAX_CHUNK, Engine, PrefixFiles
from looplm.engine.drafter_file import Fitted, read_drafter
from looplm.llm.drafters import DrafterLike
from looplm.llm.driver import CLOSED, Driver
from looplm.llm.keywords import ChatKeywords, GenerateKeywords
from looplm.llm.loading import LoadedModel
from looplm.llm.requests import RequestBuilder, as_list
from looplm.llm.results import Result, Stream, Transcript
from looplm.ops.backend import Backend
from looplm.ops.devices import explaining_memory
from looplm.util.errors import LooplmError, check_count
from looplm.util.machine import usable_cores

type Prompt = str | abc.Sequence[int]
type Messages = abc.Sequence[abc.Mapping[str, Any]]

MAX_THREADS = 1024
PREFIX_STORE_BYTES = 20 * 10**9
_MOST_BYTES = 1 << 60


class _Parts(NamedTuple):
    """All that holds an LLM's weights, cache or threads, and that `close` drops."""

    loaded: LoadedModel
    engine: Engine
    requests: RequestBuilder


class LLM:
    """`model` is a folder, a GGUF file, a Hugging Face id, "demo" or a loaded model. Threads may share an LLM."""

    def __init__(
        self,
        model: str | os.PathLike[str] | Model,
        dtype: torch.dtype | str | None = None,
        quantize: str | None = None,
        speculate: bool = True,
        *,
        drafter: DrafterLike = None,
        device: str | torch.device | Backend = "auto",
        initial_state: str | None = None,
        halting: str | dict[str, Any] | None = None,
        kv: str | dict[str, Any] | None = None,
        threads: int | None = None,
        cache_bytes: int | None = None,
        cache_dtype: str | None = None,
        prefill_chunk: int = 128,  # prompt tokens in one pass, 160 at most
        prefix_cache: bool = True,
        prefix_store: str | os.PathLike[str] | None = None,
        prefix_store_bytes: int | None = None,
        store_quantized: bool = True,  # False keeps no packed copy of the weights on disk
    ) -> None:
        threads = checked_threads(threads)
        check_count("prefill_chunk", prefill_chunk, most=MAX_CHUNK, required=True)
        check_count("cache_bytes", cache_bytes, most=_MOST_BYTES)
        prefix_files = _prefix_files(prefix_store, prefix_store_bytes, prefix_cache)
        choices = {"initial_state": initial_state, "halting": halting, "kv": kv}
        loaded = LoadedModel(
            model,
            choices,
            dtype=dtype,
            quantize=quantize,
            cache_dtype=cache_dtype,
            device=device,
            threads=threads,
            store_quantized=store_quantized,
            drafter=drafter if speculate else False,
        )
        self.spec = loaded.spec
        self.tokenizer = loaded.tokenizer
        self.weight_bytes = loaded.weight_bytes
        with explaining_memory("try quantize int4, or device cpu"):
            engine = Engine(
                loaded.network,
                loaded.backend,
                weight_bits=loaded.bits,
                cache_number_bytes=loaded.cache_number_bytes,
                cache_bytes=cache_bytes,
                speculate=speculate,
                chunk=prefill_chunk,
                prefix_cache=prefix_cache,
                drafter=loaded.second_model,
            )
        if prefix_files:
            engine.prefixes.use_disk(prefix_files, loaded.identity())
        self.driver = Driver(engine)
        self.running_on = loaded.running_on
        logging.getLogger("looplm").info("Running on %s.", self.running_on)
        requests = RequestBuilder(engine, self.tokenizer, loaded.generation_config)
        self.stop_ids = requests.stop_ids
        self._parts_if_open: _Parts | None = _Parts(loaded, engine, requests)
        if self.drafter_file and self.engine.can_use_drafter:
            fitted = read_drafter(self.drafter_file, self.spec)
            if fitted:
                self.use_drafter(fitted)

    def close(self) -> None:
        """Free the weights, the cache and the threads now. Requests under way fail, as do later ones."""
        parts = self._parts_if_open
        if parts is None:
            return
        self._parts_if_open = None
        self.driver.close()
        backend = parts.engine.backend
        del parts
        gc.collect()  # the engine's parts refer to one another
        backend.release_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _parts(self) -> _Parts:
        parts = self._parts_if_open
        if parts is None:
            raise LooplmError(CLOSED)
        return parts

    @property
    def _loaded(self) -> LoadedModel:
        return self._parts.loaded

    @property
    def engine(self) -> Engine:
        return self._parts.engine

    @property
    def drafter_file(self) -> Path | None:
        """Where `tune` keeps the drafter of these weights."""
        return self._loaded.drafter_file

    def generate(self, prompts: Prompt | abc.Sequence[Prompt], **options: Unpack[GenerateKeywords]) -> list[Result]:
        """Continue each prompt, a string or a list of token ids."""
        prompts = as_list(prompts)
        single = isinstance(prompts, str) or (len(prompts) > 0 and not isinstance(prompts[0], abc.Iterable))
        return self.complete(self._parts.requests.prompts([prompts] if single else prompts, dict(options)))

    @overload
    def chat(self, messages: Messages, **options: Unpack[ChatKeywords]) -> Result: ...

    @overload
    def chat(self, messages: abc.Sequence[Messages], **options: Unpack[ChatKeywords]) -> list[Result]: ...

    def chat(self, messages: Any, **options: Unpack[ChatKeywords]) -> Result | list[Result]:
        """The `Result` of one conversation, or a list for a list of them."""
        messages = as_list(messages)
        many = len(messages) > 0 and isinstance(messages[0], list | tuple)
        results = self.complete(self._parts.requests.chats(messages if many else [messages], dict(options)))
        return results if many else results[0]

    def stream(self, prompt: Prompt | Messages, **options: Unpack[ChatKeywords]) -> Stream:
        """Continue one prompt, or answer one conversation, chunk by chunk."""
        transcript = self.prepare(prompt, **options)
        return Stream(self.driver.stream(transcript), transcript)

    def prepare(self, prompt: Prompt | Messages, **options: Unpack[ChatKeywords]) -> Transcript:
        """Check and tokenise one prompt or conversation, and run nothing yet."""
        given = as_list(prompt)
        is_chat = len(given) > 0 and isinstance(given[0], abc.Mapping)
        requests = self._parts.requests
        build = requests.chats if is_chat else requests.prompts
        return build([given], dict(options))[0]

    def complete(self, transcripts: list[Transcript]) -> list[Result]:
        """Run what `prepare` gave, in one batch. Each may have options of its own."""
        self.driver.complete(transcripts)
        return [transcript.result for transcript in transcripts]

    def use_drafter(self, fitted: Fitted) -> None:
        """Draft with what `tune` has fitted, and fit nothing more."""
        with self.driver.lock:
            self.engine.use_drafter(fitted, self._loaded.head_rows)

    def update(self, read: abc.Callable[[str], torch.Tensor]) -> None:
        """Take new weights in place, such as from `model.get_parameter`. No request may be under way.

        If it fails, requests are refused until another update succeeds.
        """
        if self._loaded.keeps_file_types:
            raise LooplmError(
                "a quantised GGUF file's weights cannot be updated; open it with dtype float32 or bfloat16"
            )
        with self.driver.changing_weights():
            self._loaded.refill(read)
            self.engine.reload(self._loaded.network)


def checked_threads(threads: int | None) -> int:
    """None is one for each core, unless PyTorch has been told to use fewer."""
    threads = min(torch.get_num_threads(), usable_cores()) if threads is None else threads
    check_count("threads", threads, most=MAX_THREADS)
    return threads


def _prefix_files(folder: object, limit: int | None, prefix_cache: bool) -> PrefixFiles | None:
    if folder is None:
        if limit is not None:
            raise LooplmError("prefix_store_bytes has an effect only with prefix_store")
        return None
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder) or "\0" in str(folder):
        raise LooplmError(f"prefix_store must be the path of a folder, not {folder!r:.40}")
    if not prefix_cache:
        raise LooplmError("prefix_store needs the prefix cache, which is turned off")
    limit = PREFIX_STORE_BYTES if limit is None else limit
    check_count("prefix_store_bytes", limit, most=_MOST_BYTES)
    return PrefixFiles(Path(os.path.expanduser(folder)).absolute(), limit)
