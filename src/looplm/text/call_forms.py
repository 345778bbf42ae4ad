"""The forms in which models write tool calls, and how each is read.

A form is a frame around one or more bodies:

    opening BODY (between BODY)* closing

A body names a function and gives its arguments, in one of four ways. The literal text of both comes from the
checkpoint's chat template (see `probes.py`), and white space around its words never matters.
"""

import re
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any, NamedTuple

from looplm.text.cursor import TAG, Cursor, words
from looplm.text.tools import Tool, finite_json, literal_value

_NAME = re.compile(r"\s*([\w.:/-]*)")
_KEYWORD = re.compile(r"\s*([\w-]*)")
_KEY = re.compile(r'([^<>"\n]*)')
_QUOTED_KEY = re.compile(r'\s*\{?\s*"?(\w*)')
_MARKER = re.compile(rf"{TAG}|\S*")
_ARGUMENT_KEYS = ("arguments", "parameters")  # models mix them up
_INERT_KEYS = ("id", "type")

type Tools = Mapping[str, Tool]


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class JsonBody:
    """{"name": NAME, "arguments": {KEY: VALUE}}"""

    name_key: str = "name"
    arguments_key: str = "arguments"
    other_keys: tuple[str, ...] = ()

    def read(self, cursor: Cursor, tools: Tools, form: CallForm) -> Call:
        argument_keys = (self.arguments_key, *_ARGUMENT_KEYS)
        known_keys = {self.name_key, *argument_keys, *self.other_keys, *_INERT_KEYS}
        if cursor.peek(_QUOTED_KEY) not in known_keys:  # so that other JSON is not held back to its end
            raise ValueError("not a call")
        fields = _as_object(finite_json(cursor.take_value()))
        name = fields.get(self.name_key)
        if not isinstance(name, str) or not fields.keys() <= known_keys:
            raise ValueError("not a call")
        arguments: Any = next((fields[key] for key in argument_keys if key in fields), {})
        if isinstance(arguments, str):
            arguments = finite_json(arguments)
        return Call(name, _as_object(arguments))


@dataclass(frozen=True)
class NamedJsonBody:
    """NAME[ARGS]{KEY: VALUE}"""

    after_name: str

    def read(self, cursor: Cursor, tools: Tools, form: CallForm) -> Call:
        name = cursor.take(_NAME)
        cursor.expect(self.after_name)
        if not cursor.sees("{"):
            raise ValueError("not a call")
        return Call(name, _as_object(finite_json(cursor.take_value())))


@dataclass(frozen=True)
class PythonBody:
    """NAME(KEY=VALUE, KEY=VALUE)"""

    def read(self, cursor: Cursor, tools: Tools, form: CallForm) -> Call:
        name = cursor.take(_NAME)
        cursor.expect("(")
        arguments = {}
        while not cursor.accept(")"):
            key = cursor.take(_KEYWORD)
            cursor.expect("=")
            arguments[key] = literal_value(cursor.take_value())
            cursor.accept(",")
        return Call(name, arguments)


@dataclass(frozen=True)
class TaggedBody:
    """NAME><parameter=KEY>VALUE</parameter>, where strings are bare, so a mark or the tool's schema tells each type."""

    after_name: str
    before_key: str
    before_value: str
    after_value: str
    before_json: str = ""  # in place of `before_value`, where the form itself marks a value that is not a string

    def read(self, cursor: Cursor, tools: Tools, form: CallForm) -> Call:
        name = cursor.take(_NAME)
        cursor.expect(self.after_name)
        tool = tools.get(name) or Tool(name, {})
        arguments = {}
        while cursor.accept(self.before_key):
            key = cursor.take(_KEY)
            is_json = bool(self.before_json) and cursor.accept(self.before_json)
            if not is_json:
                cursor.expect(self.before_value)
            if self.before_value.endswith("\n"):
                cursor.skip_newline()
            text = cursor.take_until(self._value_end(form))
            if self.before_json:
                arguments[key] = literal_value(text) if is_json else text
            else:
                arguments[key] = tool.typed(key, text)
        return Call(name, arguments)

    def _value_end(self, form: CallForm) -> re.Pattern[str]:
        """A value may hold its own closing tag, so it ends only where the call can go on."""
        followers = [r"\s*".join(map(re.escape, words(self.before_key)))]
        followers += [re.escape(words(literal)[0]) for literal in (form.between or "", form.closing) if words(literal)]
        newline = r"\n?" if self.after_value.startswith("\n") else ""
        return re.compile(rf"{newline}{re.escape(self.after_value.strip())}(?=\s*(?:{'|'.join(followers)}))")


type Body = JsonBody | NamedJsonBody | PythonBody | TaggedBody


@dataclass(frozen=True)
class CallForm:
    opening: str
    body: Body
    closing: str
    between: str | None = None  # None where each call has a frame of its own
    several: bool = True  # whether the template can write more than one call in a turn
    after_text: bool = True  # whether a call may follow text, or only open the answer

    @cached_property
    def marker(self) -> str:
        """The opening's first word."""
        found = _MARKER.match(self.opening)
        assert found
        return found[0]

    @cached_property
    def has_tag(self) -> bool:
        """Whether calls open with what ordinary text would not hold."""
        return self.marker.startswith("<") or re.fullmatch(TAG, self.marker) is not None

    @cached_property
    def initial(self) -> str:
        """The first character of every call, or "" if that is the first of a tool's name."""
        return self.opening[:1] or ("{" if isinstance(self.body, JsonBody) else "")

    @cached_property
    def last_word(self) -> str:
        if self.closing:
            return words(self.closing)[-1]
        return ")" if isinstance(self.body, PythonBody) else "}"

    @cached_property
    def literals(self) -> list[str]:
        parts = [self.opening, self.between, self.closing, *astuple(self.body)]
        return [part for part in parts if isinstance(part, str)]

    def read(self, cursor: Cursor, tools: Tools) -> list[Call]:
        """The calls of one frame. ValueError if the text is not one, and `Incomplete` if that is not yet known."""
        cursor.expect(self.opening)
        calls = [self.body.read(cursor, tools, self)]
        while self._accept_between(cursor):
            calls.append(self.body.read(cursor, tools, self))
        self._read_closing(cursor)
        if not self.has_tag and not all(call.name in tools for call in calls):
            raise ValueError("not a call")
        return calls

    def _accept_between(self, cursor: Cursor) -> bool:
        if self.between is None:
            return False
        if self.between.isspace():
            return not (cursor.sees(self.closing) or cursor.is_at_end())
        return cursor.accept(self.between)

    def _read_closing(self, cursor: Cursor) -> None:
        """Models sometimes end their turn without the last tag. Something must still show that the call is whole."""
        if not self.closing:
            return
        before_last = self.closing.removesuffix(self.last_word)
        cursor.expect(before_last)
        is_whole = bool(before_last.strip()) or not isinstance(self.body, TaggedBody)
        if not (is_whole and cursor.is_at_end()):
            cursor.expect(self.last_word)


JSON_FORM = CallForm("<tool_call>\n", JsonBody(), "\n</tool_call>")
XML_FORM = CallForm(
    "<tool_call>\n<function=", TaggedBody(">", "\n<parameter=", ">\n", "\n</parameter>"), "\n</function>\n</tool_call>"
)


def _as_object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("not an object")
    return value
