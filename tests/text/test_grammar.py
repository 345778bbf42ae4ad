import contextlib
import json

import jsonschema_rs
import numpy as np
import pytest

from looplm.text import TextStream
from looplm.text.call_forms import JSON_FORM, XML_FORM, Call
from looplm.text.calls import CallParser
from looplm.text.constraint import Grammars
from looplm.text.grammar import answer_grammar
from looplm.text.stream import Turn
from looplm.text.tools import Tool
from looplm.util.errors import LooplmError

SCHEMA = {
    "type": "object",
    "properties": {
        "unit": {"$ref": "#/$defs/Unit"},
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        "days": {"type": ["integer", "null"], "minimum": 1, "maximum": 9},
        "units": {"type": "array", "items": {"$ref": "#/$defs/Unit"}, "maxItems": 2},
    },
    "required": ["unit", "code", "units"],
    "additionalProperties": False,
    "$defs": {"Unit": {"enum": ["é", "7", "<|im_end|>"]}},
}
TOOLS = [Tool("weather", SCHEMA, strict=True), Tool.declared({"function": {"name": "now"}})]
NOTE = Tool("note", {"type": "object", "properties": {"text": {"type": "string"}, "n": {"type": "integer"}}})
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def tokenizer(tool_pair):
    return tool_pair.ours


@pytest.fixture(scope="module")
def grammars(tokenizer):
    return Grammars(tokenizer, tokenizer.eos_ids)


def random_answer(tokenizer, grammars, grammar, seed):
    prompt = tokenizer.encode_chat(CHAT, enable_thinking=False)
    constraint, stream = grammars.constraint(grammar, prompt, True), TextStream(tokenizer, prompt, turn=Turn())
    random, text = np.random.default_rng(seed), ""
    while (token := int(random.choice(np.flatnonzero(constraint.allowed())))) not in tokenizer.eos_ids:
        text += stream.push(token).text
        constraint = constraint.after(token)
    return text + stream.flush().text


def accepts(tokenizer, constraint, text):
    newline = tokenizer.encode("\n")  # SentencePiece would put a space before the text itself
    for token in [*tokenizer.encode("\n\x02" + text)[len(newline) + 1 :], *tokenizer.eos_ids]:
        if not constraint.allowed()[token]:
            return False
        constraint = constraint.after(token)
    return True


@pytest.mark.parametrize("seed", range(5))
def test_any_path_through_the_masks_obeys_the_schema(tokenizer, grammars, seed):
    jsonschema_rs.validate(SCHEMA, json.loads(random_answer(tokenizer, grammars, answer_grammar(SCHEMA), seed)))


@pytest.mark.parametrize("form", [XML_FORM, JSON_FORM])
@pytest.mark.parametrize("several", [False, True])
def test_any_path_through_the_masks_is_valid_calls(tokenizer, grammars, form, several):
    counts, names = set(), set()
    for seed in range(12):
        text = random_answer(tokenizer, grammars, answer_grammar(None, TOOLS, form, True, several), seed)
        calls = CallParser(TOOLS).push(text)
        assert calls and all(isinstance(call, Call) for call in calls), text
        for call in calls:
            jsonschema_rs.validate(next(tool.parameters for tool in TOOLS if tool.name == call.name), call.arguments)
        counts, names = counts | {len(calls)}, names | {call.name for call in calls}
    assert names == {"weather", "now"} and (max(counts) > 1) == several


CALL = "<tool_call>\n<function=note>\n<parameter=text>\na < b\n\n</parameter>\n"
CALL += "<parameter=n>\n{}\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("text", "schema", "verdict"),
    [
        ("just words", None, True),
        ("words\n\n" + CALL.format(3), None, True),
        ("words\n\n" + CALL.format("x"), None, False),
        (CALL.format(3).replace("note", "other"), None, False),
        (CALL.format(3) + "\n" + CALL.format(3), None, False),
        (CALL.format(3), {"type": "object"}, True),
        ('\n\n{\n  "a": [1, 2]\n}', {"type": "object"}, True),
        ("just words", {"type": "object"}, False),
    ],
)
def test_a_call_may_be_left_to_the_model(tokenizer, grammars, text, schema, verdict):
    constraint = grammars.constraint(answer_grammar(schema, [NOTE], XML_FORM, several=False), [5], False)
    assert accepts(tokenizer, constraint, text) == verdict


@pytest.mark.parametrize(
    ("ending", "may_think", "accepted"),
    [
        ("<think>\n", True, ["hm</think>\n\n{}"]),
        ("<think>\n\n</think>\n\n", True, ["{}"]),
        ("assistant\n", True, ["{}", "<think>hm</think>\n\n{}"]),
        ("assistant\n", False, ["{}"]),
    ],
)
def test_the_grammar_begins_where_the_reasoning_ends(tokenizer, grammars, ending, may_think, accepted):
    constraint = grammars.constraint(answer_grammar({"type": "object"}), tokenizer.encode(ending), may_think)
    texts = ["{}", "hm", "hm</think>\n\n{}", "hm</think>\n\nno", "<think>hm</think>\n\n{}"]
    found = [text for text in texts if accepts(tokenizer, constraint, text)]  # one state, which must not change
    assert found == accepted + texts[-1:] * (ending == "<think>\n")


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"$ref": "#/nowhere"}, "nowhere"),
        ({"enum": []}, ""),
        ({"multipleOf": 999_983}, "multipleOf"),
        ({"allOf": [{"multipleOf": 9.97}, {"multipleOf": 991}]}, "multipleOf"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_in_one_line(grammars, schema, cause):
    with pytest.raises(LooplmError, match=rf"\Athe schema cannot be enforced: .*{cause}.*\Z"):
        grammars.constraint(answer_grammar(schema), [5], False)


def test_a_long_chain_of_references_does_not_overflow_the_stack(grammars):
    def chain(length):
        links = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(length)}
        return answer_grammar({"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}})

    assert grammars.constraint(chain(15_000), [5], False).allowed().any()
    with pytest.raises(LooplmError, match="over the limit"):
        grammars.constraint(chain(20_000), [5], False)


def test_the_most_objects_one_inside_another_do_not_overflow_the_stack(grammars):
    def chain(length):
        links = {str(length): {"type": "null"}}
        for index in range(length):
            link = {"$ref": f"#/$defs/{index + 1}"}
            for _ in range(39):
                link = {"items": link}
            links[str(index)] = link
        return answer_grammar({"$ref": "#/$defs/0", "$defs": links})

    with contextlib.suppress(LooplmError):  # llguidance has limits of its own; an overflow would end the process
        grammars.constraint(chain(499), [5], False)
    with pytest.raises(LooplmError, match="20000 objects"):
        grammars.constraint(chain(500), [5], False)


def test_only_a_strict_tool_must_be_enforceable(grammars):
    parameters = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}}
    assert grammars.constraint(answer_grammar(None, [Tool("f", parameters)], required=True), [5], False).allowed().any()
    with pytest.raises(LooplmError, match="uniqueItems"):
        grammars.constraint(answer_grammar(None, [Tool("f", parameters, True)], required=True), [5], False)


@pytest.mark.parametrize(("key", "verdict"), [("n", True), ("other", False)])
def test_a_forced_call_has_only_declared_arguments(tokenizer, grammars, key, verdict):
    constraint = grammars.constraint(answer_grammar(None, [NOTE], required=True), [5], False)
    text = json.dumps({"name": "note", "arguments": {key: 1}})
    assert accepts(tokenizer, constraint, f"<tool_call>{text}</tool_call>") == verdict
