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
)
_INERT_WHILE_OFF = (
    "kv_channels",
    "loop_middle_layers",
    "num_residual_streams",
    "mhc_sinkhorn_iterations",
    "mhc_init_gating_factor",
    "depth_attention_static_anchor_once",
    "depth_attention_stride",
    "depth_attention_recent_window",
    "emb_tp_num",
    "ngram_fused_mode",
    "ngram_compressed_tokenizer",
    "ngram_embedding_hidden_size",
    "ngram_layer_downproject_size",
    "ngram_mod_force_prime",
    "skip_ngram_for_input",
)


def nanbeige(config: Config, tensors: Collection[str]) -> Translation:
    config.off(*_SWITCHES)
    config.ignore(_INERT_WHILE_OFF)
    fields = llama.fields(
        config,
        mlp_bias=config.get("mlp_bias", bool, False),
        rope_types=("default", "linear", "dynamic"),
        qk_norm="head" if config.get("qk_layernorm", bool, False) else "none",
        **llama.attention_biases(config),
    )
    fields["loops"] = config.size("num_loops", 1)
    loss_weights = config.get("loop_loss_weights", list, [])
    if loss_weights:  # one for each loop before the last, and they override num_loops
        fields["loops"] = len(loss_weights) + 1
        fields["trained_loops"] = (1, fields["loops"])
    fields["carry"] = "none" if config.get("skip_loop_final_norm", bool, False) else "norm"
    translation = llama.translation(ModelSpec(**fields), tensors, qk_norm_name="layernorm")
    translation.chat_sampling = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}
    return translation
