"""Compares a spec with a list of what a format can express. Whatever the list does not name is refused.

A list is a `Settings` table. It gives for each field `ANY`, a tuple of the values that are allowed, or another table.
For a choice, `Kinds` gives a table for each kind that is allowed. A field that the table leaves out must have its
default, so a setting that is added to the spec later is refused until an exporter lists it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from looplm.spec import ModelSpec

ANY = None


@dataclass
class Kinds:
    settings: dict[str | None, Settings]  # by kind. None allows the choice to be absent.


type Settings = dict[str, Settings | Kinds | tuple[Any, ...] | None]


def unlisted(spec: ModelSpec, listed: Settings) -> str | None:
    """The first thing in `spec` that is not listed, by name: such as "carry 'shift'"."""
    return next(_unlisted_fields("", spec, listed), None)


def _named(path: str, value: Any) -> str:
    if isinstance(value, tuple):  # such as overrides, or inner loops
        return path
    return f"{path} {getattr(value, 'kind', value)!r}"


def _unlisted_fields(prefix: str, model: BaseModel, listed: Settings) -> Iterator[str]:
    """In the list's order, so that it can put the likeliest causes first."""
    for name, allowed in listed.items():
        yield from _unlisted(prefix + name, getattr(model, name), allowed)
    for name, field in type(model).model_fields.items():
        if name not in listed and getattr(model, name) != field.default:
            yield _named(prefix + name, getattr(model, name))


def _unlisted(path: str, value: Any, allowed: Settings | Kinds | tuple[Any, ...] | None) -> Iterator[str]:
    if isinstance(allowed, Kinds):
        for choice in value if isinstance(value, tuple) else [value]:
            kind = None if choice is None else choice.kind
            if kind not in allowed.settings:
                yield _named(path, choice)
            elif choice is not None:
                yield from _unlisted_fields(f"{path}.", choice, {"kind": ANY, **allowed.settings[kind]})
    elif isinstance(allowed, dict):
        yield from _unlisted_fields(f"{path}.", value, allowed)
    elif allowed is not ANY and value not in allowed:
        yield _named(path, value)
