"""JSON for responses."""

import json
from collections.abc import Iterator
from itertools import batched
from typing import Any

type Json = dict[str, Any]

to_json = json.JSONEncoder(separators=(",", ":")).encode
_ITEMS_AT_ONCE = 128


def to_json_gently(value: Any) -> str:
    """The same text, where a dict's value may also be an iterator in place of a list.

    One call of the encoder holds the GIL to its end, which for a large answer would stop every stream.
    """
    return "".join(_pieces(value))


def _pieces(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and any(isinstance(each, dict | list | Iterator) for each in value.values()):
        for index, (key, each) in enumerate(value.items()):
            yield f"{',' if index else '{'}{to_json(key)}:"
            yield from _pieces(each)
        yield "}"
    elif isinstance(value, list | Iterator):
        yield "["
        for index, items in enumerate(batched(value, _ITEMS_AT_ONCE, strict=False)):
            yield ("," if index else "") + to_json(items)[1:-1]
        yield "]"
    else:
        yield to_json(value)
