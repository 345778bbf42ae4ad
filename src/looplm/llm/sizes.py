"""Refuses what is far beyond the model's context before it is rendered or tokenised, which takes far more memory."""

from collections.abc import Mapping
from typing import Any

from looplm.text import Tokenizer
from looplm.util.errors import ContextFullError
from looplm.util.jsons import check_nesting

MAX_CHARACTERS_PER_TOKEN = 64  # over a whole prompt
_UNPRINTED = 8  # a chat may hold this many contexts of text, since templates drop old reasoning
_INDENT = 4  # characters that a template may print before a value, for each level of nesting
_ARGUMENT_VALUE = 16  # characters that stand for a value inside a call's arguments, which is parsed and copied


def check_text_size(tokenizer: Tokenizer, text: str, context: int) -> None:
    is_escaped = tokenizer.is_escaped(text)  # marks are long, and add no token
    too_long = len(text) > MAX_CHARACTERS_PER_TOKEN * context and not is_escaped
    if too_long or tokenizer.surely_exceeds(text, context):
        raise ContextFullError(f"the prompt is longer than the model's context of {context} tokens", context)


def check_chat_size(tokenizer: Tokenizer, parts: list[Any], context: int) -> None:
    """`parts` are messages, tools and whatever else a template may print."""
    for part in parts:
        check_nesting(part)
    strings = _strings_within(parts, MAX_CHARACTERS_PER_TOKEN * context)
    most_tokens = _UNPRINTED * context
    if strings is not None and sum(map(len, strings)) <= most_tokens:
        return
    if strings is None or tokenizer.surely_exceeds("".join(strings), most_tokens):
        message = f"the messages and tools are far more than the model's context of {context} tokens"
        raise ContextFullError(message, context)


def _strings_within(values: list[Any], characters: int) -> list[str] | None:
    """Every string in the values. None if printing them could take more than this many characters."""
    strings = []
    depth = 0
    while values and characters >= 0:
        below: list[Any] = []
        for value in values:
            if isinstance(value, str):
                strings.append(value)
                characters -= len(value)
            elif isinstance(value, Mapping):
                characters -= _size_when_parsed(value.get("arguments"))
                below += [*value.keys(), *value.values()]
            elif isinstance(value, list | tuple):
                below += value
        characters -= _INDENT * depth * len(below)
        values = below
        depth += 1
    return strings if characters >= 0 else None


def _size_when_parsed(arguments: Any) -> int:
    return _ARGUMENT_VALUE * sum(map(arguments.count, "[{,")) if isinstance(arguments, str) else 0
