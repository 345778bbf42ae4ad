"""llama.cpp as the peer, on random weights in a checkpoint's shape: its time does not depend on their values."""

import logging
from pathlib import Path
from time import perf_counter

import llama_cpp

from benchmarks.peers.random_gguf import model_gguf, nearest
from benchmarks.peers.timing import Timing
from looplm.checkpoint.translation import read_spec
from looplm.spec import ModelSpec


def set_row(batch: llama_cpp.llama_batch, row: int, token: int, position: int, sequence: int = 0) -> None:
    """A token whose logits are wanted."""
    batch.token[row] = token
    batch.pos[row] = position
    batch.logits[row] = True
    batch.n_seq_id[row] = 1
    batch.seq_id[row][0] = sequence


def decode(context: llama_cpp.llama_context_p, batch: llama_cpp.llama_batch) -> None:
    status = llama_cpp.llama_decode(context, batch)
    if status:
        raise RuntimeError(f"llama_decode failed with status {status}")
    llama_cpp.llama_synchronize(context)


class LlamaCpp:
    """Drives the C interface directly, so that no wrapper's work and no sampling is charged to the peer.

    Settings that are left alone (repacking on, an f16 cache, micro-batches of 512) were as fast as any tried.
    """

    def __init__(self, model: Path | ModelSpec, kind: str, threads: int, work: Path, cache: str = "F16") -> None:
        """A GGUF file is run as it is. Of any other `model`, a random file of the type `kind` is made in `work`."""
        path = model
        if not (isinstance(model, Path) and model.is_file()):
            path = model_gguf(nearest(model if isinstance(model, ModelSpec) else read_spec(model)), kind, work)
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        llama_cpp.llama_backend_init()
        settings = llama_cpp.llama_model_default_params()
        settings.n_gpu_layers = 0
        settings.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE  # mapped weights could be evicted during a rival's turn
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), settings)
        if not self.model:
            raise RuntimeError(f"llama.cpp could not load {path}")
        self.threads = threads
        self.cache_type = getattr(llama_cpp, f"GGML_TYPE_{cache}")
        self.context = None
        self.context_job: tuple[int, int] | None = None

    def run(self, prompt_ids: list[int], new_tokens: int) -> Timing:
        """Time prefill with `new_tokens=1` and decoding in a separate run, and each gets its own best settings."""
        if self.context_job != (len(prompt_ids), new_tokens):
            self._make_context(len(prompt_ids), new_tokens)
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), True)
        began = perf_counter()
        self._decode(prompt_ids)
        prefilled = perf_counter()
        for step in range(new_tokens - 1):
            self._decode([prompt_ids[step % len(prompt_ids)]])
        return Timing(prefilled - began, perf_counter() - prefilled)

    def close(self) -> None:
        self._free_context()
        if self.model:
            llama_cpp.llama_model_free(self.model)
            self.model = None

    def _make_context(self, prompt_tokens: int, new_tokens: int) -> None:
        # On a CPU, flash attention speeds up prefill but slows decoding as the context grows.
        self._open(self._settings(prompt_tokens + new_tokens, flash=new_tokens <= 2))
        self.context_job = prompt_tokens, new_tokens
        self._decode([0])  # starts the threads, off the clock

    def _settings(self, tokens: int, flash: bool) -> llama_cpp.llama_context_params:
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = tokens
        settings.n_threads = settings.n_threads_batch = self.threads
        settings.type_k = settings.type_v = self.cache_type
        settings.flash_attn_type = (
            llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash else llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        return settings

    def _open(self, settings: llama_cpp.llama_context_params) -> None:
        self._free_context()
        self.context = llama_cpp.llama_init_from_model(self.model, settings)
        if not self.context:
            raise RuntimeError(f"llama.cpp could not make a context of {settings.n_ctx} tokens")

    def _free_context(self) -> None:
        if self.context:
            llama_cpp.llama_free(self.context)
        self.context = self.context_job = None

    def _decode(self, ids: list[int]) -> None:
        tokens = (llama_cpp.llama_token * len(ids))(*ids)
        # A batch made this way asks for the last position's logits only.
        decode(self.context, llama_cpp.llama_batch_get_one(tokens, len(ids)))
