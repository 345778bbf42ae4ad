"""JSON for responses."""

import json
from collections.abc import Iterator
from typing import Any

to_json = json.JSONEncoder(separators=(",", ":")).encode
_ITEMS_AT_ONCE = 128


def to_json_gently(value: Any) -> str:
    """The same text. One call of the encoder holds the GIL to its end, which for a large answer stops every stream."""
    return "".join(_pieces(value))


def _pieces(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and any(isinstance(each, dict | list) for each in value.values()):
        for index, (key, each) in enumerate(value.items()):
            yield f"{',' if index else '{'}{to_json(key)}:"
            yield from _pieces(each)
        yield "}"
    elif isinstance(value, list) and len(value) > _ITEMS_AT_ONCE:
        for start in range(0, len(value), _ITEMS_AT_ONCE):
            yield ("," if start else "[") + to_json(value[start : start + _ITEMS_AT_ONCE])[1:-1]
        yield "]"
    else:
        yield to_json(value)
