"""HRM-Text: a low stack that renews a fast state several times, then a high stack that renews a slow one.

The release stores a block's gate, q, k and v as one tensor, and its MLP's gate and up as another.
"""

from collections.abc import Collection

from looplm.checkpoint.config import Config
from looplm.checkpoint.families import llama
from looplm.checkpoint.families.common import Piece, Sources, Translation, block_names
from looplm.spec import ModelSpec

_HEAD = "lm_head.weight"
_FUSED = {
    "attn.gqkv_proj.weight": [f"self_attn.{part}_proj.weight" for part in ("gate", "q", "k", "v")],
    "attn.o_proj.weight": ["self_attn.o_proj.weight"],
    "mlp.gate_up_proj.weight": ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
}
# The release has no template. It was trained on single prompts, whose first tags ask for reasoning or a direct answer.
_CHAT_TEMPLATE = r"""
{%- set style = '<|object_ref_start|>' if enable_thinking is false else '<|quad_end|><|object_ref_end|>' %}
{%- for message in messages %}
    {%- if message.role == 'assistant' %}
        {{- message.content + '<|box_end|>' }}
    {%- else %}
        {{- '<|im_start|>' + style if loop.first or loop.previtem.role == 'assistant' else '\n\n' }}
        {{- message.content }}
        {{- '<|im_end|>' if loop.last or loop.nextitem.role == 'assistant' else '' }}
    {%- endif %}
{%- endfor %}
"""


def hrm_text(config: Config, tensors: Collection[str]) -> Translation:
    config.set_defaults(vocab_size=151808, hidden_size=1536, intermediate_size=4096, num_hidden_layers=16)
    config.set_defaults(num_attention_heads=12, head_dim=128, max_position_embeddings=2048)
    config.off("attention_bias")
    config.ignore(["L_bp_cycles"])  # which only cuts gradients short
    heads = config.size("num_attention_heads")
    fields = llama.fields(config, mlp_bias=config.get("mlp_bias", bool, False), output_gate=True)
    fields["mixers"][0]["kv_heads"] = heads  # num_key_value_heads is never read
    # transformers saves the count of visits as num_hidden_layers, and keeps the original under this key.
    layers = config.size("num_layers_per_stack", config.size("num_hidden_layers"))
    low = {"blocks": layers, "loops": config.size("L_cycles", 3), "carry": "fast"}
    fields["shape"] = {"core": 2 * layers, "inner": [low]}
    spec = ModelSpec(
        **fields,
        loops=config.size("H_cycles", 2),
        carry="slow",
        plain_norms=True,
        embed_scale=config.positive("embedding_scale", 1 / config.positive("initializer_range", 0.02)),
        prefix_lm=not config.is_null("prefix_lm") and config.get("prefix_lm", bool, True),
    )
    stored = [f"model.{stack}_module.layers.{index}" for stack in "LH" for index in range(layers)]
    fused = {
        f"{layer}.{name}": [f"{layer}.{part}" for part in parts] for layer in stored for name, parts in _FUSED.items()
    }
    tied_head = _HEAD if spec.tied_head else None
    sources = _sources(spec, stored)
    return Translation(spec, sources, tied_head, derived=("inv_freq",), fused=fused, chat_template=_CHAT_TEMPLATE)


def _sources(spec: ModelSpec, layers: list[str]) -> Sources:
    sources: Sources = {
        "embedding": [Piece("model.embed_tokens.weight")],
        "stages.0.carry.fast_start": [Piece("model.z_L_init")],
    }
    if not spec.tied_head:
        sources["head.weight"] = [Piece(_HEAD)]
    for ours, block, layer in zip(block_names(spec), spec.block_specs, layers, strict=True):
        parts = llama.attention_sources(block.mixer, spec.width, f"{layer}.self_attn")
        parts |= llama.dense_sources(block.mlp, spec.width, f"{layer}.mlp")
        parts["mixer.gate.weight"] = [Piece(f"{layer}.self_attn.gate_proj.weight")]
        sources |= {f"{ours}.{name}": pieces for name, pieces in parts.items()}
    return sources
