"""RoPE settings, in the spellings of transformers 4 and 5.

The context is `max_position_embeddings`. With `linear` and `yarn` it is the factor times the original context, if that
is more. With `dynamic` and `longrope` it ends where the frequencies would begin to depend on the text's length.
"""

import math
from typing import Any, NamedTuple

from looplm.checkpoint.config import Config
from looplm.util.errors import LooplmError

ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters")
_DEFAULT_THETA = 10000.0
_MAX_CONTEXT = 1 << 24
_MAX_HEAD_DIM = 1024
# transformers passes over those that do not belong to the type in use.
_SCALING_KEYS = (
    *("factor", "original_max_position_embeddings", "attention_factor", "low_freq_factor", "high_freq_factor"),
    *("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "short_factor", "long_factor"),
)


class Positions(NamedTuple):
    choice: dict[str, Any]  # for the spec's `positions`
    context: int


class _Scaled(NamedTuple):
    scaling: dict[str, Any] | None
    context: float


def rope(config: Config, context: int, head_dim: int, types: tuple[str, ...] | None = None) -> Positions:
    """`context` is the config's own figure. `types` are those that the family's code has, if not transformers' all."""
    key = "rope_scaling" if config.get("rope_scaling", dict, {}) else "rope_parameters"
    if any(isinstance(value, dict) for value in config.get(key, dict, {}).values()):
        raise config.refusal(key, "all layers must share one RoPE")
    settings = config.section(key)
    theta = settings.get("rope_theta", float, config.get("rope_theta", float, _DEFAULT_THETA))
    if key == "rope_scaling" and config.get("rope_parameters", dict, {}).get("rope_theta", theta) != theta:
        raise LooplmError("rope_scaling hides the rope_theta in rope_parameters; move its settings in there")
    rope_type = _type(config, key, settings, types or tuple(_SCALINGS))
    return _positions(rope_type, theta, settings, config, context, head_dim)


def rope_of_layers(config: Config, by_type: Config, layer_type: str, context: int, head_dim: int) -> Positions:
    """For a family whose `rope_parameters`, here `by_type`, has a section for each type of layer."""
    settings = by_type.section(layer_type)
    rope_type = _type(by_type, layer_type, settings, tuple(_SCALINGS))
    return _positions(rope_type, settings.get("rope_theta", float), settings, config, context, head_dim)


def _type(parent: Config, key: str, settings: Config, known: tuple[str, ...]) -> str:
    """`settings` is the parent's section of that key."""
    rope_type = settings.get("rope_type", str, settings.get("type", str, "default"))
    if rope_type not in known:
        raise parent.refusal(key, f"these types are: {', '.join(known)}")
    return rope_type


def _positions(
    rope_type: str, theta: float, settings: Config, config: Config, context: int, head_dim: int
) -> Positions:
    if head_dim > _MAX_HEAD_DIM:
        raise LooplmError(f"head_dim must be at most {_MAX_HEAD_DIM}, not {head_dim}")
    config.only(rope_interleaved=False)
    if rope_type != "proportional":
        config.only(partial_rotary_factor=1)
        settings.only(partial_rotary_factor=1)
    settings.ignore(_SCALING_KEYS)
    config.ignore(["original_max_position_embeddings"])
    scaled = _SCALINGS[rope_type](settings, config, context, head_dim)
    choice = {"kind": "rope", "theta": theta, "scaling": scaled.scaling}
    return Positions(choice, int(min(scaled.context, max(context, _MAX_CONTEXT))))


def _unscaled(_settings: Config, _config: Config, context: int, _head_dim: int) -> _Scaled:
    return _Scaled(None, context)


def _linear(settings: Config, config: Config, context: int, _head_dim: int) -> _Scaled:
    factor = settings.positive("factor")
    original = _original_context(settings, config, context)
    return _Scaled({"kind": "linear", "factor": factor}, max(context, factor * original))


def _yarn(settings: Config, config: Config, context: int, _head_dim: int) -> _Scaled:
    original = _original_context(settings, config, context)
    factor = settings.positive("factor", context / original)
    scaling = {
        "kind": "yarn",
        "factor": factor,
        "original_context": original,
        "beta_fast": settings.get("beta_fast", float, 0) or 32,
        "beta_slow": settings.get("beta_slow", float, 0) or 1,
        "truncate": settings.get("truncate", bool, not settings.is_null("truncate")),
    }
    mscale = settings.get("mscale", float, 0)
    mscale_all_dim = settings.get("mscale_all_dim", float, 0)
    if "attention_factor" in settings:
        scaling["attention_factor"] = settings.positive("attention_factor")
    elif mscale and mscale_all_dim:
        growth = 0.1 * math.log(max(1, factor))
        scaling["attention_factor"] = (1 + growth * mscale) / (1 + growth * settings.positive("mscale_all_dim"))
    # Model cards say to add YaRN, and to leave max_position_embeddings as it is.
    return _Scaled(scaling, max(context, factor * original))


def _llama3(settings: Config, config: Config, context: int, _head_dim: int) -> _Scaled:
    scaling = {
        "kind": "llama3",
        "factor": settings.positive("factor"),
        "original_context": _original_context(settings, config, context),
        "low_freq_factor": settings.positive("low_freq_factor"),
        "high_freq_factor": settings.positive("high_freq_factor"),
    }
    return _Scaled(scaling, context)


def _longrope(settings: Config, config: Config, context: int, head_dim: int) -> _Scaled:
    """Past the original context the long factors take over, for the earlier tokens too, so we stop there."""
    original = _original_context(settings, config, context)
    short = settings.get("short_factor", list)
    if len(short) != head_dim // 2 or not all(type(each) in (int, float) and each > 0 for each in short):
        raise LooplmError(f"short_factor must be {head_dim // 2} positive numbers")
    factor = settings.positive("factor", context / original)
    usual = math.sqrt(1 + math.log(max(1, factor)) / math.log(max(2, original)))
    scaling = {
        "kind": "per-pair",
        "multipliers": [1 / each for each in short],
        "attention_factor": settings.positive("attention_factor", usual),
    }
    return _Scaled(scaling, context if settings.get("long_factor", list) == short else min(context, original))


def _proportional(settings: Config, config: Config, context: int, head_dim: int) -> _Scaled:
    """Only the fastest pairs turn."""
    share = settings.positive("partial_rotary_factor", config.positive("partial_rotary_factor", 1))
    turning = min(1, share) * head_dim // 2
    factor = settings.positive("factor", 1)
    multipliers = [1 / factor if pair < turning else 0 for pair in range(head_dim // 2)]
    return _Scaled({"kind": "per-pair", "multipliers": multipliers}, context)


def _original_context(settings: Config, config: Config, context: int) -> int:
    key = "original_max_position_embeddings"
    return config.size(key, settings.size(key, context))


_SCALINGS = {
    "default": _unscaled,
    "linear": _linear,
    "dynamic": _unscaled,  # it changes nothing within max_position_embeddings, which stays our context
    "yarn": _yarn,
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
}
