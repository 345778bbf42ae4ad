"""llama.cpp as the peer, on random weights in a checkpoint's shape: its time does not depend on their values."""

import hashlib
import logging
import math
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import gguf
import llama_cpp
import numpy as np

from benchmarks.peers.timing import Timing
from looplm.checkpoint.translation import read_spec
from looplm.export.gguf_file import architecture, describe, shapes
from looplm.spec import ModelSpec


def nearest(spec: ModelSpec) -> ModelSpec:
    """The same blocks as llama.cpp can run them. Whatever it lacks is left out, which favours it.

    It loops only whole stacks of Llama's blocks, so a prelude and a coda go, and other loops are unrolled.
    """
    if len(set(spec.mixers)) > 1 or spec.mixers[0].kind != "attention" or spec.mlp.kind == "gelu":
        raise SystemExit("llama.cpp has nothing like this model's blocks to compare with")
    kept = {name: getattr(spec, name) for name in ("vocab_size", "width", "context", "mixers", "mlp", "tied_head")}
    looped = ModelSpec(**kept, shape={"core": spec.shape.core}, loops=spec.loops, carry="norm")
    if architecture(looped) == "nanbeige":
        return looped
    return ModelSpec(**kept, shape={"core": spec.blocks + spec.shape.core * (spec.loops - 1)})


def write_gguf(spec: ModelSpec, kind: str, out: Path) -> None:
    """Write a random GGUF with every matrix stored as `kind`, such as Q8_0 or BF16."""
    matrix_type = gguf.GGMLQuantizationType[kind]
    # A prime number of blocks, so that the rows cut from this tile differ. No value is small enough to be denormal.
    random = np.random.default_rng(0)
    values = random.uniform(0.002, 0.03, (8191, 32)) * random.choice([-1, 1], (8191, 32))
    tile = gguf.quantize(values.astype(np.float32), matrix_type).view(np.uint8).ravel()
    # Each tensor as its type, its shape in bytes and the bytes to repeat.
    tensors = {
        name: (matrix_type, gguf.quant_shape_to_byte_shape(shape, matrix_type), tile)
        if len(shape) > 1
        else (gguf.GGMLQuantizationType.F32, (4 * shape[0],), np.ones(1, np.float32).view(np.uint8))
        for name, shape in shapes(spec).items()
    }

    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=out.parent) as staging:
        unfinished = Path(staging) / out.name
        writer = gguf.GGUFWriter(unfinished, architecture(spec))
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
        describe(writer, spec)
        writer.add_tokenizer_model("none")
        for name, (tensor_type, shape, _) in tensors.items():
            writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), tensor_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for _, shape, data in tensors.values():
            size = math.prod(shape)
            writer.write_tensor_data(np.tile(data, size // len(data) + 1)[:size])
        writer.close()
        unfinished.rename(out)


def cached_gguf(spec: ModelSpec, kind: str, work: Path) -> Path:
    path = work / f"{hashlib.sha256(repr(spec).encode()).hexdigest()[:12]}-{kind}.gguf"
    if not path.exists():
        write_gguf(spec, kind, path)
    return path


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

    def __init__(self, model: Path | ModelSpec, kind: str, threads: int, work: Path) -> None:
        path = cached_gguf(nearest(model if isinstance(model, ModelSpec) else read_spec(model)), kind, work)
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        llama_cpp.llama_backend_init()
        settings = llama_cpp.llama_model_default_params()
        settings.n_gpu_layers = 0
        settings.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE  # mapped weights could be evicted during a rival's turn
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), settings)
        if not self.model:
            raise RuntimeError(f"llama.cpp could not load {path}")
        self.threads = threads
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
