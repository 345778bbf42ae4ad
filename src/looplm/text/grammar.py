"""Writes what an answer may be, JSON or tool calls, as a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from looplm.text.call_forms import JSON_FORM, CallForm, JsonBody, NamedJsonBody, PythonBody, TaggedBody
from looplm.text.closing import closed
from looplm.text.constraint import check_grammar_size
from looplm.text.cursor import ANY_ID
from looplm.text.tools import Schema, Tool, admits, listed_values, referred_to
from looplm.text.typed_messages import MESSAGE_FORM, MessageTokens

# Enough to indent, but bounded: with unlimited white space a weak model never reaches the next value.
_JSON_SPACE = r" |\n[ \t]{0,24}"
_REFERENCE = re.compile(r'"\$ref": ("#[^"\\]*+(?:\\.[^"\\]*+)*+")')
_COMMON = r"""
%llguidance {"no_forcing": true}
SPACE: /[ \n]{1,3}/
TEXT: /(?s:.*)/
ID: /[A-Za-z0-9_-]{1,40}/
"""


def answer_grammar(
    schema: Schema | None,
    tools: Sequence[Tool] = (),
    form: CallForm = JSON_FORM,
    required: bool = False,
    several: bool = True,
) -> str:
    """Its rule `answer` is calls of `tools`, or unless these are `required`, JSON of `schema` or else free text."""
    writer = _Writer(form)
    answers = []
    if schema is not None and not required:
        writer.add("document", writer.json(closed(schema), strict=True))
        answers.append("SPACE? document")
    if tools:
        writer.add_calls(tools, several and form.several)
        if schema is None and not required:
            answers += writer.text_or_calls()
        else:
            answers.append(f"SPACE? {_literal(form.marker)} calls")
    writer.add("answer", " | ".join(answers))
    return "\n".join(writer.rules)


def messages_grammar(
    tokens: MessageTokens, schema: Schema | None, tools: Sequence[Tool], required: bool, several: bool, may_think: bool
) -> str:
    """As `answer_grammar`, for a whole turn of typed messages, its reasoning included."""
    writer = _Writer(MESSAGE_FORM)
    start, thinking, text, call, end, _ = (f"<[{token}]>" for token in tokens)
    answers = []
    if schema is not None and not required:
        answers.append(f"{start} {text} {writer.json(closed(schema), strict=True)} {end}")
    if tools:
        calls = []
        for tool in tools:
            head = _literal(f'{{"name":{json.dumps(tool.name)},"args":')
            arguments = writer.json(closed(tool.parameters), tool.strict)
            calls.append(f'{_literal(tool.name)} {call} {head} {arguments} "}}"')
        writer.add("call", f"{start} ({' | '.join(calls)}) {end}")
        answers.append("call+" if several else "call")
        if schema is None and not required:
            answers.append(f"{start} {text} TEXT {end} {'call*' if several else 'call?'}")
    reasoning = f"({start} {thinking} TEXT {end})?" if may_think else ""
    writer.add("answer", f"{reasoning} ({' | '.join(answers)})")
    return "\n".join(writer.rules)


class _Writer:
    def __init__(self, form: CallForm) -> None:
        self._form = form
        self._spent = 0  # characters written so far; references let a small schema ask for any number
        self.rules = [_COMMON]

    def add(self, name: str, rule: str) -> None:
        self.rules.append(f"{name}: {rule}")

    def json(self, schema: Schema, strict: bool) -> str:
        """Unless `strict`, keywords that llguidance cannot enforce are passed over."""
        options = {"whitespace_pattern": _JSON_SPACE, "lenient": not strict, "coerce_one_of": not strict}
        return self._counted(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def add_calls(self, tools: Sequence[Tool], several: bool) -> None:
        """The rule `calls`, which begins after the first call's marker."""
        form = self._form
        names = [f"tool_{index}" for index in range(len(tools))]
        for name, tool in zip(names, tools, strict=True):
            self.add(name, self._body(name, replace(tool, parameters=closed(tool.parameters))))
        self.add("body", " | ".join(names))
        opening = _with_ids(form.opening.removeprefix(form.marker).lstrip())
        if form.marker:
            opening = f"SPACE? {opening}"
        more_bodies = ""
        if several and form.between:
            more_bodies = f"({'SPACE' if form.between.isspace() else _with_ids(form.between)} body)*"
        closing = ""
        if form.closing:
            before_last = form.closing.removesuffix(form.last_word).rstrip()
            closing = f"{_with_ids(before_last)} SPACE? {_literal(form.last_word)}"
        self.add("frame", f"{opening} body {more_bodies} {closing}")
        more_frames = f"(SPACE? {_literal(form.marker)} frame)*" if several and not form.between else ""
        self.add("calls", f"frame {more_frames}")

    def text_or_calls(self) -> list[str]:
        form = self._form
        if form.has_tag:
            self.add("text_then_open[lazy]", f"TEXT {_literal(form.marker)}")
            return ["TEXT", "text_then_open calls"]
        # With no tag to tell them apart, an answer that starts like a call is one.
        initial = re.escape(form.initial).replace("/", r"\/")
        return [rf"/\s*[^\s{initial}](?s:.*)/", f"SPACE? {_literal(form.marker)} calls"]

    def _body(self, rule: str, tool: Tool) -> str:
        match self._form.body:
            case JsonBody(name_key, arguments_key, other_keys):
                head = f"{json.dumps(name_key)}: {json.dumps(tool.name)}, {json.dumps(arguments_key)}: "
                call_id = f"({_with_ids(f', "id": "{ANY_ID}"')})?" if "id" in other_keys else ""
                return f'"{{" {_literal(head)} {self._arguments(tool)} {call_id} "}}"'
            case NamedJsonBody(after_name):
                return f"{_with_ids(tool.name + after_name)} {self._arguments(tool)}"
            case PythonBody():
                return f'{_literal(tool.name + "(")} {self._keywords(rule, tool)} ")"'
            case TaggedBody() as body:
                return self._tagged(body, tool)

    def _arguments(self, tool: Tool) -> str:
        return self.json(tool.parameters, tool.strict)

    def _keywords(self, rule: str, tool: Tool) -> str:
        """A comma goes before all but the first, and any keyword up to the first required one may be that."""
        required = tool.required
        openings: list[str] = []
        rest = ""
        may_be_empty = True
        for index, (key, schema) in reversed(list(enumerate(tool.properties.items()))):
            value = self.json(_self_contained(schema if isinstance(schema, dict) else {}, tool), tool.strict)
            keyword = f"{rule}_keyword_{index}"
            self.add(keyword, f"{_literal(key + '=')} {value}")
            if key in required:
                openings.clear()
                may_be_empty = False
            openings.append(f"{keyword} {rest}")
            self.add(f"{rule}_from_{index}", f"{_optional(f'", " {keyword}', key not in required)} {rest}")
            rest = f"{rule}_from_{index}"
        return _optional(" | ".join(openings), may_be_empty) if openings else ""

    def _tagged(self, body: TaggedBody, tool: Tool) -> str:
        required = tool.required
        parts = [_with_ids(tool.name + body.after_name)]
        for key in tool.properties:
            values = dict.fromkeys(self._tagged_value(body, tool, branch) for branch in tool.branches(key))
            opening = _literal(body.before_key + key)
            parts.append(_optional(f"{opening} ({' | '.join(values)})", key not in required))
        return " ".join(parts)

    def _tagged_value(self, body: TaggedBody, tool: Tool, branch: Schema) -> str:
        values = listed_values(branch)
        if values:
            return self._counted(" | ".join(_literal(_tagged_spelling(body, value)) for value in values))
        if admits(branch, "") and not tool.is_quoted(branch):
            rule = f"bare_value[lazy]: TEXT {_literal(body.after_value)}"
            if rule not in self.rules:
                self.rules.append(rule)
            return self._counted(f"{_literal(body.before_value)} bare_value")
        value = self.json(_self_contained(branch, tool), tool.strict)
        return f"{_literal(body.before_json or body.before_value)} {value} {_literal(body.after_value)}"

    def _counted(self, text: str) -> str:
        self._spent += len(text)
        check_grammar_size(self._spent)
        return text


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _with_ids(text: str) -> str:
    """A template's own text, which may hold a call's id."""
    return " ID ".join(map(_literal, text.split(ANY_ID)))


def _optional(rule: str, is_optional: bool) -> str:
    return f"({rule})?" if is_optional else f"({rule})"


def _self_contained(branch: Schema, tool: Tool) -> Schema:
    """With what it refers to among the tool's parameters, and no more, since each branch has a copy."""
    pointers: dict[str, int] = {}
    targets: list[Any] = []

    def renamed(match: re.Match[str]) -> str:
        pointer = json.loads(match[1])
        if pointer not in pointers:
            pointers[pointer] = len(targets)
            targets.append(referred_to(tool.parameters, pointer))
        return f'"$ref": "#/$defs/{pointers[pointer]}"'

    def copied(schema: Any) -> str:
        return _REFERENCE.sub(renamed, json.dumps(schema))

    root = copied(branch)
    size = len(root)
    definitions = {}
    for index, target in enumerate(targets):  # copying one may add more
        text = copied(target)
        size += len(text)
        check_grammar_size(size)
        definitions[str(index)] = json.loads(text)
    return json.loads(root) | {"$defs": definitions}


def _tagged_spelling(body: TaggedBody, value: Any) -> str:
    if isinstance(value, str):
        return body.before_value + value + body.after_value
    return (body.before_json or body.before_value) + json.dumps(value, ensure_ascii=False) + body.after_value
