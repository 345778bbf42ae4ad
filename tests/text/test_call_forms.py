"""Whatever a template writes for a call is read back, and whatever the grammar allows is read as calls."""

import json
from functools import cache

import jsonschema_rs
import numpy as np
import pytest
from chat_templates import CHATML, TEMPLATES, tokenizer_files
from hypothesis import given, settings
from hypothesis import strategies as st

from looplm.llm.chat import prepare_chat
from looplm.llm.options import ChatOptions
from looplm.text import Piece, TextStream, Tokenizer
from looplm.text.call_forms import Call
from looplm.text.calls import CallParser
from looplm.text.constraint import Grammars

QUESTION = {"role": "user", "content": "When is high water?"}
PROPERTIES = {"port": {"type": "string"}, "days": {"type": "integer"}, "more": {"type": "array"}}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": PROPERTIES}}}
    for name in ("tide", "moon.phase")
]
CLOSED = {
    "type": "object",
    "properties": {"exact": {"type": "boolean"}, "port": {"enum": ["Oban", "7"]}, "unit": {"enum": ["m", 3]}},
    "required": ["port"],
    "additionalProperties": False,
}
CLOSED_TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": CLOSED}}, {"name": "now"}]

WORDS = st.sampled_from(["a", " ", "\n", "é", "7", '"', "'", "\\", "}", ")", "]", ",", "<b>", "[ARGS]"])
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "port": st.lists(WORDS, max_size=5).map("".join),
        "days": st.integers(),
        "more": st.lists(st.sampled_from([None, True, 1.5, {"a": ["]"]}]), max_size=2),
    },
)
CALLS = st.builds(Call, st.sampled_from(["tide", "moon.phase"]), ARGUMENTS)
quick = settings(derandomize=True, deadline=None, max_examples=25)


@cache
def tokenizer_of(name):
    return Tokenizer.from_files(tokenizer_files(TEMPLATES[name]))


def prepared(tokenizer, **options):
    return prepare_chat(tokenizer, 4096, [QUESTION], ChatOptions(**{"tools": TOOLS} | options))


def read(tokenizer, chat, ids):
    stream = TextStream(tokenizer, chat.prompt, turn=chat.turn)
    return Piece.joined([*map(stream.push, ids), stream.flush()])


def written(tokenizer, calls):
    """The tokens of a turn of these calls, without its end."""
    sent = [{"id": "abcDEF123", "function": {"name": name, "arguments": json.dumps(given)}} for name, given in calls]
    turn = {"role": "assistant", "content": None, "tool_calls": sent}
    whole = tokenizer.encode_chat([QUESTION, turn], tools=TOOLS, add_generation_prompt=False)
    assert whole[-2] in tokenizer.end_of_turn_ids
    return whole[len(tokenizer.encode_chat([QUESTION], tools=TOOLS)) : -2]


@pytest.mark.parametrize("name", TEMPLATES)
@quick
@given(st.lists(CALLS, min_size=1, max_size=3))
def test_rendered_calls_are_read_back_token_by_token_or_at_once(name, calls):
    tokenizer = tokenizer_of(name)
    calls = calls[:1] if name in ("bare", "python-tag") else calls
    chat = prepared(tokenizer)
    ids = written(tokenizer, calls)
    assert read(tokenizer, chat, ids) == Piece("", "", tuple(calls))
    stream = TextStream(tokenizer, chat.prompt, turn=chat.turn)
    assert Piece.joined([stream.push_all(ids), stream.flush()]) == Piece("", "", tuple(calls))


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_that_is_cut_off_never_comes_out_with_fewer_arguments(name):
    tokenizer = tokenizer_of(name)
    call = Call("tide", {"port": "Oban", "days": 12})
    chat = prepared(tokenizer)
    ids = written(tokenizer, [call])
    for cut in range(len(ids)):
        assert read(tokenizer, chat, ids[:cut]) in (Piece(tokenizer.decode(ids[:cut])), Piece("", "", (call,)))


@pytest.mark.parametrize("name", TEMPLATES)
@quick
@given(st.data())
def test_where_the_stream_is_cut_changes_nothing(name, data):
    tokenizer = tokenizer_of(name)
    turn = prepared(tokenizer).turn
    call = tokenizer.decode(written(tokenizer, [Call("tide", {"port": "Oban" * 70})]))
    fragments = WORDS | st.just(call) | st.integers(0, len(call)).map(lambda end: call[:end])
    text = "".join(data.draw(st.lists(fragments, max_size=5)))

    def parsed(pieces):
        parser = CallParser(turn.tools, turn.forms)
        parts = [part for piece in pieces for part in parser.push(piece)] + parser.flush()
        calls = [part for part in parts if isinstance(part, Call)]
        return "".join(part for part in parts if isinstance(part, str)), calls

    content, calls = parsed([text])
    assert parsed(text) == (content, calls)
    assert calls or content == text


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("several", [False, True])
def test_any_path_through_the_grammar_is_valid_calls(name, several):
    tokenizer = tokenizer_of(name)
    chat = prepared(tokenizer, tools=CLOSED_TOOLS, tool_choice="required", parallel_tool_calls=several)
    start = Grammars(tokenizer, tokenizer.end_of_turn_ids).constraint(chat.grammar, chat.prompt, False, chat.turn)
    random = np.random.default_rng(0)
    answers = []
    for _ in range(30):
        constraint = start
        ids = []
        while (token := int(random.choice(np.flatnonzero(constraint.allowed())))) not in tokenizer.end_of_turn_ids:
            ids.append(token)
            constraint = constraint.after(token)
        text, _, calls = read(tokenizer, chat, ids)
        assert calls and not text, tokenizer.decode(ids)
        answers.append(calls)
    for call in (call for calls in answers for call in calls):
        jsonschema_rs.validate(CLOSED if call.name == "tide" else {"maxProperties": 0}, call.arguments)
    assert (max(map(len, answers)) > 1) == (several and name not in ("bare", "python-tag"))


