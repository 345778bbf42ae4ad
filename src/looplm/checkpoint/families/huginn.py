"""Huginn, and the retrofitted Llama and OLMo models, which share its model type but keep their own blocks."""

import math
from collections.abc import Collection

from looplm.checkpoint.config import Config
from looplm.checkpoint.families.common import Piece, Sources, Translation, block_names
from looplm.checkpoint.families.rope import ROPE_KEYS, Positions, rope
from looplm.spec import ModelSpec
from looplm.spec.axes import MAX_LOOPS, Attention

_EMBEDDING = "transformer.wte.weight"
_HEAD = "lm_head.weight"
_STORED_NORMS = {  # the attribute that norm_1, norm_2, ... become
    "around-sum": ("norms_before.0", "norms_after.0", "norms_before.1", "norms_after.1"),
    "before": ("norms_before.0", "norms_before.1"),
    "after-branch": ("norms_after.0", "norms_after.1"),
}


def huginn(config: Config, tensors: Collection[str]) -> Translation:
    config.only(
        architecture_class_name="RecurrentGPT",
        block_class_name="SandwichBlock",
        norm_class_name="RMSNorm_llama",
        mlp_class_name="GatedMLP",
        nonlin_name="SiLU",
        injection_type="linear",
        state_init="like-init",
    )
    config.off("bias", "test_time_noise")
    config.ignore(["init_strategy", "init_orthogonal", "sampling_scheme", "activation_checkpoint_impl"])
    config.ignore(["mean_backprop_depth", "effective_expected_depth", "padding_multiple", "n_layers"])
    config.ignore(["num_hidden_layers", "test_time_noise_type"])
    width = config.size("n_embd")
    heads = config.size("n_heads")
    head_dim = config.size("head_dim", width // heads)
    loops = config.size("mean_recurrence")
    tied = config.get("tie_embeddings", bool, config.get("tie_word_embeddings", bool, False))
    config.only(hidden_size=width, num_attention_heads=heads)
    qk_bias = config.get("qk_bias", bool, False)
    init = config.section("init_values")
    init.ignore(["embedding", "out_proj"])
    scale = init.get("embed_scale", float, math.sqrt(width))
    std = init.get("std", float, math.sqrt(2 / 5 / width))
    context = config.size("block_size", config.size("max_position_embeddings", 4096))
    base = config.get("rope_base", float, 50000)

    # Only the tensors tell the three kinds apart. From a config alone, the q and k biases mark the original.
    original = "transformer.core_block.0.norm_3.weight" in tensors if tensors else qk_bias
    olmo = "transformer.core_block.0.attn.q_norm.weight" in tensors
    if original:
        config.ignore(ROPE_KEYS)
        positions = Positions({"kind": "rope", "theta": base, "adjacent": True}, context)
        norms = "around-sum"
    else:
        # A retrofit inherits Huginn's block_size, and keeps the RoPE and the context of the model that it came from.
        positions = rope(config, max(context, config.size("max_position_embeddings", context)), head_dim)
        norms = "after-branch" if olmo else "before"
    attention = {
        "kind": "attention",
        "heads": heads,
        "kv_heads": config.size("num_key_value_heads", heads),
        "head_dim": head_dim,
        "qk_bias": qk_bias,
        "qk_norm": "all" if olmo else "none",
    }
    spec = ModelSpec(
        vocab_size=config.size("padded_vocab_size", config.size("vocab_size")),
        width=width,
        context=positions.context,
        shape={
            "prelude": config.get("n_layers_in_prelude", int),
            "core": config.size("n_layers_in_recurrent_block"),
            "coda": config.get("n_layers_in_coda", int),
        },
        mixers=[attention],
        mlp={"kind": "swiglu", "width": config.size("intermediate_size")},
        norms=norms,
        norm_eps=config.get("norm_eps", float, 1e-6),
        positions=positions.choice,
        embed_scale=scale,
        tied_head=tied,
        loops=loops,
        trained_loops=(max(1, loops // 8), min(MAX_LOOPS, 4 * loops)),  # the range that the depth sampler covers
        carry={"kind": "adapter", "state_std": std * scale, "norm_output": original},
    )
    return Translation(
        spec,
        _sources(spec),
        tied_head=_HEAD if tied else None,
        derived=("freqs_cis", "rotary_emb.inv_freq"),
        chat_sampling={"temperature": 0.7} if original else {},
    )


def _sources(spec: ModelSpec) -> Sources:
    mixer = spec.mixers[0]
    shape = spec.shape
    assert isinstance(mixer, Attention)
    sources: Sources = {
        "embedding": [Piece(_EMBEDDING)],
        "norm.weight": [Piece("transformer.ln_f.weight")],
        f"stages.{int(shape.prelude > 0)}.carry.adapter.weight": [Piece("transformer.adapter.weight")],
    }
    if not spec.tied_head:
        sources["head.weight"] = [Piece(_HEAD)]
    renamed = {"mixer.qkv": "attn.Wqkv", "mixer.out": "attn.proj", "mlp.up": "mlp.fc", "mlp.down": "mlp.proj"}
    renamed |= {ours: f"norm_{number}" for number, ours in enumerate(_STORED_NORMS[spec.norms], 1)}
    if mixer.qk_norm != "none":
        renamed |= {"mixer.q_norm": "attn.q_norm", "mixer.k_norm": "attn.k_norm"}
    counts = {"prelude": shape.prelude, "core_block": shape.core, "coda": shape.coda}
    layers = [f"transformer.{part}.{index}" for part, count in counts.items() for index in range(count)]
    for ours, layer in zip(block_names(spec), layers, strict=True):
        sources |= {f"{ours}.{new}.weight": [Piece(f"{layer}.{old}.weight")] for new, old in renamed.items()}
        if mixer.qk_bias:
            sources[f"{ours}.mixer.qk_bias"] = [Piece(f"{layer}.attn.qk_bias", (2, 1, mixer.kv_heads, mixer.head_dim))]
    return sources
