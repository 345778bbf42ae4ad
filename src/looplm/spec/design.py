"""Designs as users write them: a preset's name or a TOML file, with changes."""

from pathlib import Path
from typing import Any

from looplm.spec.model import ModelSpec
from looplm.spec.presets import DEFAULT_SIZE, preset
from looplm.spec.recipe_file import read_recipe_file
from looplm.util.errors import LooplmError


def design(source: str | Path | ModelSpec, **changes: Any) -> ModelSpec:
    """`changes`, like the file's keys, are `size`, `initial_state` and the fields of `ModelSpec`."""
    if isinstance(source, ModelSpec):
        return source.with_options(**changes)
    if not isinstance(source, Path) and not str(source).lower().endswith(".toml"):
        return from_fields({"preset": source} | changes)
    return from_fields(read_recipe_file(source).top | changes, file=source)


def from_fields(fields: dict[str, Any], file: str | Path | None = None) -> ModelSpec:
    """From the keys of a design file. A complaint names `file`."""
    changes = {key: value for key, value in fields.items() if value is not None}
    try:
        base = preset(changes.pop("preset", "vanilla"), changes.pop("size", DEFAULT_SIZE))
        if "loops" in changes:
            changes.setdefault("trained_loops", (1 if base.trained_loops else changes["loops"], changes["loops"]))
        return base.with_options(**changes)
    except LooplmError as error:
        raise LooplmError(f"{file}: {error}" if file else str(error)) from None
