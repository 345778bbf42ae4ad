"""From a checkpoint's config to its spec. Nothing here imports torch, so that planning is quick."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from looplm.checkpoint.config import Config
from looplm.checkpoint.families import huginn, llama, nanbeige, ouro, qwen3_moe
from looplm.checkpoint.families.common import Translation
from looplm.checkpoint.locate import locate
from looplm.spec import ModelSpec
from looplm.util.errors import LooplmError
from looplm.util.files import read_json

CONFIG, MODEL_TYPE, FORMAT_VERSION = "config.json", "looplm", 1
FAMILIES = {
    "huginn_raven": huginn.huginn,
    "llama": llama.llama,
    "nanbeige": nanbeige.nanbeige,
    "ouro": ouro.ouro,
    "qwen3": llama.qwen3,
    "qwen3_moe": qwen3_moe.qwen3_moe,
}


def read_spec(model: str | os.PathLike[str]) -> ModelSpec:
    """The spec of a folder, a Hugging Face id or "demo". Only the config is read or downloaded."""
    folder = locate(model, [CONFIG])
    return translate(read_json(folder / CONFIG), folder=folder).spec


def translate(config: dict[str, Any], tensors: Collection[str] = (), folder: Path | None = None) -> Translation:
    """`tensors` are the stored names, where they are known. With `folder`, a refusal names the config's file."""
    try:
        return _native(config) if config.get("model_type") == MODEL_TYPE else _published(config, tensors)
    except LooplmError as error:
        raise LooplmError(f"{folder / CONFIG}: {error}" if folder else str(error)) from None


def _published(config: dict[str, Any], tensors: Collection[str]) -> Translation:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        known = ", ".join([*FAMILIES, MODEL_TYPE])
        raise LooplmError(f"unknown model_type {model_type!r:.60}; these work: {known}")
    strict = Config(config)
    translation = FAMILIES[model_type](strict, tensors)
    strict.finish()
    return translation


def _native(config: dict[str, Any]) -> Translation:
    if (version := config.get("format_version")) != FORMAT_VERSION:
        raise LooplmError(f"format_version is {version!r}, and this looplm reads {FORMAT_VERSION}; upgrade looplm")
    if not isinstance(config.get("spec"), dict):
        raise LooplmError("spec is missing")
    return Translation(ModelSpec(**config["spec"]), {})
