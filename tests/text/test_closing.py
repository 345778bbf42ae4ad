"""Closed schemas, against the jsonschema package."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from looplm.text.closing import closed
from looplm.util.errors import LooplmError

A = {"properties": {"a": {}}}
B = {"properties": {"b": {}}}
DEFINED = {"$defs": {"A": A}}
TO_A = {"$ref": "#/$defs/A"}


def allows(schema, value):
    return Draft202012Validator(schema).is_valid(value)


@pytest.mark.parametrize(
    ("schema", "meant", "invented"),
    [
        (A, {"a": {"x": 1}}, {"a": 1, "x": 1}),
        ({"properties": {}}, {}, {"x": 1}),
        ({"properties": {"in": A}}, {"in": {"a": 1}}, {"in": {"x": 1}}),
        ({"properties": {"properties": A}}, {"properties": {"a": 1}}, {"properties": {"x": 1}}),
        ({"items": TO_A} | DEFINED, [{"a": 1}], [{"x": 1}]),
        ({"prefixItems": [A, B]}, [{"a": 1}, {"b": 1}], [{"b": 1}]),
        ({"additionalProperties": A}, {"x": {"a": 1}}, {"x": {"x": 1}}),
        ({"anyOf": [A, B]}, {"b": 1}, {"a": 1, "b": 1}),
        ({"allOf": [TO_A, B]} | DEFINED, {"a": 1, "b": 1}, {"a": 1, "x": 1}),
        (TO_A | B | DEFINED, {"a": 1, "b": 1}, {"x": 1}),
        (A | {"anyOf": [B, {"required": ["c"]}]}, {"a": 1, "b": 1, "c": 1}, {"x": 1}),
        ({"allOf": [{"properties": {"in": A}}, {"properties": {"in": B}}]}, {"in": {"a": 1, "b": 1}}, {"x": 1}),
        ({"properties": {"next": {"$ref": "#"}}}, {"next": {"next": {}}}, {"next": {"x": 1}}),
    ],
)
def test_named_keys_stay_and_invented_ones_go(schema, meant, invented):
    assert allows(schema, invented)
    assert allows(closed(schema), meant) and not allows(closed(schema), invented)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        A | {"additionalProperties": True},
        A | {"patternProperties": {"^x": {}}},
        A | {"minProperties": 2},
        {"const": A},
        A | {"$ref": "#b", "$defs": {"B": B | {"$anchor": "b"}}},
    ],
)
def test_an_author_who_allows_other_keys_is_obeyed(schema):
    assert closed(schema) == schema


keys = st.sampled_from("abc")
schemas = st.recursive(
    st.sampled_from([{}, {"type": "integer"}, {"type": "object"}]),
    lambda each: st.fixed_dictionaries(
        {},
        optional={
            "properties": st.dictionaries(keys, each),
            "required": st.lists(keys, unique=True, max_size=1),
            "allOf": st.lists(each, min_size=1, max_size=2),
            "anyOf": st.lists(each, min_size=1, max_size=2),
        },
    ),
    max_leaves=6,
)


@given(schemas, st.recursive(st.just(1), lambda each: st.dictionaries(keys, each), max_leaves=4))
def test_closing_allows_nothing_new(schema, value):
    assert allows(schema, value) or not allows(closed(schema), value)


def test_references_cannot_ask_for_unbounded_work():
    wide = {"properties": dict.fromkeys(map(str, range(2000)), True)}
    schema = {"$defs": {"A": wide}, "prefixItems": [TO_A | B] * 2000}
    with pytest.raises(LooplmError, match="over the limit"):
        closed(schema)
