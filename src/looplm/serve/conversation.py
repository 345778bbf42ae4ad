"""Gathers the items or blocks of a request into the messages of `LLM.chat`."""

from dataclasses import dataclass, field
from typing import Any

from looplm.serve.encoding import Json

BETWEEN_TEXTS = "\n\n"


@dataclass
class _Turn:
    fields: Json
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)

    def message(self) -> Json:
        message = self.fields | {"content": BETWEEN_TEXTS.join(self.texts)}
        if self.reasoning:
            message["reasoning_content"] = BETWEEN_TEXTS.join(self.reasoning)
        if self.calls:
            message["tool_calls"] = self.calls
        return message


class Conversation:
    """What one role says in a row makes one message, but each result of a tool has its own."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []
        self._tool_names: dict[str, str] = {}  # by the call's id; some templates print it with the result

    def add_text(self, role: str, text: str) -> None:
        turn = self._turn_of(role)
        if text:
            turn.texts.append(text)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn_of("assistant").reasoning.append(text)

    def add_call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        self._tool_names[call_id] = name
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn_of("assistant").calls.append(call)

    def add_result(self, call_id: str, text: str) -> None:
        self._turns.append(
            _Turn({"role": "tool", "tool_call_id": call_id, "name": self._tool_names.get(call_id)}, [text])
        )

    def messages(self) -> list[Json]:
        return [turn.message() for turn in self._turns]

    def _turn_of(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].fields["role"] != role:
            self._turns.append(_Turn({"role": role}))
        return self._turns[-1]


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    """As chat completions declare one, which is the shape that templates print."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def named_tool(name: str) -> Json:
    """For `tool_choice`."""
    return {"type": "function", "function": {"name": name}}


def schema_format(schema: Json) -> Json:
    """For `response_format`."""
    return {"type": "json_schema", "json_schema": {"schema": schema}}
