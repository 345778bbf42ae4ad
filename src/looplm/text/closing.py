"""Closes the objects of a JSON schema to keys that it does not name.

JSON Schema allows any other key unless `additionalProperties` forbids it, and a weak model then invents keys until it
runs out of tokens. Authors who list properties mean those. An object that lists none is a free mapping, and stays so.
"""

import json
from collections import defaultdict
from typing import Any

from looplm.text.constraint import check_grammar_size
from looplm.text.tools import Schema, referred_to

_COMBINATORS = ("allOf", "anyOf", "oneOf")
_SHAPES = {"properties", "required", "patternProperties", "additionalProperties", "items", "prefixItems"}
# With one of these, the author has said which other keys there may be.
_OWN_RULES = {
    "additionalProperties",
    "unevaluatedProperties",
    "patternProperties",
    "propertyNames",
    "minProperties",
    "dependentRequired",
    "const",
    "enum",
}


def closed(schema: Schema) -> Schema:
    """A copy in which the objects that list their properties have no others."""
    text = json.dumps(schema)
    check_grammar_size(len(text))
    copy: Schema = json.loads(text)
    _Closer(copy).close()
    return copy


class _Closer:
    """Where several schemas describe one value, closing each would forbid the others' keys. The outermost gets all."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._steps = 0  # references let a small schema ask for any number

    def close(self) -> None:
        pending = [(self._root, True)]  # each with whether it alone describes its value
        seen = set()
        shared: set[int] = set()
        keys_by_object = []
        while pending:
            schema, is_alone = pending.pop()
            if (id(schema), is_alone) in seen:
                continue
            seen.add((id(schema), is_alone))
            if is_alone and _only_points_elsewhere(schema):
                pending += [(part, True) for part in self._parts(schema)]
                continue
            together = self._with_all_parts(schema)
            shared.update(map(id, together[1:] if is_alone else together))
            if self._lists_its_keys(together):
                keys_by_object.append((schema, [key for part in together for key in _named_keys(part)]))
            is_plain = is_alone and (len(together) == 1 or not any(_OWN_RULES & part.keys() for part in together))
            for group in _members(together):
                is_one = is_plain and len(group) == 1 and "patternProperties" not in schema
                pending += [(member, is_one) for member in group]
        for schema, keys in keys_by_object:
            if id(schema) not in shared:
                properties = _mapping(schema.get("properties"))
                schema["properties"] = properties | {key: {} for key in keys if key not in properties}
                schema["additionalProperties"] = False

    def _parts(self, schema: Schema) -> list[Schema]:
        parts = [part for keyword in _COMBINATORS for part in _list(schema.get(keyword))]
        if "$ref" in schema and not _refers_by_name(schema):
            parts.append(referred_to(self._root, schema["$ref"]))
        self._steps += len(parts) + len(_named_keys(schema)) + len(_list(schema.get("prefixItems")))
        check_grammar_size(self._steps)
        return [part for part in parts if isinstance(part, dict)]

    def _with_all_parts(self, schema: Schema) -> list[Schema]:
        found = [schema]
        seen = {id(schema)}
        for each in found:
            for part in self._parts(each):
                if id(part) not in seen:
                    seen.add(id(part))
                    found.append(part)
        return found

    def _lists_its_keys(self, together: list[Schema]) -> bool:
        if any(_OWN_RULES & part.keys() or _refers_by_name(part) for part in together):
            return False
        takes_nothing = together[0] is self._root and "properties" in self._root  # as a tool without arguments says
        return takes_nothing or any(part.get("properties") for part in together)


def _only_points_elsewhere(schema: Schema) -> bool:
    pointers = schema.keys() & {"$ref", *_COMBINATORS}
    return len(pointers) == 1 and len(_list(schema.get("allOf"))) <= 1 and not _SHAPES & schema.keys()


def _refers_by_name(schema: Schema) -> bool:
    """To an `$anchor` or an `$id`, which is not followed here, and may name more keys."""
    return str(schema.get("$ref", "#")).partition("/")[0] != "#"


def _named_keys(schema: Schema) -> list[str]:
    required = [key for key in _list(schema.get("required")) if isinstance(key, str)]
    return [*_mapping(schema.get("properties")), *required]


def _members(together: list[Schema]) -> list[list[Schema]]:
    """The schemas of what a value holds, grouped by the place that they describe."""
    groups: defaultdict[object, list[Any]] = defaultdict(list)
    for part in together:
        for key, member in _mapping(part.get("properties")).items():
            groups["property", key].append(member)
        for index, member in enumerate(_list(part.get("prefixItems"))):
            groups["item", index if len(together) == 1 else None].append(member)
        groups["item", None].append(part.get("items"))
        groups["other"].append(part.get("additionalProperties"))
    return [[member for member in group if isinstance(member, dict)] for group in groups.values()]


def _mapping(value: Any) -> Schema:
    return value if isinstance(value, dict) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
