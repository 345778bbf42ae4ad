"""Llama and Qwen3, and the layout that the other families with Llama's tensor names start from."""

from collections.abc import Collection
from typing import Any

from looplm.checkpoint.config import Config
from looplm.checkpoint.families.common import Piece, Sources, Translation, block_names, rope
from looplm.spec import ModelSpec
from looplm.spec.axes import Attention, Experts

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def fields(config: Config, qk_norm: str = "none", head_dim: int | None = None) -> dict[str, Any]:
    """The `ModelSpec` fields of an unlooped model."""
    config.only(hidden_act="silu")
    config.off("attention_bias", "mlp_bias", "use_sliding_window", "quantization_config")
    if "use_sliding_window" not in config:
        config.off("sliding_window")
    config.ignore(["sliding_window", "max_window_layers"])
    if any(kind != "full_attention" for kind in config.get("layer_types", list, [])):
        raise config.refusal("layer_types")
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    context = config.size("max_position_embeddings")
    attention = {
        "kind": "attention",
        "heads": heads,
        "kv_heads": config.size("num_key_value_heads", heads),
        "head_dim": config.size("head_dim", head_dim or width // heads),
        "qk_norm": qk_norm,
    }
    return {
        "vocab_size": config.size("vocab_size"),
        "width": width,
        "context": context,
        "shape": {"core": config.size("num_hidden_layers")},
        "mixers": [attention],
        "mlp": {"kind": "swiglu", "width": config.size("intermediate_size")},
        "norm_eps": config.get("rms_norm_eps", float, 1e-6),
        "positions": rope(config, 10000, context),
        "tied_head": config.get("tie_word_embeddings", bool, False),
    }


def translation(spec: ModelSpec, padded_vocab: bool = False) -> Translation:
    mixer, mlp, width = spec.mixers[0], spec.mlp, spec.width
    assert isinstance(mixer, Attention)
    sources: Sources = {"embedding": [Piece(EMBEDDING, padded=padded_vocab)]}
    if not spec.tied_head:
        sources["head.weight"] = [Piece(HEAD, padded=padded_vocab)]
    sources["stages.0.carry.norm.weight" if spec.carry.kind == "norm" else "norm.weight"] = [Piece("model.norm.weight")]
    for index, ours in enumerate(block_names(spec)):
        layer = f"model.layers.{index}"
        sources[f"{ours}.mixer.qkv.weight"] = [
            Piece(f"{layer}.self_attn.{name}_proj.weight", (heads * mixer.head_dim, width))
            for name, heads in (("q", mixer.heads), ("k", mixer.kv_heads), ("v", mixer.kv_heads))
        ]
        renamed = {"mixer.out": "self_attn.o_proj"}
        for position, norm in enumerate(("input_layernorm", "post_attention_layernorm")):
            renamed[f"norms_before.{position}"] = norm
            if spec.norms == "around-branch":
                renamed[f"norms_after.{position}"] = f"{norm}_2"
        if mixer.qk_norm != "none":
            renamed |= {"mixer.q_norm": "self_attn.q_norm", "mixer.k_norm": "self_attn.k_norm"}
        mlps, ending = [f"{layer}.mlp"], ".weight"
        if isinstance(mlp, Experts):
            mlps, ending = [f"{layer}.mlp.experts.{expert}" for expert in range(mlp.count)], ""
            renamed["mlp.router"] = "mlp.gate"
        ups = [f"{each}.{name}_proj.weight" for each in mlps for name in ("gate", "up")]
        sources[f"{ours}.mlp.up{ending}"] = [Piece(name, (mlp.width, width)) for name in ups]
        sources[f"{ours}.mlp.down{ending}"] = [Piece(f"{each}.down_proj.weight", (width, mlp.width)) for each in mlps]
        sources |= {f"{ours}.{new}.weight": [Piece(f"{layer}.{old}.weight")] for new, old in renamed.items()}
    return Translation(spec, sources, {HEAD: EMBEDDING} if spec.tied_head else {}, ("rotary_emb.inv_freq",))


def llama(config: Config, _tensors: Collection[str]) -> Translation:
    return translation(ModelSpec(**fields(config)))


def qwen3(config: Config, _tensors: Collection[str]) -> Translation:
    return translation(ModelSpec(**fields(config, qk_norm="head", head_dim=128)))
