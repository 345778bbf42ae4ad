"""Puts the messages of OpenAI's, ShareGPT's and other formats into the one form that chat templates read."""

import re
from collections.abc import Mapping
from typing import Any

from looplm.data.fields import as_objects, as_text, check_unicode, is_empty, named_fields, parsed

type Message = dict[str, Any]

MAX_MESSAGES = 1024

_ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "tool_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
    "function_response": "tool",
    "tool_response": "tool",
    "ipython": "tool",
}
_CALL_ROLES = ("function_call", "tool_call")  # their content is the calls, as JSON
_TEXT_PARTS = ("text", "input_text", "output_text")
_LOSS_FLAGS = ("weight", "train", "training", "loss", "loss_mask")  # 0 or false makes a turn context only
_MESSAGES_AS_JSON = re.compile(r'\s*\[\s*\{\s*"(role|content|from|value)"\s*:')


def is_response(message: Mapping[str, Any]) -> bool:
    """Whether the model is to learn this turn."""
    return message["role"] == "assistant" and message.get("weight") != 0


def is_plain(message: Mapping[str, Any]) -> bool:
    """Whether it is only a speaker's text."""
    return message.keys() == {"role", "content"} and message["role"] in ("system", "user", "assistant")


def as_context(messages: list[Message]) -> list[Message]:
    return [message | {"weight": 0} if is_response(message) else message for message in messages]


def holds_messages(value: Any) -> bool:
    """For a field that may hold either text or messages."""
    if isinstance(value, str):
        return _MESSAGES_AS_JSON.match(value) is not None
    return isinstance(value, list) and all(isinstance(each, Mapping) for each in value)


def read_messages(value: Any, name: str) -> list[Message]:
    value = parsed(value, name)
    if not isinstance(value, list) or len(value) > MAX_MESSAGES:
        raise ValueError(f"'{name}' must be a list of at most {MAX_MESSAGES} messages")
    return [_message(each) for each in value]


def read_history(value: Any) -> list[Message]:
    """Alpaca's earlier turns are pairs of a request and its reply."""
    turns = parsed(value, "history")
    if not isinstance(turns, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        return read_messages(turns, "history")
    messages = []
    for request, reply in turns:
        messages.append({"role": "user", "content": request})
        messages.append({"role": "assistant", "content": reply})
    return read_messages(messages, "history")


def _message(value: Any) -> Message:
    match value:
        case {"role": "system" | "user" | "assistant", "content": str(text)} if len(value) == 2 and text.strip():
            check_unicode(text)
            return dict(value)  # most are in that form already
    if isinstance(value, str) and value.startswith("{"):
        value = parsed(value, "message")
    if not isinstance(value, Mapping):
        raise ValueError(f"a message is an object with a role and content, not {value!r:.40}")
    message = named_fields(value)
    speaker = message.pop("from", message.get("role"))
    content = message.pop("value", message.get("content", ""))
    label = str(speaker).strip().lower()
    if label not in _ROLES:
        raise ValueError(f"a message's role is system, user, assistant or tool, not {speaker!r:.40}")
    message["role"] = _ROLES[label]

    calls = _take_calls(message)
    if label in _CALL_ROLES:
        calls += map(_as_call, as_objects(content, label))
        content = ""
    if calls:
        message["tool_calls"] = calls
    if isinstance(content, list):
        content, reasoning = _join_parts(content)
        if reasoning:
            message["reasoning_content"] = reasoning
    message["content"] = as_text(content, "content", may_be_blank=message["role"] != "assistant" or bool(calls))
    if not _take_loss_flag(message) and message["role"] == "assistant":
        message["weight"] = 0
    return message


def _take_calls(message: Message) -> list[Any]:
    """`function_call` is what OpenAI had before `tool_calls`."""
    calls: list[Any] = []
    if "tool_calls" in message:
        calls += as_objects(message.pop("tool_calls"), "tool_calls")
    if "function_call" in message:
        calls += map(_as_call, as_objects(message.pop("function_call"), "function_call"))
    return calls


def _as_call(function: Mapping[str, Any]) -> Mapping[str, Any]:
    return function if "function" in function else {"type": "function", "function": function}


def _join_parts(parts: list[Any]) -> tuple[str, str]:
    """The text, and the reasoning."""
    text = ""
    reasoning = ""
    for part in parts:
        match part:
            case str():
                text += part
            case {"type": kind, "text": str(words)} if kind in _TEXT_PARTS:
                text += words
            case {"type": "thinking", "thinking": str(words)} | {"type": "reasoning", "text": str(words)}:
                reasoning += words
            case _:
                raise ValueError(f"a part of 'content' must be text or thinking, not {part!r:.40}")
    return text, reasoning


def _take_loss_flag(message: Message) -> bool:
    """Whether the turn may be learned. A flag that asks for more than on or off stays, to be reported as unused."""
    learned = True
    for name in _LOSS_FLAGS:
        if is_empty(message.get(name)):
            continue
        flag = str(message[name]).lower()
        if flag in ("0", "0.0", "false"):
            learned = False
            del message[name]
        elif flag in ("1", "1.0", "true") and (name == "weight" or message["role"] == "assistant"):
            del message[name]
    return learned
