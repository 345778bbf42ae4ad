"""Writes what an answer may be, JSON or tool calls, as a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Sequence
from typing import Any

from looplm.text.constraint import MAX_GRAMMAR_CHARACTERS, TOO_LARGE
from looplm.text.tools import Form, Schema, Tool, admits, listed_values
from looplm.util.errors import LooplmError

# Enough to indent, but bounded: with unlimited white space a weak model never reaches the next value.
_JSON_SPACE = r" |\n[ \t]{0,24}"
_REFERENCE = re.compile(r'"\$ref": ("#[^"\\]*+(?:\\.[^"\\]*+)*+")')
_COMMON = r"""
%llguidance {"no_forcing": true}
SPACE: /[ \n]{1,3}/
TEXT: /(?s:.*)/
text_then_open[lazy]: TEXT "<tool_call>"
bare_value[lazy]: TEXT "\n</parameter>"
"""


def answer_grammar(
    schema: Schema | None, tools: Sequence[Tool] = (), form: Form = "json", required: bool = False, several: bool = True
) -> str:
    """An answer that is calls of `tools`, or unless these are `required`, JSON of `schema` or else free text."""
    rules, answers = [_COMMON], []
    if schema is not None and not required:
        rules.append(f"document: {_json(schema, strict=True)}")
        answers.append("SPACE? document")
    if tools:
        body = _xml_call if form == "xml" else _json_call
        rules += [f"tool_{index}: {body(tool)}" for index, tool in enumerate(tools)]
        choice = " | ".join(f"tool_{index}" for index in range(len(tools)))
        rules.append(rf'call: SPACE? ({choice}) SPACE? "</tool_call>"')
        rules.append('calls: call (SPACE? "<tool_call>" call)*' if several else "calls: call")
        free = schema is None and not required
        answers += ["TEXT", "text_then_open calls"] if free else ['SPACE? "<tool_call>" calls']
    return "\n".join([*rules, f"start: {' | '.join(answers)}"])


def _json(schema: Schema, strict: bool) -> str:
    """Unless `strict`, keywords that llguidance cannot enforce are passed over."""
    options = {"whitespace_pattern": _JSON_SPACE, "lenient": not strict, "coerce_one_of": not strict}
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def _json_call(tool: Tool) -> str:
    opening = f'{{"name": {json.dumps(tool.name)}, "arguments": '
    # As in the XML form, only declared arguments: a weak model would go on inventing others.
    closed = {"additionalProperties": False} if tool.properties else {}
    return f'{json.dumps(opening)} {_json(closed | tool.parameters, tool.strict)} "}}"'


def _xml_call(tool: Tool) -> str:
    required = tool.parameters.get("required")
    parts, size = [json.dumps(f"<function={tool.name}>")], 0
    for key in tool.properties:
        values = " | ".join(dict.fromkeys(_xml_value(tool, branch) for branch in tool.branches(key)))
        if (size := size + len(values)) > MAX_GRAMMAR_CHARACTERS:
            raise LooplmError(TOO_LARGE)
        opening = json.dumps(f"\n<parameter={key}>\n")
        parts.append(f"({opening} ({values})){'' if isinstance(required, list) and key in required else '?'}")
    return " ".join([*parts, r'"\n</function>"'])


def _xml_value(tool: Tool, branch: Schema) -> str:
    closing = "\n</parameter>"
    if values := listed_values(branch):
        return " | ".join(json.dumps(_spelling(value) + closing) for value in values)
    if admits(branch, "") and not tool.is_quoted(branch):
        return "bare_value"
    return f"{_json(_self_contained(branch, tool), tool.strict)} {json.dumps(closing)}"


def _self_contained(branch: Schema, tool: Tool) -> Schema:
    """With what it refers to among the tool's parameters, and no more, since each branch has a copy."""
    pointers: dict[str, int] = {}
    targets: list[Any] = []

    def renamed(match: re.Match[str]) -> str:
        if (pointer := json.loads(match[1])) not in pointers:
            pointers[pointer] = len(targets)
            targets.append(tool.referred_to(pointer))
        return f'"$ref": "#/$defs/{pointers[pointer]}"'

    def copied(schema: Any) -> Any:
        return json.loads(_REFERENCE.sub(renamed, json.dumps(schema)))

    return copied(branch) | {"$defs": {str(index): copied(target) for index, target in enumerate(targets)}}  # it grows


def _spelling(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
