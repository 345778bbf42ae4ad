"""A block drafter's config, in the layouts of DSpark's and DFlash's publishers."""

from typing import Any

from looplm.checkpoint.config import Config
from looplm.checkpoint.families import llama
from looplm.model.block_drafter import MAX_BLOCK, BlockDrafterSpec
from looplm.spec import ModelSpec
from looplm.spec.axes import Attention, Rope
from looplm.util.errors import LooplmError

_NESTED = "dflash_config"
_DSPARK = "Qwen3DSparkModel"
_ARCHITECTURES = (_DSPARK, "DSparkDraftModel", "Lfm2DSparkDraftModel", "DFlashDraftModel")
_SPECULATORS_KEYS = ("speculators_model_type", "transformer_layer_config", "aux_hidden_state_layer_ids")
_SWITCHES = (
    *("causal", "is_causal", "dflash_query_causal", "attention_sink_bias", "attention_bias", "mlp_bias"),
    *("attn_logit_softcapping", "final_logit_softcapping", "log_snr_conditioning", "use_sliding_window"),
    "quantization_config",
    "quantization",
)


def describes_block_drafter(values: dict[str, Any]) -> bool:
    """Whether it is some block drafter's config, even in a layout that is refused."""
    names = str(values.get("architectures")).lower()
    has_key = any(key in values for key in (_NESTED, "target_layer_ids", *_SPECULATORS_KEYS))
    return has_key or "dspark" in names or "dflash" in names


def drafter_spec(values: dict[str, Any]) -> BlockDrafterSpec:
    """Whether it has an embedding and a head of its own shows only in its tensors."""
    _refuse_other_layouts(values)
    nested = Config(values).get(_NESTED, dict, {})
    config = Config(values | {key: value for key, value in nested.items() if value is not None})
    config.only(model_type="qwen3", markov_head_type="vanilla", attention_mode="gqa")
    config.section("mtp_config").only(markov_head_type="vanilla")
    config.off(*_SWITCHES)
    config.set_defaults(head_dim=128, max_position_embeddings=32768)
    backbone = ModelSpec(**llama.fields(config, rope_types=("default",)))
    if any(each != "full_attention" for each in config.get("layer_types", list, [])):
        raise config.refusal("layer_types", "only full_attention is")
    if config.size("draft_vocab_size", backbone.vocab_size) != backbone.vocab_size:
        raise config.refusal("draft_vocab_size", "a drafter must have the whole vocabulary")

    attention = backbone.mixers[0]
    assert isinstance(attention, Attention)
    markov_rank = config.size("markov_rank") if config.get("markov_rank", int, 0) else 0
    first_row = 0 if config.get("sample_from_anchor", bool, markov_rank > 0) else 1
    block_size = config.size("block_size")
    if not first_row < block_size <= MAX_BLOCK:
        raise LooplmError(f"block_size must be from {first_row + 1} to {MAX_BLOCK}, not {block_size}")
    mask_token = config.get("mask_token_id", int)
    if not 0 <= mask_token < backbone.vocab_size:
        raise LooplmError(f"mask_token_id must be from 0 to {backbone.vocab_size - 1}, not {mask_token}")
    target_visits = config.size("num_target_layers")
    return BlockDrafterSpec(
        vocab_size=backbone.vocab_size,
        width=backbone.width,
        target_visits=target_visits,
        taps=_taps(config, target_visits),
        layers=backbone.blocks,
        heads=attention.heads,
        kv_heads=attention.kv_heads,
        head_dim=attention.head_dim,
        mlp_width=backbone.mlp.width,
        norm_eps=backbone.norm_eps,
        rope=backbone.positions.replace(adjacent=not config.get("rope_is_neox_style", bool, True)),
        context=backbone.context,
        block_size=block_size,
        mask_token=mask_token,
        first_row=first_row,
        markov_rank=markov_rank,
        has_confidence=config.get("enable_confidence_head", bool, False),
        confidence_reads_markov=config.get("confidence_head_with_markov", bool, True) and markov_rank > 0,
    )


def _refuse_other_layouts(values: dict[str, Any]) -> None:
    if any(key in values for key in _SPECULATORS_KEYS):
        raise LooplmError("the speculators layout is not implemented, since its readers differ on which layers it taps")
    for name in Config(values).get("architectures", list, []):
        if name not in _ARCHITECTURES:
            raise LooplmError(f"architecture {name!r:.60} is not implemented; these are: {', '.join(_ARCHITECTURES)}")


def _taps(config: Config, target_visits: int) -> tuple[int, ...]:
    taps = config.get("target_layer_ids", list)
    last = target_visits - 2  # a tap is the input of the next visit
    if not taps or not all(type(tap) is int and 0 <= tap <= last for tap in taps) or taps != sorted(set(taps)):
        raise LooplmError(f"target_layer_ids must be whole numbers from 0 to {last} that ascend, not {taps!r:.60}")
    return tuple(taps)


def drafter_config(spec: BlockDrafterSpec, dtype: str) -> dict[str, Any]:
    """DSpark's layout. Some readers look for the drafter's keys at the top and some in a section, so both have them."""
    assert spec.rope == Rope(theta=spec.rope.theta, adjacent=spec.rope.adjacent)
    own = {
        "block_size": spec.block_size,
        "mask_token_id": spec.mask_token,
        "target_layer_ids": list(spec.taps),
        "num_target_layers": spec.target_visits,
        "sample_from_anchor": spec.first_row == 0,
        "markov_rank": spec.markov_rank,
        "markov_head_type": "vanilla",
        "enable_confidence_head": spec.has_confidence,
        "confidence_head_with_markov": spec.confidence_reads_markov,
    }
    return {
        "architectures": [_DSPARK],
        "model_type": "qwen3",
        "dtype": dtype,
        "vocab_size": spec.vocab_size,
        "hidden_size": spec.width,
        "num_hidden_layers": spec.layers,
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.kv_heads,
        "head_dim": spec.head_dim,
        "intermediate_size": spec.mlp_width,
        "hidden_act": "silu",
        "attention_bias": False,
        "layer_types": ["full_attention"] * spec.layers,
        "rms_norm_eps": spec.norm_eps,
        "rope_theta": spec.rope.theta,
        "rope_is_neox_style": not spec.rope.adjacent,
        "max_position_embeddings": spec.context,
        "tie_word_embeddings": False,
        **own,
        _NESTED: own | {"projector_type": "dspark"},
    }
