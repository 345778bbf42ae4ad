"""Qwen3-MoE, and Loopie, which declares the same model type but runs each layer twice."""

from collections.abc import Collection

from looplm.checkpoint.config import Config
from looplm.checkpoint.families import llama
from looplm.checkpoint.families.common import Translation
from looplm.spec import ModelSpec
from looplm.util.errors import LooplmError

MAX_EXPERTS = 4096


def qwen3_moe(config: Config, _tensors: Collection[str]) -> Translation:
    config.only(decoder_sparse_step=1, mlp_only_layers=[], model_loop_times=1)
    config.ignore(["output_router_logits", "router_aux_loss_coef"])
    fields, loops = llama.fields(config, qk_norm="head"), config.size("layer_loop_times", 1)
    names = [name for name in ("num_experts", "num_local_experts") if name in config] or ["num_experts"]
    count, *others = {config.size(name) for name in names}
    if others or count > MAX_EXPERTS:
        raise LooplmError(f"{' and '.join(names)} must give one number, {MAX_EXPERTS} at most")
    fields["mlp"] = {
        "kind": "experts",
        "width": config.size("moe_intermediate_size"),
        "count": count,
        "top_k": config.size("num_experts_per_tok"),
        "renormalize": config.get("norm_topk_prob", bool, False),
    }
    if loops > 1:
        fields["shape"]["order"] = "sequence"
    return llama.translation(ModelSpec(**fields, loops=loops), padded_vocab=loops > 1)  # as Loopie-6B's is
