"""From a checkpoint's config to its spec. Nothing here imports torch, so that planning is quick."""

import functools
import os
import warnings
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from looplm.checkpoint.config import Config
from looplm.checkpoint.families import dory, huginn, iquest, llama, nanbeige, olmo, ouro, qwen, smollm
from looplm.checkpoint.families.common import Translation
from looplm.checkpoint.locate import locate
from looplm.spec import ModelSpec
from looplm.util.atomic import Snapshot
from looplm.util.errors import LooplmError, LooplmWarning
from looplm.util.files import read_json

CONFIG = "config.json"
MODEL_TYPE = "looplm"
FORMAT_VERSION = 1
FAMILIES = {
    "dory": dory.dory,
    "huginn_raven": huginn.huginn,
    "iquestloopcoder": iquest.loop_coder,
    "llama": llama.llama,
    "ministral": llama.mistral,
    "mistral": llama.mistral,
    "nanbeige": nanbeige.nanbeige,
    "olmo2": olmo.olmo2,
    "ouro": ouro.ouro,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_moe": qwen.qwen3_moe,
    "smollm3": smollm.smollm3,
}


def read_spec(model: str | os.PathLike[str]) -> ModelSpec:
    """The spec of a folder, a Hugging Face id or "demo". Only the config is read or downloaded."""
    folder = locate(model, [CONFIG])
    translation = translate(read_config(folder), folder=folder)
    name_unknown_keys(translation, folder)
    return translation.spec


def read_config(folder: Path) -> dict[str, Any]:
    files = Snapshot(folder)
    with files.unchanged():
        return read_json(files.path(CONFIG))


def translate(config: dict[str, Any], tensors: Collection[str] = (), folder: Path | None = None) -> Translation:
    """`tensors` are the stored names, where they are known. With `folder`, a refusal names the config's file."""
    try:
        return _native(config) if config.get("model_type") == MODEL_TYPE else _published(config, tensors)
    except LooplmError as error:
        raise LooplmError(f"{folder / CONFIG}: {error}" if folder else str(error)) from None


def name_unknown_keys(translation: Translation, folder: Path) -> None:
    if translation.unknown_keys:
        keys = ", ".join(translation.unknown_keys)
        _warn_once(folder.resolve(), f"{keys:.300}")


@functools.cache
def _warn_once(folder: Path, keys: str) -> None:
    """One command may open a checkpoint several times."""
    message = f"{folder / CONFIG}: ignoring {keys}, which neither this family's code nor transformers reads"
    warnings.warn(message, LooplmWarning, stacklevel=1)


def _published(values: dict[str, Any], tensors: Collection[str]) -> Translation:
    model_type = values.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        known = ", ".join([*FAMILIES, MODEL_TYPE])
        raise LooplmError(f"unknown model_type {model_type!r:.60}; these work: {known}")
    config = Config(values)
    config.refuse_variants()
    translation = FAMILIES[model_type](config, tensors)
    return replace(translation, unknown_keys=config.finish())


def _native(config: dict[str, Any]) -> Translation:
    version = config.get("format_version")
    if version != FORMAT_VERSION:
        raise LooplmError(f"format_version is {version!r}, and this looplm reads {FORMAT_VERSION}; upgrade looplm")
    if not isinstance(config.get("spec"), dict):
        raise LooplmError("spec is missing")
    return Translation(ModelSpec(**config["spec"]), {})
