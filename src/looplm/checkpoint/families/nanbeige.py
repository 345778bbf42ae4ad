"""Nanbeige4.2: a Llama stack run twice."""

from collections.abc import Collection

from looplm.checkpoint.config import Config
from looplm.checkpoint.families import llama
from looplm.checkpoint.families.common import Translation
from looplm.spec import ModelSpec

_SWITCHES = (
    "enable_double_loop_split",
    "loop_share_kv",
    "enable_depth_attention",
    "enable_hyper_connection",
    "enable_mhc",
    "enable_h_res_identity",
    "mhc_identity_nohresparam",
    "mhc_diff_for_loop",
    "mhc_double_stream_position_for_loop",
    "emb_neighbor_num",
    "emb_split_num",
    "ngram_vocab_size_ratio",
    "insert_ngram_layer_idx",
    "ngram_insert_all_layers",
    "qk_layernorm",
    "rope_scaling",
)
_INERT_WHILE_OFF = (
    "kv_channels",
    "loop_middle_layers",
    "num_residual_streams",
    "mhc_sinkhorn_iterations",
    "mhc_init_gating_factor",
    "depth_attention_static_anchor_once",
    "ngram_fused_mode",
)


def nanbeige(config: Config, _tensors: Collection[str]) -> Translation:
    config.off(*_SWITCHES)
    config.ignore(_INERT_WHILE_OFF)
    loops, loss_weights = config.size("num_loops", 1), config.get("loop_loss_weights", list, [])
    depth = (
        {"loops": len(loss_weights) + 1, "trained_loops": (1, len(loss_weights) + 1)}
        if loss_weights
        else {"loops": loops}
    )
    carry = "none" if config.get("skip_loop_final_norm", bool, False) else "norm"
    return llama.translation(ModelSpec(**llama.fields(config), **depth, carry=carry))
