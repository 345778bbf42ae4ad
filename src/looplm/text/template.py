"""Renders chat templates in a sandbox, in the Jinja dialect of transformers."""

import json
import uuid
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from itertools import takewhile
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from looplm.util.errors import LooplmError

type Message = Mapping[str, Any]


def checked_messages(messages: Sequence[Message]) -> list[Message]:
    """Validates messages and puts them in the form that templates expect."""
    if not isinstance(messages, list | tuple) or not messages:
        raise LooplmError("messages must be a non-empty list of {'role': ..., 'content': ...}")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str) or not message["role"]:
            raise LooplmError(f"messages[{index}] must be a mapping with a 'role' string")
        content = message.get("content")
        # An assistant's turn may hold only tool calls or reasoning.
        if not isinstance(content, str) and not (content is None and message["role"] == "assistant"):
            raise LooplmError(f"messages[{index}] needs a string as its 'content', not {type(content).__name__}")
    return [_normalized(message) for message in messages]


def _normalized(message: Message) -> Message:
    fields = {key: value for key, value in message.items() if value is not None}  # a null would print as "None"
    if isinstance(fields.get("tool_calls"), list):
        fields["tool_calls"] = list(map(_with_parsed_arguments, fields["tool_calls"]))
    for key in ("reasoning_content", "thinking", "reasoning"):  # clients and templates disagree on the name
        if key in fields:
            return {"thinking": fields[key], **fields, "reasoning_content": fields[key]}
    return fields


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI's clients hold a call's arguments as JSON text, and templates expect a mapping."""
    match call:
        case {"function": {"arguments": str(text)} as function}:
            try:
                arguments = json.loads(text.strip() or "{}")
            except ValueError:
                arguments = None
            if not isinstance(arguments, dict):
                raise LooplmError(f"messages hold a tool call whose arguments are not a JSON object: {text!r:.60}")
            return {**call, "function": {**function, "arguments": arguments}}
    return call


def render_chat(templates: Mapping[str, str], messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
    if variables.get("append_system") and len(messages) > 1 and messages[0]["role"] == "system":
        return _after_default_system(templates, messages, variables) or _render(templates, messages, variables)
    return _render(templates, messages, variables)


def _after_default_system(
    templates: Mapping[str, str], messages: Sequence[Message], variables: Mapping[str, Any]
) -> str | None:
    """The chat without its system message, which is then put in after the template's own. None if there is none.

    Passing both as one message would not do: templates space a given message differently, and models notice.
    """
    mark = str(uuid.uuid4().int)
    plain = _render(templates, messages[1:], variables)
    before, found, after = _render(templates, [{**messages[0], "content": mark}, *messages[1:]], variables).partition(
        mark
    )
    if not found or not plain.startswith(before):
        return None
    from_the_end = zip(reversed(plain[len(before) :]), reversed(after), strict=False)
    shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], from_the_end))
    end, spacing = len(plain) - shared, after[: len(after) - shared]
    if end == len(before) or spacing.strip():
        return None
    return plain[:end] + "\n" + messages[0]["content"] + "\n" * bool(spacing) + plain[end:]


def _render(templates: Mapping[str, str], messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
    name = "tool_use" if variables.get("tools") is not None and "tool_use" in templates else "default"
    if name not in templates:
        raise LooplmError("this model has no default chat template; use raw completion (generate) instead")
    defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
    try:
        return _compile(templates[name]).render({**defaults, **variables, "messages": messages})
    except Exception as error:  # a template is a program, and can fail in any way
        invalid = isinstance(error, jinja2.TemplateSyntaxError)
        problem = "has a syntax error" if invalid else "cannot render these messages"
        raise LooplmError(f"the chat template {problem}: {' '.join(str(error).split())}") from error


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    template = environment.from_string(source, {"raise_exception": _raise_exception, "strftime_now": _strftime_now})
    template.globals = dict(template.globals)  # Jinja copies them for each rendering, and its chain of maps is slow
    return template


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training masks. Rendering keeps only its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares the attribute)

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML and sorts keys.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
