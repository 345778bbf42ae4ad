"""What the adapters share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from looplm.checkpoint.config import Config
from looplm.spec import ModelSpec


class Piece(NamedTuple):
    """A stored tensor that is one of our parameters, or the next rows of one."""

    name: str
    shape: tuple[int, ...] | None = None  # None: our parameter's
    padded: bool = False  # whether unused rows may follow


type Sources = dict[str, Sequence[Piece]]  # our parameter's name -> its pieces


@dataclass
class Translation:
    spec: ModelSpec
    sources: Sources  # empty where each parameter is stored under its own name
    copies: dict[str, str] = field(default_factory=dict)  # a tied tensor that may be stored twice -> its twin
    derived: tuple[str, ...] = ()  # endings of the names of stored tables that we compute


def rope(config: Config, default_theta: float, context: int) -> dict[str, Any]:
    """RoPE settings, in either of transformers' spellings."""
    config.only(partial_rotary_factor=1, rope_interleaved=False)
    key = "rope_scaling" if "rope_scaling" in config else "rope_parameters"
    settings = config.section(key)
    settings.only(partial_rotary_factor=1)
    theta = settings.get("rope_theta", float, config.get("rope_theta", float, default_theta))
    kind = settings.get("rope_type", str, settings.get("type", str, "default"))
    if kind == "default":
        return {"kind": "rope", "theta": theta}
    if kind not in ("yarn", "llama3"):
        raise config.refusal(key, "yarn and llama3 are")
    original = settings.size("original_max_position_embeddings", context)
    scaling = {"kind": kind, "factor": settings.get("factor", float), "original_context": original}
    if kind == "llama3":
        scaling |= {name: settings.get(name, float) for name in ("low_freq_factor", "high_freq_factor")}
    else:
        optional = {"beta_fast": float, "beta_slow": float, "attention_factor": float, "truncate": bool}
        scaling |= {name: settings.get(name, kind) for name, kind in optional.items() if name in settings}
    return {"kind": "rope", "theta": theta, "scaling": scaling}


def block_names(spec: ModelSpec) -> list[str]:
    """The prefix of each stored block's parameters, in order."""
    return [f"stages.{s}.blocks.{b}" for s, stage in enumerate(spec.stages) for b in range(len(stage.mixers))]
