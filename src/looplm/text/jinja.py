"""Runs a chat template in a sandbox, in the Jinja dialect of transformers."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from looplm.util.errors import LooplmError

_DICT_ATTRIBUTES = frozenset(dir({}))


def run_template(source: str, variables: Mapping[str, Any]) -> str:
    try:
        return _compile(source).render(variables)
    except Exception as error:  # a template is a program, and can fail in any way
        invalid = isinstance(error, jinja2.TemplateSyntaxError)
        problem = "has a syntax error" if invalid else "cannot render these messages"
        raise LooplmError(f"the chat template {problem}: {' '.join(str(error).split()):.500}") from error


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
    environment.filters["tojson"] = _to_json
    template = environment.from_string(source, {"raise_exception": _raise_exception, "strftime_now": _strftime_now})
    template.globals = dict(template.globals)  # Jinja copies them for each rendering, and its chain of maps is slow
    return template


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Jinja gives the same for `message.role`, but only after catching an exception."""
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training masks. Rendering keeps only its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares the attribute)

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    # Jinja's own filter escapes HTML and sorts keys.
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
