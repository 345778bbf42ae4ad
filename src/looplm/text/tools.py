"""Tools as a request declares them, and how a checkpoint is told of them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import unquote

from looplm.text.template import Message, checked_messages
from looplm.text.tokenizer import Tokenizer
from looplm.util.errors import LooplmError

Form = Literal["xml", "json"]
type Schema = dict[str, Any]

_MAX_BRANCHES = 256  # visited for one parameter; it also ends a circle of references
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_STRING_RULES = {"pattern", "format", "minLength", "maxLength", "allOf"}


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    strict: bool = False

    @classmethod
    def declared(cls, tool: Mapping[str, Any]) -> Tool:
        """From OpenAI's {"type": "function", "function": ...}."""
        function = tool["function"]
        parameters = function.get("parameters") or {"properties": {}, "additionalProperties": False}
        return cls(function["name"], {**parameters, "type": "object"}, bool(function.get("strict")))

    @property
    def properties(self) -> Schema:
        properties = self.parameters.get("properties")
        return properties if isinstance(properties, dict) else {}

    def branches(self, key: str) -> list[Schema]:
        """The alternatives for a parameter's value, each of one type at most."""
        pending, found = [self.properties.get(key, {})], list[Schema]()
        for _ in range(_MAX_BRANCHES):
            if not pending:
                return found or [{}]
            if len(pending) > _MAX_BRANCHES:
                break
            schema = pending.pop(0)
            parts = list(self._alternatives(schema)) if isinstance(schema, dict) else [{}]
            pending += parts
            found += [] if parts else [schema]
        return [{}]

    def _alternatives(self, schema: Schema) -> Iterator[Schema]:
        def merged(key: str, part: Any) -> Schema:
            return {name: value for name, value in schema.items() if name != key} | (
                part if isinstance(part, dict) else {}
            )

        match schema:
            case {"$ref": str(pointer)}:
                yield merged("$ref", self.referred_to(pointer))
            case {"allOf": [only]}:
                yield merged("allOf", only)
            case {"anyOf": list(parts)}:
                yield from (merged("anyOf", part) for part in parts[:_MAX_BRANCHES])
            case {"oneOf": list(parts)}:
                yield from (merged("oneOf", part) for part in parts[:_MAX_BRANCHES])
            case {"type": list(names)}:
                yield from (merged("type", {"type": name}) for name in names[:_MAX_BRANCHES])

    def referred_to(self, pointer: str) -> Any:
        """None where the pointer leads nowhere."""
        target: Any = self.parameters
        for step in unquote(pointer).split("/")[1:]:
            parts = {str(index): part for index, part in enumerate(target)} if isinstance(target, list) else target
            target = parts.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(parts, dict) else None
        return target

    def is_quoted(self, branch: Schema) -> bool:
        """The XML form leaves strings bare, but only a JSON string can be held to a pattern, a format or a length."""
        return self.strict and listed_values(branch) is None and bool(_STRING_RULES & branch.keys())

    def typed(self, key: str, text: str) -> Any:
        """A value of the XML form, in which the schema alone tells the number 7 from the string."""
        branches = self.branches(key)
        try:
            value = finite_json(_PYTHON_LITERALS.get(text.strip(), text))
        except ValueError:
            return text
        if isinstance(value, str):
            return value if any(map(self.is_quoted, branches)) else text
        # Where no string is allowed, the value is nearer to what was meant even if its type is wrong too.
        fits = any(admits(branch, value) for branch in branches) or not any(admits(branch, text) for branch in branches)
        return value if fits else text


_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}  # as some templates print them


def finite_json(text: str) -> Any:
    """Python reads NaN and 1e999, which a client's parser would refuse."""
    try:
        value = json.loads(text, strict=False)
        json.dumps(value, allow_nan=False)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    return value


def listed_values(branch: Schema) -> list[Any] | None:
    return [branch["const"]] if "const" in branch else branch["enum"] if isinstance(branch.get("enum"), list) else None


def admits(branch: Schema, value: Any) -> bool:
    """Whether a value is of the branch's type, or among its listed values."""
    if (values := listed_values(branch)) is not None:
        return value in values
    kind = _TYPES.get(type(value), "null")
    return branch.get("type", kind) in (kind, "number" if kind == "integer" else kind)


def call_form(tokenizer: Tokenizer, template_options: Mapping[str, Any]) -> Form | None:
    """How the chat template writes a tool call, found by having it write one. None if in neither known form."""
    function = {"name": "probe", "description": "", "parameters": {"type": "object", "properties": {}}}
    call = {"id": "probe0000", "type": "function", "function": {"name": "probe", "arguments": {"key": "value"}}}
    chat: list[Message] = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    options = {**template_options, "tools": [{"type": "function", "function": function}]}
    try:
        text = tokenizer.decode(tokenizer.encode_chat(chat, **options))
    except LooplmError:
        return None
    if re.search(r"<tool_call>\s*<function=probe>\s*<parameter=key>", text):
        return "xml"
    return "json" if re.search(r'<tool_call>\s*\{\s*"name":\s*"probe",\s*"arguments"', text) else None


_INSTRUCTIONS = """\
You can call these functions:
{tools}

To call one, write the following, and wait for its result in <tool_response> tags:
<tool_call>
{{"name": NAME, "arguments": {{...}}}}
</tool_call>"""


def as_plain_messages(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    """For a template without a form of call: tools, calls and results as ordinary text, in the JSON form."""
    plain: list[dict[str, Any]] = []
    previous_role = None
    for message in checked_messages(messages):
        turn = {key: value for key, value in message.items() if key not in ("tool_calls", "tool_call_id")}
        calls = [
            f"<tool_call>\n{_one_line({key: call['function'][key] for key in ('name', 'arguments')})}\n</tool_call>"
            for call in message.get("tool_calls", [])
        ]
        turn["content"] = "\n".join(filter(None, [message.get("content"), *calls]))
        if message["role"] == "tool":
            turn = {"role": "user", "content": f"<tool_response>\n{turn['content']}\n</tool_response>"}
            if previous_role == "tool":  # some templates insist that roles alternate
                turn["content"] = f"{plain.pop()['content']}\n{turn['content']}"
        plain.append(turn)
        previous_role = message["role"]
    if not tools:
        return [*plain]
    system = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
    instructions = _INSTRUCTIONS.format(tools="\n".join(_one_line(tool["function"]) for tool in tools))
    return [{"role": "system", "content": "\n\n".join([*system, instructions])}, *plain]


def _one_line(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
