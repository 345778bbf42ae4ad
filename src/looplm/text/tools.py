"""A tool as a request declares it, and what its schema says about each parameter."""

import ast
import json
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from looplm.util.jsons import parse_json

type Schema = dict[str, Any]

_MAX_BRANCHES = 256  # visited for one parameter; it also ends a circle of references
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_STRING_RULES = {"pattern", "format", "minLength", "maxLength", "allOf"}
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}  # as some templates print them


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    strict: bool = False

    @classmethod
    def declared(cls, tool: Mapping[str, Any]) -> Tool:
        function = function_of(tool)
        parameters = function.get("parameters") or {"properties": {}, "additionalProperties": False}
        return cls(function["name"], {**parameters, "type": "object"}, bool(function.get("strict")))

    @property
    def properties(self) -> Schema:
        properties = self.parameters.get("properties")
        return properties if isinstance(properties, dict) else {}

    @property
    def required(self) -> set[str]:
        required = self.parameters.get("required")
        return {key for key in required if isinstance(key, str)} if isinstance(required, list) else set()

    def branches(self, key: str) -> list[Schema]:
        """The alternatives for a parameter's value, each of one type at most."""
        pending = deque([self.properties.get(key, {})])
        found: list[Schema] = []
        for _ in range(_MAX_BRANCHES):
            if not pending:
                return found or [{}]
            if len(pending) > _MAX_BRANCHES:
                break
            schema = pending.popleft()
            parts = list(self._alternatives(schema)) if isinstance(schema, dict) else [{}]
            pending += parts
            if not parts:
                found.append(schema)
        return [{}]

    def _alternatives(self, schema: Schema) -> Iterator[Schema]:
        def merged(key: str, part: Any) -> Schema:
            rest = {name: value for name, value in schema.items() if name != key}
            return rest | part if isinstance(part, dict) else rest

        if len(schema) > _MAX_BRANCHES:  # more keywords than JSON Schema has, and each branch would copy them
            return
        match schema:
            case {"$ref": str(pointer)}:
                yield merged("$ref", referred_to(self.parameters, pointer))
            case {"allOf": [only]}:
                yield merged("allOf", only)
            case {"anyOf": list(parts)}:
                yield from (merged("anyOf", part) for part in parts[:_MAX_BRANCHES])
            case {"oneOf": list(parts)}:
                yield from (merged("oneOf", part) for part in parts[:_MAX_BRANCHES])
            case {"type": list(names)}:
                yield from (merged("type", {"type": name}) for name in names[:_MAX_BRANCHES])

    def is_quoted(self, branch: Schema) -> bool:
        """Tagged calls leave strings bare, but only a JSON string can be held to a pattern, a format or a length."""
        return self.strict and listed_values(branch) is None and bool(_STRING_RULES & branch.keys())

    def typed(self, key: str, text: str) -> Any:
        """A value of a tagged call, in which the schema alone tells the number 7 from the string."""
        branches = self.branches(key)
        may_be_text = any(admits(branch, text) for branch in branches)
        try:
            value = finite_json(_PYTHON_LITERALS.get(text.strip(), text)) if may_be_text else literal_value(text)
        except ValueError:
            return text
        if isinstance(value, str):
            return value if any(map(self.is_quoted, branches)) else text
        # Where no string is allowed, the value is nearer to what was meant even if its type is wrong too.
        fits = any(admits(branch, value) for branch in branches) or not may_be_text
        return value if fits else text


def function_of(entry: Mapping[str, Any]) -> Any:
    """OpenAI wraps a tool, and a call, in {"type": "function", "function": ...}. Many data sets do not."""
    return entry.get("function", entry)


def referred_to(root: Schema, pointer: str) -> Any:
    """None where the pointer leads nowhere."""
    target: Any = root
    for step in unquote(pointer).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        try:
            target = target[int(key) if isinstance(target, list) else key]
        except LookupError, TypeError, ValueError:
            return None
    return target


def finite_json(text: str) -> Any:
    """Python reads NaN and 1e999, which a client's parser would refuse."""
    value = parse_json(text, strict=False)
    json.dumps(value, allow_nan=False)
    return value


def literal_value(text: str) -> Any:
    """Templates write a value as Python's or as JSON."""
    try:
        return finite_json(text)
    except ValueError:
        pass
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):  # about unknown escapes
            value = ast.literal_eval(text.strip())
        return finite_json(json.dumps(value))
    except (SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise ValueError("not a literal") from error


def listed_values(branch: Schema) -> list[Any] | None:
    if "const" in branch:
        return [branch["const"]]
    return branch["enum"] if isinstance(branch.get("enum"), list) else None


def admits(branch: Schema, value: Any) -> bool:
    """Whether a value is of the branch's type, or among its listed values."""
    values = listed_values(branch)
    if values is not None:
        return value in values
    kind = _TYPES.get(type(value), "null")
    declared = branch.get("type", kind)
    return declared == kind or (declared, kind) == ("number", "integer")
