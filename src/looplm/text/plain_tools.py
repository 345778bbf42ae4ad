"""Tools, calls and results as ordinary text, for a chat template that would leave them out."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from looplm.text.messages import Message, one_line
from looplm.text.tools import function_of

_INSTRUCTIONS = """\
You can call these functions:
{tools}

To call one, write the following, and wait for its result in <tool_response> tags:
<tool_call>
{{"name": NAME, "arguments": {{...}}}}
</tool_call>"""


def with_tools_described(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], role: str) -> list[Message]:
    """The description goes in the first message if that has this `role`, and otherwise in one before it."""
    instructions = _INSTRUCTIONS.format(tools="\n".join(one_line(function_of(tool)) for tool in tools))
    first, *rest = messages
    if first["role"] != role:
        return [{"role": role, "content": instructions}, *messages]
    parts = [first["content"], instructions] if role == "system" else [instructions, first["content"]]
    return [{**first, "content": "\n\n".join(parts)}, *rest]


def with_calls_as_text(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    parts = [message["content"]] if message["content"] else []
    for function in map(function_of, message["tool_calls"]):
        call = one_line({"name": function["name"], "arguments": function["arguments"]})
        parts.append(f"<tool_call>\n{call}\n</tool_call>")
    fields = {key: value for key, value in message.items() if key != "tool_calls"}
    return fields | {"content": "\n".join(parts)}


def with_results_as_text(messages: Sequence[Message]) -> list[Message]:
    """Results in a row share one turn of the user's, since some templates insist that roles alternate."""
    plain: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = [f"<tool_response>\n{message['content']}\n</tool_response>" for message in group]
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += group
    return plain
