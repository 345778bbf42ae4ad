"""Reads the values in a record's fields. Complaints are ValueErrors, to which the caller adds the record's place."""

import json
import math
from collections.abc import Mapping
from typing import Any

from looplm.util.jsons import parse_json


def named_fields(value: Mapping[Any, Any]) -> dict[str, Any]:
    """By lower-case name. A table gives null, and pandas NaN, for the fields that only other rows have."""
    return {
        str(name).strip().lower(): field
        for name, field in value.items()
        if field is not None and not (isinstance(field, float) and math.isnan(field))
    }


def is_empty(value: Any) -> bool:
    """Unlike `not value`, this is false of 0."""
    return value is None or value in ("", [], {})


def as_text(value: Any, name: str, may_be_blank: bool = False) -> str:
    if isinstance(value, int | float):
        return json.dumps(value)
    if not isinstance(value, str):
        raise ValueError(f"'{name}' must be text, not {value!r:.40}")
    if not may_be_blank and not value.strip():
        raise ValueError(f"'{name}' is empty")
    check_unicode(value)
    return value


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"it holds U+{ord(text[error.start]):04X}, which is only half of a character") from None


def parsed(value: Any, name: str) -> Any:
    """A cell of a table holds a list or an object as JSON."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except json.JSONDecodeError as error:
        raise ValueError(f"'{name}' is text, but not JSON: {error.msg}") from None


def as_objects(value: Any, name: str) -> list[Mapping[str, Any]]:
    """A list of objects, or just one. The list, or each object, may be JSON text."""
    value = None if is_empty(value) else parsed(value, name)
    if is_empty(value):
        return []
    objects = [parsed(each, name) for each in value] if isinstance(value, list) else [value]
    if not all(isinstance(each, Mapping) for each in objects):
        raise ValueError(f"'{name}' must be a list of objects, not {value!r:.40}")
    return objects
