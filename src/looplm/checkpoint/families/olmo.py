"""OLMo 2: Llama's layout, with a norm after each branch and none before, and one over all queries and all keys."""

from collections.abc import Collection

from looplm.checkpoint.config import Config
from looplm.checkpoint.families import llama
from looplm.checkpoint.families.common import Translation
from looplm.spec import ModelSpec


def olmo2(config: Config, tensors: Collection[str]) -> Translation:
    config.set_defaults(max_position_embeddings=2048, rms_norm_eps=1e-5)
    fields = llama.fields(config, qk_norm="all", **llama.attention_biases(config))
    return llama.translation(ModelSpec(**fields, norms="after-branch"), tensors)
