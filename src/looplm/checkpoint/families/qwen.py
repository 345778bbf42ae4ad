"""Qwen2, Qwen3 and Qwen3-MoE; and Loopie, which declares the last one's model type but runs each layer twice."""

from collections.abc import Collection
from dataclasses import replace

from looplm.checkpoint.config import Config
from looplm.checkpoint.families import llama
from looplm.checkpoint.families.common import Translation
from looplm.spec import ModelSpec
from looplm.util.errors import LooplmError

MAX_EXPERTS = 4096
_QWEN3_SAMPLING = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}
# Qwen3-Coder spells these out. Another value would add or remove tensors, and be refused for that.
_SPELLED_OUT = ("use_qk_norm", "qkv_bias", "shared_expert_intermediate_size")


def qwen2(config: Config, tensors: Collection[str]) -> Translation:
    config.set_defaults(num_key_value_heads=32, max_position_embeddings=32768)
    config.ignore(["use_mrope"])
    return llama.translation(ModelSpec(**llama.fields(config, windows=windows(config), qkv_bias=True)), tensors)


def qwen3(config: Config, tensors: Collection[str]) -> Translation:
    config.set_defaults(num_key_value_heads=32, head_dim=128, max_position_embeddings=32768)
    config.ignore(_SPELLED_OUT)
    fields = llama.fields(config, windows=windows(config), qk_norm="head", **llama.attention_biases(config))
    return replace(llama.translation(ModelSpec(**fields), tensors), chat_sampling=_QWEN3_SAMPLING)


def qwen3_moe(config: Config, tensors: Collection[str]) -> Translation:
    config.set_defaults(num_key_value_heads=4, max_position_embeddings=32768, intermediate_size=6144)
    config.set_defaults(moe_intermediate_size=768, num_experts_per_tok=8)
    config.only(model_loop_times=1)
    config.ignore([*_SPELLED_OUT, "output_router_logits", "router_aux_loss_coef"])
    fields = llama.fields(config, windows=[_window(config)], qk_norm="head", **llama.attention_biases(config))
    dense_layers = _dense_layers(config)
    if dense_layers:
        fields["overrides"] = [{"blocks": dense_layers, "mlp": fields["mlp"]}]
    fields["mlp"] = {
        "kind": "experts",
        "width": config.size("moe_intermediate_size"),
        "count": _expert_count(config),
        "top_k": config.size("num_experts_per_tok"),
        "renormalize": config.get("norm_topk_prob", bool, False),
    }
    loops = config.size("layer_loop_times", 1)
    if loops > 1:
        fields["shape"]["order"] = "sequence"
    # Loopie-6B stores more rows than its vocabulary has.
    translation = llama.translation(ModelSpec(**fields, loops=loops), tensors, padded_vocab=loops > 1)
    return replace(translation, chat_sampling=_QWEN3_SAMPLING)


def windows(config: Config) -> list[int | None]:
    """Each layer's window, by the rule of Qwen2 and the families that descend from it."""
    return llama.windows_by_layer(config, _window(config), first=config.get("max_window_layers", int, 28))


def _window(config: Config) -> int | None:
    config.set_defaults(sliding_window=4096)
    config.ignore(["sliding_window"])
    return llama.window(config) if config.get("use_sliding_window", bool, False) else None


def _dense_layers(config: Config) -> list[int]:
    """The layers of Qwen3-MoE that have one MLP in place of experts."""
    listed = config.get("mlp_only_layers", list, [])
    step = config.size("decoder_sparse_step", 1)
    return [index for index in range(llama.layer_count(config)) if index in listed or (index + 1) % step]


def _expert_count(config: Config) -> int:
    """transformers 5 has a second name for it."""
    names = [name for name in ("num_experts", "num_local_experts") if name in config] or ["num_experts"]
    counts = {config.size(name, 128) for name in names}
    if len(counts) > 1 or max(counts) > MAX_EXPERTS:
        raise LooplmError(f"{' and '.join(names)} must give one number, {MAX_EXPERTS} at most")
    return counts.pop()
