"""IQuest-Coder Loop: a Llama run twice. The second loop blends the first one's cache with a window of its own."""

from collections.abc import Collection

from looplm.checkpoint.config import Config
from looplm.checkpoint.families import llama
from looplm.checkpoint.families.common import Piece, Translation, block_names
from looplm.spec import ModelSpec
from looplm.spec.axes import Attention


def loop_coder(config: Config, tensors: Collection[str]) -> Translation:
    config.set_defaults(num_key_value_heads=8, head_dim=128, max_position_embeddings=8192)
    config.set_defaults(rms_norm_eps=1e-5, rope_theta=5e5)
    mlp_bias = config.get("mlp_bias", bool, False)
    fields = llama.fields(config, mlp_bias=mlp_bias, **llama.attention_biases(config))
    kv = {"kind": "shared-window", "window": config.size("loop_window_size", 64)}
    spec = ModelSpec(**fields, loops=config.size("loop_num", 2), kv=kv)
    (mixer,) = spec.mixers
    assert isinstance(mixer, Attention)

    translation = llama.translation(spec, tensors)
    for index, block in enumerate(block_names(spec)):
        gate = f"model.gate_projections.{index}"
        translation.sources[f"{block}.mixer.share_weight"] = [Piece(f"{gate}.weight", (mixer.heads, mixer.head_dim))]
        translation.sources[f"{block}.mixer.share_bias"] = [Piece(f"{gate}.bias")]
    translation.chat_sampling = {"temperature": 0.6, "top_p": 0.85, "top_k": 20}
    return translation
