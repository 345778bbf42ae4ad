"""Designs as users write them: a preset's name or a TOML file, with changes."""

import tomllib
from pathlib import Path
from typing import Any

from looplm.spec.model import ModelSpec
from looplm.spec.presets import DEFAULT_SIZE, preset
from looplm.util.errors import LooplmError

MAX_FILE_BYTES = 1 << 20
_RECIPE_TABLES = ("train", "stages")  # a recipe is a design with these added


def design(source: str | Path | ModelSpec, **changes: Any) -> ModelSpec:
    """`changes`, like the file's keys, are `size`, `initial_state` and the fields of `ModelSpec`."""
    if isinstance(source, ModelSpec):
        return source.with_options(**changes)
    if not isinstance(source, Path) and not str(source).lower().endswith(".toml"):
        return _from_fields({"preset": source} | changes)
    try:
        with open(source, encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
        if len(text) > MAX_FILE_BYTES:
            raise LooplmError("a design file is at most 1 MiB")
        if not (document := tomllib.loads(text)):
            raise LooplmError("it is empty")
        fields = {key: value for key, value in document.items() if key not in _RECIPE_TABLES}
        return _from_fields(fields | changes)
    except OSError as error:
        raise LooplmError(f"{source}: {error.strerror}") from None
    except ValueError as error:
        raise LooplmError(f"{source}: {error}") from None


def _from_fields(fields: dict[str, Any]) -> ModelSpec:
    base = preset(fields.pop("preset", "vanilla"), fields.pop("size", DEFAULT_SIZE))
    if "loops" in fields:
        fields.setdefault("trained_loops", (1 if base.trained_loops else fields["loops"], fields["loops"]))
    return base.with_options(**fields)
