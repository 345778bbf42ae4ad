"""A GGUF file for llama.cpp. Its one architecture with a plain loop is `nanbeige`: a Llama stack run several times."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from looplm.checkpoint.families.common import block_names
from looplm.checkpoint.weights import Weights
from looplm.export.gguf_tokenizer import add_tokenizer
from looplm.export.hf_folder import narrowed
from looplm.model.network import Network
from looplm.model.rope import frequencies
from looplm.spec import ModelSpec, axes

QUANTIZED = {"int8": Type.Q8_0, "int4": Type.Q4_0}
_FLOATS = {torch.float32: Type.F32, torch.float16: Type.F16, torch.bfloat16: Type.BF16}
_MAX_VISITS = 512  # llama.cpp's limit on layers, which counts every visit
_QUANTIZED_AT_ONCE = 1 << 18  # weights; the library makes several float32 temporaries, which should stay in the cache
_LONGEST_ROW = 1 << 13
_RENAMED = {
    "norms_before.0": "attn_norm",
    "mixer.q_norm": "attn_q_norm",
    "mixer.k_norm": "attn_k_norm",
    "mixer.out": "attn_output",
    "norms_before.1": "ffn_norm",
    "mlp.router": "ffn_gate_inp",
}


def refusal(spec: ModelSpec) -> str | None:
    return next((f"llama.cpp has {reason}" for broken, reason in _rules(spec) if broken), None)


def _rules(spec: ModelSpec) -> Iterator[tuple[bool, str]]:
    mixer, mlp, rope, shape = spec.mixers[0], spec.mlp, spec.positions, spec.shape
    yield spec.norms != "before", f"no loop over blocks with norms '{spec.norms}'"
    yield spec.carry.kind not in ("none", "norm"), f"no carry '{spec.carry.kind}' between loops"
    yield spec.conditioning.kind != "none", f"no conditioning '{spec.conditioning.kind}' on the loop"
    yield spec.halting.kind != "fixed", f"no halting '{spec.halting.kind}'"
    yield spec.kv.kind not in ("per-loop", "active"), f"no kv '{spec.kv.kind}'"
    yield len(set(spec.mixers)) > 1 or mixer.kind != "attention", "no loop over blocks that are not all attention"
    yield not isinstance(rope, axes.Rope) or rope.adjacent, "these architectures only with Llama's RoPE"
    assert isinstance(mixer, axes.Attention) and isinstance(rope, axes.Rope)
    extras = mixer.window or mixer.qk_bias or mixer.output_gate or mixer.qk_norm == "all"
    yield bool(extras), "no loop over attention with a window, a bias, a gate or a norm across heads"
    yield mlp.kind == "gelu" or spec.embed_scale != 1, "no loop with a GELU MLP or a scaled embedding"
    if isinstance(mlp, axes.Experts):
        yield not mlp.renormalize or mixer.qk_norm == "none", "Qwen3's experts only, with their weights renormalised"
    if isinstance(yarn := rope.scaling, axes.Yarn):
        usual = axes.Yarn(factor=yarn.factor, original_context=yarn.original_context)
        yield yarn != usual, "YaRN only with its default betas and attention factor"
    elif rope.scaling:
        yield mixer.qk_norm != "none", "Llama 3's RoPE scaling only for Llama's blocks"
    if spec.loops > 1 or spec.carry.kind == "norm":
        yield mixer.qk_norm != "none", "no loop over Qwen3's blocks, which norm their queries and keys"
        yield bool(shape.prelude or shape.coda), "no blocks before or after its loop"
        yield shape.order == "sequence" and shape.core > 1, "no loop around each single block"
    yield spec.blocks * spec.loops > _MAX_VISITS, f"at most {_MAX_VISITS} block applications"


def architecture(spec: ModelSpec) -> str:
    if isinstance(spec.mlp, axes.Experts):
        return "qwen3moe"
    return "qwen3" if _attention(spec).qk_norm != "none" else "nanbeige" if spec.loops > 1 else "llama"


def describe(writer: gguf.GGUFWriter, spec: ModelSpec) -> None:
    """All metadata but the tokenizer's."""
    mixer, rope = _attention(spec), spec.positions
    assert isinstance(rope, axes.Rope)
    writer.add_block_count(spec.blocks)
    writer.add_context_length(spec.context)
    writer.add_vocab_size(spec.vocab_size)
    writer.add_embedding_length(spec.width)
    writer.add_feed_forward_length(spec.mlp.width)
    writer.add_head_count(mixer.heads)
    writer.add_head_count_kv(mixer.kv_heads)
    writer.add_key_length(mixer.head_dim)
    writer.add_value_length(mixer.head_dim)
    writer.add_layer_norm_rms_eps(spec.norm_eps)
    writer.add_rope_dimension_count(mixer.head_dim)
    writer.add_rope_freq_base(rope.theta)
    if isinstance(rope.scaling, axes.Yarn):
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope.scaling.factor)
        writer.add_rope_scaling_orig_ctx_len(rope.scaling.original_context)
    if isinstance(spec.mlp, axes.Experts):
        writer.add_expert_count(spec.mlp.count)
        writer.add_expert_used_count(spec.mlp.top_k)
        writer.add_expert_feed_forward_length(spec.mlp.width)
    if writer.arch == "nanbeige":
        writer.add_uint32("nanbeige.num_loops", spec.loops)
        writer.add_bool("nanbeige.skip_loop_final_norm", spec.carry.kind != "norm")


def shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """Each tensor of the file, in order."""
    empty = Weights(spec, Network(spec).get_parameter, torch.float32, {})
    return {f"{name}.weight": tuple(value.shape) for name, value in _tensors(empty)}


def write(source: Weights, path: Path, quantize: str | None) -> str:
    spec, plain = source.spec, _FLOATS[source.dtype]
    main = QUANTIZED[quantize] if quantize else plain
    writer = gguf.GGUFWriter(path, architecture(spec))
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if main == Type.F32 else f"MOSTLY_{main.name}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    describe(writer, spec)
    add_tokenizer(writer, source.companions, spec.vocab_size)
    types = {}
    for name, shape in shapes(spec).items():
        types[name] = _tensor_type(name, shape, main, plain)
        in_bytes = gguf.quant_shape_to_byte_shape(shape, types[name])
        writer.add_tensor_info(name, in_bytes, np.dtype(np.uint8), math.prod(in_bytes), types[name])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for (name, value), kind in zip(_tensors(source), types.values(), strict=True):
            writer.write_tensor_data(_encoded(name, value, kind))
    finally:
        writer.close()
    return writer.arch


def _tensor_type(name: str, shape: tuple[int, ...], main: Type, plain: Type) -> Type:
    if len(shape) == 1 or "ffn_gate_inp" in name:
        return Type.F32
    if shape[-1] % gguf.GGML_QUANT_SIZES[main][0]:
        return plain
    return Type.Q8_0 if main == Type.Q4_0 and not name.startswith("blk.") else main  # the head suffers most at 4 bits


def _encoded(name: str, value: Tensor, kind: Type) -> np.ndarray:
    for dtype, floats in _FLOATS.items():
        if kind == floats:
            return narrowed(value, dtype, name).contiguous().view(torch.uint8).numpy()
    # Blocks follow each other across rows, and the library takes 16 rows at a time, so longer rows mean fewer calls.
    rows = value.reshape(-1, math.gcd(value.numel(), _LONGEST_ROW))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        parts = rows.split(_QUANTIZED_AT_ONCE // rows.shape[1])
        return np.concatenate(list(pool.map(lambda part: gguf.quantize(_widened(part), kind), parts)))


def _widened(value: Tensor) -> np.ndarray:
    """Without PyTorch's threads, which would spin against the pool's."""
    if value.dtype == torch.bfloat16:
        return (value.view(torch.uint16).numpy().astype(np.uint32) << 16).view(np.float32)
    return value.numpy().astype(np.float32, copy=False)


def _tensors(source: Weights) -> Iterator[tuple[str, Tensor]]:
    spec, read, mixer = source.spec, source.read, _attention(source.spec)
    yield "token_embd", read("embedding")
    yield "output_norm", read("stages.0.carry.norm.weight" if spec.carry.kind == "norm" else "norm.weight")
    if not spec.tied_head:
        yield "output", read("head.weight")
    if isinstance(rope := spec.positions, axes.Rope) and isinstance(rope.scaling, axes.Llama3Scaling):
        yield "rope_freqs", frequencies(rope.replace(scaling=None), mixer.head_dim) / frequencies(rope, mixer.head_dim)
    experts = isinstance(spec.mlp, axes.Experts)
    absent = ["mlp.router"] * (not experts) + ["mixer.q_norm", "mixer.k_norm"] * (mixer.qk_norm == "none")
    ours, theirs = ("", "_exps") if experts else (".weight", "")
    heads = (mixer.heads, mixer.kv_heads, mixer.kv_heads)
    for index, block in enumerate(block_names(spec)):
        q, k, v = read(f"{block}.mixer.qkv.weight").split([count * mixer.head_dim for count in heads])
        if mixer.qk_norm == "none":  # llama.cpp rotates adjacent channels for Llama's blocks, and halves for Qwen3's
            q, k = (x.unflatten(0, (-1, 2, mixer.head_dim // 2)).transpose(1, 2).flatten(0, 2) for x in (q, k))
        gate, up = read(f"{block}.mlp.up{ours}").chunk(2, -2)
        own = {"attn_q": q, "attn_k": k, "attn_v": v, f"ffn_gate{theirs}": gate, f"ffn_up{theirs}": up}
        own[f"ffn_down{theirs}"] = read(f"{block}.mlp.down{ours}")
        own |= {new: read(f"{block}.{old}.weight") for old, new in _RENAMED.items() if old not in absent}
        yield from ((f"blk.{index}.{name}", value) for name, value in own.items())


def _attention(spec: ModelSpec) -> axes.Attention:
    assert isinstance(spec.mixers[0], axes.Attention)
    return spec.mixers[0]
