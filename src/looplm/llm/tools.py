"""`tools`, `tool_choice` and `response_format` in the shapes of OpenAI's API, and calls in the same."""

import json
import secrets
import string
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from looplm.llm.options import OptionError
from looplm.text.call_forms import Call
from looplm.text.tools import Schema, Tool, function_of

_SHORT_ID_LENGTH = 9


class CalledFunction(TypedDict):
    name: str
    arguments: str  # a JSON object


class ToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: CalledFunction


@dataclass(frozen=True)
class ToolChoice:
    allowed: list[Tool]
    required: bool  # whether the answer must be a call
    several: bool  # whether it may hold more than one
    is_narrowed: bool  # whether the model is shown tools that it may not call

    @property
    def needs_grammar(self) -> bool:
        return self.required or self.is_narrowed or not self.several or any(tool.strict for tool in self.allowed)


def choose_tools(declared: Any, tool_choice: str | Mapping[str, Any], several: bool) -> ToolChoice:
    if not isinstance(declared, list | tuple):
        raise OptionError("tools must be a list", "tools")
    tools = {tool.name: tool for tool in map(_checked_tool, declared)}
    if len(tools) < len(declared):
        raise OptionError("two tools have the same name", "tools")
    match tool_choice:
        case "none":
            names = []
            required = False
        case "auto" | "required":
            names = list(tools)
            required = tool_choice == "required"
        case {"type": "function", "function": {"name": str(name)}}:
            names = [name]
            required = True
            several = False  # as in OpenAI's API; clients that force a call to get JSON expect exactly one
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*listed]}}:
            names = [_checked_tool(tool).name for tool in listed]
            required = mode == "required"
        case _:
            raise OptionError(f"tool_choice names neither a function nor allowed_tools: {tool_choice!r:.60}")
    for name in names:
        if name not in tools:
            raise OptionError(f"tool_choice names {name!r:.130}, which is not in tools", "tool_choice")
    if required and not names:
        raise OptionError("tool_choice is 'required', but there are no tools", "tool_choice")
    allowed = [tools[name] for name in dict.fromkeys(names)]
    return ToolChoice(allowed, required, several, is_narrowed=len(allowed) < len(tools))


def _checked_tool(tool: Any) -> Tool:
    match function_of(tool) if isinstance(tool, Mapping) else None:
        case {"name": str(), **rest} if isinstance(rest.get("parameters") or {}, Mapping):
            return Tool.declared(tool)
    raise OptionError(f"a tool is a mapping with a name, and a JSON schema as its parameters: {tool!r:.60}", "tools")


def answer_schema(response_format: Mapping[str, Any] | None) -> Schema | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {**named}} if isinstance(named.get("schema", {}), dict):
            schema: Any = named.get("schema", {})
            return dict(schema)
    raise OptionError(f"response_format is not text, json_object or a json_schema: {response_format!r:.60}")


def tool_call(call: Call, short_id: bool) -> ToolCall:
    if short_id:
        call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_SHORT_ID_LENGTH))
    else:
        call_id = f"call_{secrets.token_hex(12)}"
    arguments = json.dumps(call.arguments, ensure_ascii=False)
    return {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
