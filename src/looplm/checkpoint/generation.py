"""A checkpoint's default settings for generating."""

import warnings
from pathlib import Path
from typing import Any

from looplm.checkpoint.config import GENERATION_KEYS
from looplm.util.errors import LooplmError, LooplmWarning
from looplm.util.files import read_json

GENERATION_CONFIG = "generation_config.json"
_NOT_APPLIED = {"no_repeat_ngram_size": 0, "num_beams": 1, "typical_p": 1}


def generation_config(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """The generation config, or without one those keys of the model's config. Stop tokens come from both."""
    path = folder / GENERATION_CONFIG
    settings = read_json(path) if path.exists() else {key: config[key] for key in GENERATION_KEYS & set(config)}
    stops: list[Any] = []
    for ids in (settings.get("eos_token_id"), config.get("eos_token_id")):
        stops += ids if isinstance(ids, list) else [] if ids is None else [ids]
    if not all(isinstance(token, int) for token in stops):
        raise LooplmError(f"{folder}: eos_token_id must be a token id or a list of them")
    return {key: value for key, value in settings.items() if value is not None} | {"eos_token_id": sorted(set(stops))}


def default_options(settings: dict[str, Any]) -> dict[str, Any]:
    """A generation config, in the names that `LLM.generate` takes."""
    for key, neutral in _NOT_APPLIED.items():
        if settings.get(key, neutral) != neutral:
            warnings.warn(f"{GENERATION_CONFIG} sets {key}, which looplm does not apply", LooplmWarning, stacklevel=3)
    samples = settings.get("do_sample", "temperature" in settings)
    options = {key: settings[key] for key in ("top_k", "top_p", "min_p", "repetition_penalty") if key in settings}
    return options | {"temperature": settings.get("temperature", 1.0) if samples else 0.0}
