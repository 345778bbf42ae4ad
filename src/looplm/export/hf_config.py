"""The published config that means a spec.

What a family can express is what its config says. So the nearest family's config is written, and read back by our own
adapter. If the two specs differ in anything, such as a choice that this file has never heard of, that is refused.
"""

import math
from collections.abc import Iterator
from typing import Any

from looplm.checkpoint.families.common import Translation
from looplm.checkpoint.translation import translate
from looplm.spec import ModelSpec, axes
from looplm.util.errors import LooplmError

type Config = dict[str, Any]

_ARCHITECTURES = {
    "huginn_raven": "RavenForCausalLM",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "nanbeige": "NanbeigeForCausalLM",
    "ouro": "OuroForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
_LIKELIEST_CAUSES = ("carry", "conditioning", "halting", "kv")


def refusal(spec: ModelSpec) -> str | None:
    same_attention = "the published formats have the same attention in every block"
    attentions = []
    for mixer in spec.mixers:
        if not isinstance(mixer, axes.Attention):
            return f"{same_attention}, and no mixer '{mixer.kind}'"
        attentions.append(mixer)
    if len({mixer.replace(window=None) for mixer in attentions}) > 1:
        return f"{same_attention}, apart from its window"
    if attentions[0].qk_bias and attentions[0].heads != attentions[0].kv_heads:
        return "the published formats have q and k biases only where no heads share keys"
    family = _nearest(spec)["model_type"]
    try:
        read_back = published(spec)[1].spec
    except LooplmError as error:
        return f"in the nearest format, {family}, {error}"
    lost = next(_differences("", _function(spec), _function(read_back)), None)
    return lost and f"the nearest format, {family}, has {lost}"


def published(spec: ModelSpec) -> tuple[Config, Translation]:
    config = _nearest(spec)
    # The kinds of huginn_raven block differ only in which tensors they have.
    marker = {"around-sum": "norm_3", "after-branch": "attn.q_norm"}.get(spec.norms, "norm_1")
    translation = translate(config, [f"transformer.core_block.0.{marker}.weight"])
    return {"architectures": [_ARCHITECTURES[config["model_type"]]]} | config, translation


def _nearest(spec: ModelSpec) -> Config:
    mixer = spec.mixers[0]
    assert isinstance(mixer, axes.Attention)
    config: Config = {
        "vocab_size": spec.vocab_size,
        "intermediate_size": spec.mlp.width,
        "num_key_value_heads": mixer.kv_heads,
        "head_dim": mixer.head_dim,
        "max_position_embeddings": spec.context,
        "tie_word_embeddings": spec.tied_head,
    }
    if spec.carry.starts_from_noise:
        return config | _raven(spec, mixer)
    config |= {
        "hidden_size": spec.width,
        "num_hidden_layers": spec.blocks,
        "num_attention_heads": mixer.heads,
        "hidden_act": "silu",
        "rms_norm_eps": spec.norm_eps,
    }
    return config | _rope(spec) | _llama_descendant(spec, mixer)


def _llama_descendant(spec: ModelSpec, mixer: axes.Attention) -> Config:
    """The model type, and its own keys."""
    windows = _windows(spec)
    attention_bias = {"attention_bias": True} if mixer.out_bias else {}
    mlp_bias = {"mlp_bias": True} if getattr(spec.mlp, "bias", False) else {}
    if isinstance(spec.mlp, axes.Experts):
        for_all_blocks = {key: windows[key] for key in ("use_sliding_window", "sliding_window") if windows}
        return _qwen3_moe(spec, spec.mlp) | for_all_blocks | attention_bias
    if spec.norms == "around-branch":
        return {"model_type": "ouro", "total_ut_steps": spec.loops, "early_exit_threshold": 1.0} | windows
    if spec.loops > 1 or spec.carry.ends_in_norm:
        return {"model_type": "nanbeige", "num_loops": spec.loops, "skip_loop_final_norm": not spec.carry.ends_in_norm}
    if mixer.qk_norm != "none":
        return {"model_type": "qwen3"} | windows | attention_bias
    if mixer.qkv_bias and not mixer.out_bias:
        return {"model_type": "qwen2"} | windows
    if windows:
        mistral = {"model_type": "mistral", "sliding_window": windows["sliding_window"]}
        if "full_attention" in windows["layer_types"]:
            mistral["layer_types"] = windows["layer_types"]
        return mistral
    return {"model_type": "llama"} | attention_bias | mlp_bias


def _windows(spec: ModelSpec) -> Config:
    """As Qwen's configs say it."""
    sizes = [getattr(block.mixer, "window", None) for block in spec.block_specs]
    if not any(sizes):
        return {}
    return {
        "use_sliding_window": True,
        "sliding_window": next(filter(None, sizes)),
        "max_window_layers": [bool(size) for size in sizes].index(True),  # for readers that know no layer_types
        "layer_types": ["sliding_attention" if size else "full_attention" for size in sizes],
    }


def _qwen3_moe(spec: ModelSpec, experts: axes.Experts) -> Config:
    config = {
        "model_type": "qwen3_moe",
        "moe_intermediate_size": experts.width,
        "num_experts": experts.count,
        "num_experts_per_tok": experts.top_k,
        "norm_topk_prob": experts.renormalize,
    }
    if spec.loops > 1:
        config["layer_loop_times"] = spec.loops
    return config


def _raven(spec: ModelSpec, mixer: axes.Attention) -> Config:
    rope = _rope(spec)
    std = (spec.state_std or 1) / spec.embed_scale
    return (rope if spec.norms != "around-sum" else {}) | {
        "model_type": "huginn_raven",
        "n_embd": spec.width,
        "n_heads": mixer.heads,
        "n_layers": spec.blocks,
        "n_layers_in_prelude": spec.shape.prelude,
        "n_layers_in_recurrent_block": spec.shape.core,
        "n_layers_in_coda": spec.shape.coda,
        "mean_recurrence": spec.loops,
        "padded_vocab_size": spec.vocab_size,
        "block_size": spec.context,
        "norm_eps": spec.norm_eps,
        "qk_bias": mixer.qk_bias,
        "tie_embeddings": spec.tied_head,
        "rope_base": rope["rope_theta"],
        "init_values": {"std": std, "embedding": std, "out_proj": std, "embed_scale": spec.embed_scale},
    }


def _rope(spec: ModelSpec) -> Config:
    """In the older spelling, which every version of transformers reads."""
    rope = spec.positions if isinstance(spec.positions, axes.Rope) else axes.Rope()
    scaling = rope.scaling
    config: Config = {"rope_theta": rope.theta, "rope_scaling": None}
    if isinstance(scaling, axes.PerPairScaling) and all(scaling.multipliers):
        factors = [1 / multiplier for multiplier in scaling.multipliers]
        config["rope_scaling"] = {
            "rope_type": "longrope",
            "short_factor": factors,
            "long_factor": factors,
            "factor": 1.0,
            "attention_factor": scaling.attention_factor,
            "original_max_position_embeddings": spec.context,
        }
    elif scaling:
        names = {"kind": "rope_type", "original_context": "original_max_position_embeddings"}
        config["rope_scaling"] = {names.get(key, key): value for key, value in scaling if value is not None}
    if isinstance(scaling, axes.LinearScaling) and scaling.factor > 1:  # readers multiply this by the factor
        config["max_position_embeddings"] = math.ceil(spec.context / scaling.factor)
    return config


def _function(spec: ModelSpec) -> dict[str, Any]:
    """The fields that decide the output, each in one spelling."""
    fields = spec.model_dump(exclude={"trained_loops", "context", "mixers"})
    fields["mixer"] = [spec.mixers[block % len(spec.mixers)].model_dump() for block in range(spec.blocks)]
    fields["halting"]["threshold"] = spec.halting.default_threshold
    fields["carry"]["state_std"] = spec.state_std
    if spec.shape.core == 1:
        fields["shape"]["order"] = "cycle"
    return {axis: fields[axis] for axis in _LIKELIEST_CAUSES} | fields


def _differences(path: str, ours: Any, theirs: Any) -> Iterator[str]:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in ours | theirs:
            inner = path if key == "kind" else f"{path}.{key}".lstrip(".")
            if key in ours and key not in theirs:
                yield f"no {inner}"
            else:
                yield from _differences(inner, ours.get(key), theirs[key])
    elif isinstance(ours, list | tuple) and isinstance(theirs, list | tuple) and len(ours) == len(theirs):
        for pair in zip(ours, theirs, strict=True):
            yield from _differences(path, *pair)
    elif not _same(ours, theirs):
        ours, theirs = (value["kind"] if isinstance(value, dict) else value for value in (ours, theirs))
        yield f"{path} {theirs!r:.40}, not {ours!r:.40}"


def _same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs)
    return bool(ours == theirs)
