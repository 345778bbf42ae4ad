"""The published config that means a spec. Each is read back by our own adapter, which shows whatever it cannot say."""

import math
from collections.abc import Iterator
from typing import Any

from looplm.checkpoint.families.common import Translation
from looplm.checkpoint.translation import translate
from looplm.spec import ModelSpec, axes
from looplm.util.errors import LooplmError

_ARCHITECTURES = {
    "huginn_raven": "RavenForCausalLM",
    "llama": "LlamaForCausalLM",
    "nanbeige": "NanbeigeForCausalLM",
    "ouro": "OuroForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}


def refusal(spec: ModelSpec) -> str | None:
    mixer = spec.mixers[0]
    if len(set(spec.mixers)) > 1 or not isinstance(mixer, axes.Attention):
        return "the published formats have the same attention in every block"
    if mixer.qk_bias and mixer.heads != mixer.kv_heads:
        return "the published formats have q and k biases only where no heads share keys"
    family = _nearest(spec)["model_type"]
    try:
        lost = next(_differences("", _function(spec), _function(published(spec)[1].spec)), None)
    except LooplmError as error:
        return f"in the nearest format, {family}, {error}"
    return lost and f"the nearest format, {family}, has {lost}"


def published(spec: ModelSpec) -> tuple[dict[str, Any], Translation]:
    config = _nearest(spec)
    # The kinds of huginn_raven block differ only in which tensors they have.
    marker = {"around-sum": "norm_3", "after-branch": "attn.q_norm"}.get(spec.norms, "norm_1")
    translation = translate(config, [f"transformer.core_block.0.{marker}.weight"])
    return {"architectures": [_ARCHITECTURES[config["model_type"]]]} | config, translation


def _nearest(spec: ModelSpec) -> dict[str, Any]:
    mixer, mlp = spec.mixers[0], spec.mlp
    assert isinstance(mixer, axes.Attention)
    config: dict[str, Any] = {
        "vocab_size": spec.vocab_size,
        "intermediate_size": mlp.width,
        "num_key_value_heads": mixer.kv_heads,
        "head_dim": mixer.head_dim,
        "max_position_embeddings": spec.context,
        "tie_word_embeddings": spec.tied_head,
    }
    if spec.carry.kind == "adapter":
        return config | _raven(spec, mixer)
    config |= _rope(spec) | {
        "hidden_size": spec.width,
        "num_hidden_layers": spec.blocks,
        "num_attention_heads": mixer.heads,
        "hidden_act": "silu",
        "rms_norm_eps": spec.norm_eps,
    }
    if isinstance(mlp, axes.Experts):
        experts = {"num_experts": mlp.count, "num_experts_per_tok": mlp.top_k, "norm_topk_prob": mlp.renormalize}
        looping = {"layer_loop_times": spec.loops} if spec.loops > 1 else {}
        return config | {"model_type": "qwen3_moe", "moe_intermediate_size": mlp.width} | experts | looping
    if spec.norms == "around-branch":
        return config | {"model_type": "ouro", "total_ut_steps": spec.loops, "early_exit_threshold": 1.0}
    if spec.loops > 1 or spec.carry.kind == "norm":
        skip = spec.carry.kind != "norm"
        return config | {"model_type": "nanbeige", "num_loops": spec.loops, "skip_loop_final_norm": skip}
    return config | {"model_type": "llama" if mixer.qk_norm == "none" else "qwen3"}


def _raven(spec: ModelSpec, mixer: axes.Attention) -> dict[str, Any]:
    rope, std = _rope(spec), (spec.state_std or 1) / spec.embed_scale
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


def _rope(spec: ModelSpec) -> dict[str, Any]:
    """In the older spelling, which every version of transformers reads."""
    rope = spec.positions if isinstance(spec.positions, axes.Rope) else axes.Rope()
    names = {"kind": "rope_type", "original_context": "original_max_position_embeddings"}
    scaling = rope.scaling and {names.get(key, key): value for key, value in rope.scaling if value is not None}
    return {"rope_theta": rope.theta, "rope_scaling": scaling}


def _function(spec: ModelSpec) -> dict[str, Any]:
    """The fields that decide the output, each in one spelling."""
    fields = spec.model_dump(exclude={"trained_loops", "mixers"}) | {"mixer": spec.mixers[0].model_dump()}
    fields["halting"]["threshold"] = spec.halting.default_threshold
    fields["carry"]["state_std"] = spec.state_std
    if spec.shape.core == 1:
        fields["shape"]["order"] = "cycle"
    return {axis: fields[axis] for axis in ("carry", "conditioning", "halting", "kv")} | fields  # the likeliest causes


def _differences(path: str, ours: Any, theirs: Any) -> Iterator[str]:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key, value in ours.items():
            yield from _differences(path if key == "kind" else f"{path}.{key}".lstrip("."), value, theirs.get(key))
    elif not (math.isclose(ours, theirs) if isinstance(ours, float) and isinstance(theirs, float) else ours == theirs):
        ours, theirs = (value["kind"] if isinstance(value, dict) else value for value in (ours, theirs))
        yield f"{path} {theirs!r}, not {ours!r}"
