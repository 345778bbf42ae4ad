"""SmolLM3: a Llama in which some layers have no positions."""

from collections.abc import Collection

from looplm.checkpoint.config import Config
from looplm.checkpoint.families import llama
from looplm.checkpoint.families.common import Translation
from looplm.spec import ModelSpec
from looplm.util.errors import LooplmError


def smollm3(config: Config, tensors: Collection[str]) -> Translation:
    config.set_defaults(num_key_value_heads=4, max_position_embeddings=32768, rope_theta=2e6, tie_word_embeddings=True)
    config.off("use_sliding_window")
    if "sliding_attention" in config.get("layer_types", list, []):
        raise config.refusal("layer_types", "only full_attention is")
    fields = llama.fields(config, mlp_bias=config.get("mlp_bias", bool, False), **llama.attention_biases(config))
    plain_layers = _layers_without_rope(config)
    if plain_layers:
        fields["overrides"] = [{"blocks": plain_layers, "positions": "none"}]
    translation = llama.translation(ModelSpec(**fields), tensors)
    translation.chat_sampling = {"temperature": 0.6, "top_p": 0.95}
    return translation


def _layers_without_rope(config: Config) -> list[int]:
    """Despite its name, `no_rope_layers` holds a 1 for each layer that has RoPE."""
    layers = range(llama.layer_count(config))
    interval = config.size("no_rope_layer_interval", 4)
    has_rope = config.get("no_rope_layers", list, [(index + 1) % interval for index in layers])
    if len(has_rope) < len(layers):
        raise LooplmError(f"no_rope_layers lists {len(has_rope)} layers, and num_hidden_layers is {len(layers)}")
    return [index for index in layers if not has_rope[index]]
