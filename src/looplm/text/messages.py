"""Puts messages, as clients send them, in the form that chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from looplm.text.tools import function_of
from looplm.util.errors import LooplmError
from looplm.util.jsons import check_nesting, parse_json

type Message = Mapping[str, Any]

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # clients and templates disagree on the name


def checked_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Copies in which `content` is a string, and a call's `arguments` a mapping."""
    if not isinstance(messages, list | tuple) or not messages:
        raise LooplmError("messages must be a non-empty list of {'role': ..., 'content': ...}")
    check_nesting(messages)
    return [_checked(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _checked(message: Any, place: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str) or not message["role"]:
        raise LooplmError(f"{place} must be a mapping with a 'role' string")
    fields = {key: value for key, value in message.items() if value is not None}  # a null would print as "None"
    fields["content"] = _text_of(message, place)
    calls = fields.get("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise LooplmError(f"{place}.tool_calls must be a list")
    if calls:
        fields["tool_calls"] = [_checked_call(call, place) for call in calls]
    else:
        fields.pop("tool_calls", None)  # some templates ask only whether it is there
    for key in REASONING_FIELDS:
        if key in fields:
            return {"thinking": fields[key], **fields, "reasoning_content": fields[key]}
    return fields


def _text_of(message: Message, place: str) -> str:
    match message.get("content"):
        case str(text):
            return text
        case None if message["role"] == "assistant":  # its turn may hold only tool calls or reasoning
            return ""
        case [*parts]:
            return "".join(_text_of_part(part, place) for part in parts)
        case other:
            raise LooplmError(f"{place} needs a string as its 'content', not {type(other).__name__}")


def _text_of_part(part: Any, place: str) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
    raise LooplmError(f"{place} has a part that is not text: {part!r:.60}")


def _checked_call(call: Any, place: str) -> Message:
    function = function_of(call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise LooplmError(f"{place} holds a tool call without a name")
    given = function.get("arguments") or {}
    try:
        # OpenAI's clients hold the arguments as JSON text.
        arguments = parse_json(given.strip() or "{}") if isinstance(given, str) else given
    except LooplmError as error:
        raise LooplmError(f"{place} holds a tool call in whose arguments {error}") from None
    except ValueError:
        arguments = None
    if not isinstance(arguments, Mapping):
        raise LooplmError(f"{place} holds a tool call whose arguments are not a JSON object: {given!r:.60}")
    return _with_arguments(call, arguments)


def with_arguments_as_text(message: Message) -> Message:
    """For a template that prints a call's arguments as they are."""
    if "tool_calls" not in message:
        return message
    calls = [_with_arguments(call, one_line(function_of(call)["arguments"])) for call in message["tool_calls"]]
    return {**message, "tool_calls": calls}


def _with_arguments(call: Message, arguments: Any) -> Message:
    function = {**function_of(call), "arguments": arguments}
    return {**call, "function": function} if "function" in call else function


def one_line(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise LooplmError(f"tools and their calls must be JSON: {error}") from None
