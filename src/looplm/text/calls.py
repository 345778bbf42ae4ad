"""Finds tool calls in a streamed answer. Both forms are read, whichever the template asked for:

<tool_call>{"name": NAME, "arguments": {KEY: VALUE}}</tool_call>
<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from looplm.text.tags import CALL_TAGS
from looplm.text.tools import Tool, finite_json

_OPEN, _CLOSE = CALL_TAGS
_FUNCTION = re.compile(r"\s*<function=([^<>\s]+)>")
_KEY = re.compile(r"\s*<parameter=([^<>\n]+)>\n?")
_VALUE_END = re.compile(r"\n?</parameter>(?=\s*(?:<parameter=|</function>))")
_XML_END = re.compile(rf"\s*</function>\s*{_CLOSE}")
_JSON_TEXT = re.compile(r'(?:[^"<]++|"(?:[^"\\]++|\\.)*+")*+', re.DOTALL)  # up to a tag, or a string that is open


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class CallParser:
    """A call comes out whole, once it is closed. What only looks like the start of one comes out as text."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools = {tool.name: tool for tool in tools}
        self._held = ""  # a call that is open, or what may turn out to be its tag
        self._space = ""  # dropped if a call comes next
        self._after_call = False

    def push(self, text: str) -> list[str | Call]:
        self._held += text
        if self._held.startswith(_OPEN) and _CLOSE not in self._held[-len(text) - len(_CLOSE) :]:
            return []
        return self._take(final=False)

    def flush(self) -> list[str | Call]:
        parts = self._take(final=True)
        return [*parts, self._space] if self._space else parts

    def _take(self, final: bool) -> list[str | Call]:
        parts: list[str | Call] = []
        while (start := self._held.find(_OPEN)) >= 0:
            parts += self._release(start)
            try:
                # Models sometimes end their turn without the closing tag.
                found = self._read(self._held + _CLOSE * final) if final or _CLOSE in self._held else None
                if not found and not final:
                    return parts
            except ValueError:
                found = None
            if found:
                parts.append(found[0])
                self._held, self._space, self._after_call = self._held[found[1] :], "", True
            else:
                parts += self._release(len(_OPEN))
        last = self._held.rfind("<")
        may_open = not final and last >= 0 and _OPEN.startswith(self._held[last:])
        return parts + self._release(last if may_open else len(self._held))

    def _release(self, length: int) -> list[str]:
        text, self._held = self._held[:length], self._held[length:]
        text = text.lstrip() if self._after_call else text
        if not (body := text.rstrip()):
            self._space += text
            return []
        space, self._space, self._after_call = self._space, text[len(body) :], False
        return [space + body]

    def _read(self, text: str) -> tuple[Call, int] | None:
        """The call that opens `text`, and its end. None if an argument is still open; ValueError if it is no call."""
        if function := _FUNCTION.match(text, len(_OPEN)):
            return self._read_xml(text, function[1], function.end())
        return _read_json(text)

    def _read_xml(self, text: str, name: str, position: int) -> tuple[Call, int] | None:
        tool, arguments = self._tools.get(name, Tool(name, {})), {}
        while key := _KEY.match(text, position):
            if not (end := _VALUE_END.search(text, key.end())):
                return None
            arguments[key[1]], position = tool.typed(key[1], text[key.end() : end.start()]), end.end()
        if not (end := _XML_END.match(text, position)):
            if _CLOSE not in text[position:]:  # the tag that was seen is inside an argument
                return None
            raise ValueError("not a call")
        return Call(name, arguments), end.end()


def _read_json(text: str) -> tuple[Call, int] | None:
    body = _JSON_TEXT.match(text, len(_OPEN))
    assert body
    if not text.startswith(_CLOSE, body.end()):
        if _CLOSE.startswith(text[body.end() :]) or text[body.end()] == '"':
            return None
        raise ValueError("not a call")
    match finite_json(body[0]):
        case {"name": str(name), **rest} if rest.keys() <= {"arguments"}:
            arguments = rest.get("arguments", {})
            arguments = finite_json(arguments) if isinstance(arguments, str) else arguments
            if isinstance(arguments, dict):
                return Call(name, arguments), body.end() + len(_CLOSE)
    raise ValueError("not a call")