def test_a_named_function_is_called_once():
    tokenizer = tokenizer_of(next(iter(TEMPLATES)))
    named = {"tools": CLOSED_TOOLS, "tool_choice": {"type": "function", "function": {"name": "tide"}}}
    assert prepared(tokenizer, **named).grammar == prepared(tokenizer, **named, parallel_tool_calls=False).grammar


@pytest.mark.parametrize("name", TEMPLATES)
def test_under_auto_a_grammar_allows_text_and_valid_calls_alone(name):
    tokenizer = tokenizer_of(name)
    chat = prepared(tokenizer, parallel_tool_calls=False)
    start = Grammars(tokenizer, tokenizer.end_of_turn_ids).constraint(chat.grammar, chat.prompt, False, chat.turn)

    def allows(ids):
        constraint = start
        for token in [*ids, min(tokenizer.end_of_turn_ids)]:
            if not constraint.allowed()[token]:
                return False
            constraint = constraint.after(token)
        return True

    assert allows(tokenizer.encode("At six, or so."))
    assert allows(written(tokenizer, [Call("tide", {"days": 2})]))
    assert not allows(written(tokenizer, [Call("tide", {"days": "two"})]))


@pytest.mark.parametrize(
    ("text", "is_call"),
    [
        ('<|python_tag|>{"type": "function", "name": "tide", "parameters": {}}', True),
        ('\n{"arguments": {}, "name": "tide"}', True),
        ('{"name": "Ada", "parameters": {}}', False),
        ('{"name": "tide", "height": 3}', False),
        ('{"name": "tide", "parameters": {"a": ' + "[" * 200 + "]" * 200 + "}}", False),
    ],
)
@pytest.mark.parametrize("kind", ["special", "plain"])
def test_bare_json_is_a_call_only_of_a_declared_tool(text, is_call, kind):
    tokenizer = Tokenizer.from_files(tokenizer_files(TEMPLATES["bare"], **{kind: ["<|python_tag|>"]}))
    expected = Piece("", "", (Call("tide", {}),)) if is_call else Piece(text)
    assert read(tokenizer, prepared(tokenizer), tokenizer.encode(text)) == expected


def test_a_form_that_marks_its_strings_needs_no_schema():
    tokenizer = tokenizer_of("typed")
    call = Call("tide", {"code": "7", "count": 7})
    assert read(tokenizer, prepared(tokenizer), written(tokenizer, [call])) == Piece("", "", (call,))


@pytest.mark.parametrize(
    "template",
    [
        TEMPLATES["xml"].replace("value | tojson", "value | string"),
        TEMPLATES["fenced"].replace("<|all|><|im_end|>", "<|all|><|im_end|><|im_start|>"),
    ],
    ids=["values as Python prints them", "more after the end of the turn"],
)
def test_a_templates_quirks_lose_no_call_and_no_type(template):
    tokenizer = Tokenizer.from_files(tokenizer_files(template))
    call = Call("tide", {"port": "['a']", "more": ["a", None]})
    chat = prepared(tokenizer)
    turn = {"role": "assistant", "content": "", "tool_calls": [{"function": call._asdict()}]}
    ids = tokenizer.encode_chat([QUESTION, turn], tools=TOOLS)[len(chat.prompt) :]
    (end,) = tokenizer.end_of_turn_ids
    assert read(tokenizer, chat, ids[: ids.index(end)]) == Piece("", "", (call,))


def test_other_json_is_not_held_back():
    turn = prepared(tokenizer_of("bare")).turn
    assert "".join(CallParser(turn.tools, turn.forms).push('{"height": [3,')) == '{"height": [3,'


@pytest.mark.parametrize(
    ("template", "ends"),
    [
        (CHATML, ["<|im_end|>"]),
        (CHATML.replace("<|im_end|>", " <|im_end|>") + "<|endoftext|>", ["<|im_end|>"]),
        (CHATML.replace("<|im_end|>", "<|said|><|endoftext|>"), ["<|endoftext|>"]),
        (
            "{% for m in messages %}{{ '<|user|>' if m.role == 'user' else '<|bot|>' }}{{ m.content }}{% endfor %}",
            ["<|user|>"],
        ),
        (TEMPLATES["python-tag"], ["<|eom|>", "<|im_end|>"]),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", []),
        ("{% if %}", []),
        ("", []),
    ],
)
def test_the_template_says_what_ends_a_turn(template, ends):
    tokenizer = Tokenizer.from_files(tokenizer_files(template))
    assert sorted(tokenizer.decode([token]) for token in tokenizer.end_of_turn_ids) == ends
