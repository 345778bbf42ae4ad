"""Chat templates know only functions, so custom tools and the tools of a namespace are shown as functions too."""

import json
from typing import NamedTuple

from looplm.llm.tools import CalledFunction
from looplm.serve.bodies import MAX_TOOLS
from looplm.serve.conversation import BETWEEN_TEXTS, function_tool
from looplm.serve.encoding import Json
from looplm.serve.errors import ApiError
from looplm.serve.responses.bodies import CustomTool, FunctionTool, Namespace, Tool, WebSearch

CUSTOM_INPUT = "input"
_CUSTOM_PARAMETERS = {"type": "object", "properties": {CUSTOM_INPUT: {"type": "string"}}, "required": [CUSTOM_INPUT]}


class _Entry(NamedTuple):
    namespace: str | None
    tool: FunctionTool | CustomTool


def function_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class Tools:
    def __init__(self, declared: list[Tool]) -> None:
        self.offered = [tool for tool in declared if not isinstance(tool, WebSearch)]
        if declared and not self.offered:
            raise ApiError(400, "tools: web_search is not supported, since this server runs no tools itself", "tools")
        entries = []
        for tool in self.offered:
            if isinstance(tool, Namespace):
                entries += [_Entry(tool.name, member) for member in tool.tools]
            else:
                entries.append(_Entry(None, tool))
        if len(entries) > MAX_TOOLS:
            raise ApiError(400, f"tools: with those in namespaces, they are over the limit of {MAX_TOOLS}", "tools")
        self.functions = list(map(_as_function, entries))
        self._entries = {function_name(entry.namespace, entry.tool.name): entry for entry in entries}

    def call_fields(self, called: CalledFunction) -> Json:
        """Of the item for a call, in the terms in which its tool was declared."""
        namespace, tool = self._entries.get(called["name"], (None, None))
        fields: Json = {"name": tool.name if tool else called["name"]}
        if namespace:
            fields["namespace"] = namespace
        if not isinstance(tool, CustomTool):
            return fields | {"type": "function_call", "arguments": called["arguments"]}
        text = json.loads(called["arguments"]).get(CUSTOM_INPUT)
        # The client's own check then tells the model what was wrong.
        return fields | {"type": "custom_tool_call", "input": text if isinstance(text, str) else called["arguments"]}


def _as_function(entry: _Entry) -> Json:
    tool = entry.tool
    name = function_name(entry.namespace, tool.name)
    if isinstance(tool, FunctionTool):
        return function_tool(name, tool.description, tool.parameters, tool.strict)
    notes = [tool.description] if tool.description else []
    if tool.format and tool.format.type == "grammar":
        notes.append(f"The {CUSTOM_INPUT} must follow this {tool.format.syntax} grammar:\n{tool.format.definition}")
    return function_tool(name, BETWEEN_TEXTS.join(notes) or None, _CUSTOM_PARAMETERS, strict=False)
