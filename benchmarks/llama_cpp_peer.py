"""llama.cpp as the peer, on random weights in a checkpoint's shape: its time does not depend on their values."""

import hashlib
import json
import logging
import math
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import gguf
import llama_cpp
import numpy as np

from benchmarks.eager import head_size, loop_count
from benchmarks.timing import Timing

KINDS = ("Q8_0", "Q4_0", "BF16", "F16")
# llama.cpp has no Ouro. Its Nanbeige does the same work, less two norms a block.
ARCHITECTURES = {"ouro": "nanbeige", "nanbeige": "nanbeige", "llama": "llama", "qwen3": "qwen3"}


def write_gguf(folder: Path, kind: str, out: Path) -> None:
    """Write a GGUF in the shape of `folder`'s config, with every matrix stored as `kind`."""
    config = json.loads((folder / "config.json").read_text())
    if (model_type := config.get("model_type")) not in ARCHITECTURES:
        raise ValueError(f"the llama.cpp peer runs {', '.join(ARCHITECTURES)}, not {model_type!r}")
    if kind not in KINDS:
        raise ValueError(f"the llama.cpp peer stores weights as {', '.join(KINDS)}, not {kind!r}")
    config.setdefault("num_key_value_heads", config["num_attention_heads"])
    matrix_type = gguf.GGMLQuantizationType[kind]
    # A prime number of blocks, so that the rows cut from this tile differ. No value is small enough to be denormal.
    random = np.random.default_rng(0)
    values = random.uniform(0.002, 0.03, (8191, 32)) * random.choice([-1, 1], (8191, 32))
    tile = gguf.quantize(values.astype(np.float32), matrix_type).view(np.uint8).ravel()
    # Each tensor as its type, its shape in bytes and the bytes to repeat.
    tensors = {
        f"{name}.weight": (matrix_type, gguf.quant_shape_to_byte_shape(shape, matrix_type), tile)
        if len(shape) == 2
        else (gguf.GGMLQuantizationType.F32, (4 * shape[0],), np.ones(1, np.float32).view(np.uint8))
        for name, shape in _shapes(config).items()
    }

    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=out.parent) as staging:
        unfinished = Path(staging) / out.name
        writer = gguf.GGUFWriter(unfinished, ARCHITECTURES[model_type])
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
        _describe(writer, config)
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


def _describe(writer: gguf.GGUFWriter, config: dict) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_size(config))
    writer.add_value_length(head_size(config))
    writer.add_rope_dimension_count(head_size(config))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    if writer.arch == "nanbeige":
        writer.add_uint32("nanbeige.num_loops", loop_count(config))
        writer.add_bool("nanbeige.skip_loop_final_norm", bool(config.get("skip_loop_final_norm")))


def _shapes(config: dict) -> dict[str, tuple[int, ...]]:
    width, inner, head = config["hidden_size"], config["intermediate_size"], head_size(config)
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    block = {
        "attn_norm": (width,),
        "attn_q": (queries, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, queries),
        "ffn_norm": (width,),
        "ffn_gate": (inner, width),
        "ffn_up": (inner, width),
        "ffn_down": (width, inner),
    }
    if config["model_type"] == "qwen3":
        block |= {"attn_q_norm": (head,), "attn_k_norm": (head,)}
    shapes = {"token_embd": (config["vocab_size"], width), "output_norm": (width,)}
    if not config.get("tie_word_embeddings"):
        shapes["output"] = shapes["token_embd"]
    return shapes | {f"blk.{i}.{name}": s for i in range(config["num_hidden_layers"]) for name, s in block.items()}


def cached_gguf(folder: Path, kind: str, work: Path) -> Path:
    # Folder names can collide, so the config is part of the file's name.
    digest = hashlib.sha256((folder / "config.json").read_bytes()).hexdigest()[:8]
    path = work / f"{folder.name}-{digest}-{kind}.gguf"
    if not path.exists():
        write_gguf(folder, kind, path)
    return path


class LlamaCpp:
    """Drives the C interface directly, so that no wrapper's work and no sampling is charged to the peer.

    Settings that are left alone (repacking on, an f16 cache, micro-batches of 512) were as fast as any tried.
    """

    def __init__(self, folder: Path, kind: str, threads: int, work: Path) -> None:
        path = cached_gguf(folder, kind, work)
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
        self._free_context()
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = prompt_tokens + new_tokens
        settings.n_threads = settings.n_threads_batch = self.threads
        # On a CPU, flash attention speeds up prefill but slows decoding as the context grows.
        settings.flash_attn_type = (
            llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED if new_tokens <= 2 else llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        self.context = llama_cpp.llama_init_from_model(self.model, settings)
        if not self.context:
            raise RuntimeError(f"llama.cpp could not make a context of {settings.n_ctx} tokens")
        self.context_job = prompt_tokens, new_tokens
        self._decode([0])  # starts the threads, off the clock

    def _free_context(self) -> None:
        if self.context:
            llama_cpp.llama_free(self.context)
        self.context = self.context_job = None

    def _decode(self, ids: list[int]) -> None:
        tokens = (llama_cpp.llama_token * len(ids))(*ids)
        # A batch made this way asks for the last position's logits only.
        if status := llama_cpp.llama_decode(self.context, llama_cpp.llama_batch_get_one(tokens, len(ids))):
            raise RuntimeError(f"llama_decode failed with status {status}")
        llama_cpp.llama_synchronize(self.context)
