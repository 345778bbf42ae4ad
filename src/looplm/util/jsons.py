"""Parses JSON that comes from outside: files, requests and a model's text.

Python's parser goes as deep as its stack allows, and so do the validators, templates and encoders that get the value
next. So the depth has a limit of its own.
"""

import json
from typing import Any

from looplm.util.errors import LooplmError

MAX_NESTING = 128  # arrays and objects inside one another

_TOO_DEEP = f"the JSON is nested more than {MAX_NESTING} levels deep"


def parse_json(text: str | bytes, **options: Any) -> Any:
    """As `json.loads`. Every complaint is a ValueError."""
    try:
        value = json.loads(text, **options)
    except RecursionError:
        raise LooplmError(_TOO_DEEP) from None
    brackets = ("[", "{") if isinstance(text, str) else (b"[", b"{")
    if sum(map(text.count, brackets)) > MAX_NESTING:  # type: ignore[arg-type]
        check_nesting(value)
    return value


def check_nesting(value: Any) -> None:
    """For a value that something else has parsed, or that a caller has built."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [each for each in level if isinstance(each, dict | list | tuple)]
        if not containers:
            return
        containers = list({id(each): each for each in containers}.values())  # a caller's value may hold itself
        level = [child for each in containers for child in (each.values() if isinstance(each, dict) else each)]
    raise LooplmError(_TOO_DEEP)
