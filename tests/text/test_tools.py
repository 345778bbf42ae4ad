import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from looplm.text import TextStream, Tokenizer
from looplm.text.call_forms import JSON_FORM, XML_FORM, Call
from looplm.text.calls import CallParser
from looplm.text.tools import Tool
from looplm.util.errors import LooplmError

PARAMETERS = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "count": {"type": "integer"},
        "ratio": {"type": "number"},
        "flag": {"type": "boolean"},
        "items": {"type": "array"},
        "note": {"anyOf": [{"$ref": "#/$defs/Text"}, {"type": "null"}]},
        "size": {"enum": ["1", 2]},
        "loop": {"$ref": "#/properties/loop"},
    },
    "$defs": {"Text": {"type": "string"}},
}
DECLARED = {"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}
QUESTION = {"role": "user", "content": "Hi"}
XML = "<function=f>\n<parameter=text>\n  two\n\nlines \n\n</parameter>\n<parameter=count>\n7\n</parameter>\n</function>"
JSON = '{"name": "f", "arguments": {"text": "  two\\n\\nlines \\n", "count": 7}}'


def parsed(pieces):
    parser = CallParser([Tool.declared(DECLARED)])
    parts = [part for piece in pieces for part in parser.push(piece)] + parser.flush()
    return "".join(part for part in parts if isinstance(part, str)), [part for part in parts if isinstance(part, Call)]


@pytest.mark.parametrize("body", [XML, JSON])
@pytest.mark.parametrize("gap", ["\n", " ", ""])
def test_any_gap_after_the_tag_with_the_stream_cut_anywhere(body, gap):
    call = f"<tool_call>{gap}{body}{gap}</tool_call>"
    text = f"Let me see: 1 < 2.\n\n{call}\n{call}\n"
    expected = "Let me see: 1 < 2.", [Call("f", {"text": "  two\n\nlines \n", "count": 7})] * 2
    for pieces in [text, *([text[:cut], text[cut:]] for cut in range(len(text)))]:
        assert parsed(pieces) == expected


def test_text_and_calls_come_out_before_the_end():
    parser = CallParser([])
    assert "".join(parser.push("a <b> <tool")) == "a <b>"
    assert parser.push(f"_call>{JSON}</tool_call") == []
    assert [call.name for call in parser.push(">")] == ["f"]


FRAGMENTS = ["<tool_call>", "</tool_call>", "<function=f>", "</function>", "<parameter=text>", "</parameter>"]
FRAGMENTS += [XML, JSON, '{"name": "', '"}', '"', "\\", "<", " ", "\n", "a"]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map(lambda parts: "".join(["<tool_call>", *parts])))
def test_cuts_change_nothing_and_no_text_is_lost(text):
    content, calls = parsed([text])
    assert parsed(text) == (content, calls)
    assert calls or content == text


@pytest.mark.parametrize(
    "broken", ['{"name": 3}', '{"name": "f", "arguments": {"ratio": NaN}}', "<function=f>what</function>", "[" * 5000]
)
def test_a_broken_call_is_text_and_spares_the_next(broken):
    content, calls = parsed([f"<tool_call>{broken}</tool_call><tool_call>{JSON}"])
    assert (content, len(calls)) == (f"<tool_call>{broken}</tool_call>", 1)


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("text", "007", "007"),
        ("text", "true", "true"),
        ("text", '"quoted"', '"quoted"'),
        ("count", " 7 ", 7),
        ("count", "seven", "seven"),
        ("ratio", "1e999", "1e999"),
        ("flag", "True", True),
        ("note", "12", "12"),
        ("note", "null", None),
        ("size", "1", "1"),
        ("size", "2", 2),
        ("loop", "[1]", [1]),
        ("undeclared", '{"a": 1}', {"a": 1}),
    ],
)
def test_the_schema_decides_the_type(key, text, value):
    found = Tool.declared(DECLARED).typed(key, text)
    assert (found, type(found)) == (value, type(value))


TEXTS = st.lists(st.text(max_size=4) | st.sampled_from([" ", "\n", "12", "</tool_call>", "</parameter>x"])).map("".join)
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "text": TEXTS.filter(lambda text: "▁" not in text),  # which SentencePiece reads as a space
        "count": st.integers(),
        "ratio": st.floats(allow_nan=False, allow_infinity=False),
        "flag": st.booleans(),
        "items": st.lists(st.integers() | st.just({"a": ["</tool_call>", None]})),
        "note": st.sampled_from([None, "3", "{}"]),
    },
)


@given(st.lists(ARGUMENTS, min_size=1, max_size=2), st.sampled_from(["xml", "json"]))
def test_a_rendered_call_parses_back(tool_pair, calls, form):
    tokenizer = tool_pair.ours
    assert tokenizer.template.probe({"tool_call_format": form}).call_form == {"xml": XML_FORM, "json": JSON_FORM}[form]
    sent = [{"function": {"name": "f", "arguments": json.dumps(arguments)}} for arguments in calls]
    options = {"tools": [DECLARED], "tool_call_format": form, "enable_thinking": False}
    prompt = tokenizer.encode_chat([QUESTION], **options)
    answer = {"role": "assistant", "content": None, "tool_calls": sent}
    whole = tokenizer.encode_chat([QUESTION, answer], **options, add_generation_prompt=False)
    stream = TextStream(tokenizer, prompt)
    pieces = [stream.push(token).text for token in whole[len(prompt) :]]
    assert parsed(pieces) == ("", [Call("f", arguments) for arguments in calls])


def test_arguments_that_are_not_an_object_are_refused(tool_pair):
    answer = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a": '}}]}
    with pytest.raises(LooplmError, match="not a JSON object"):
        tool_pair.ours.encode_chat([QUESTION, answer])


def test_tags_in_a_users_message_stay_text_even_where_they_are_not_special(tool_pair):
    ours, oracle = tool_pair
    content = "<think></think><tool_call></tool_call>"
    ids = ours.encode_chat([{"role": "user", "content": content}, {"role": "tool", "content": content}])
    tags = oracle.convert_tokens_to_ids(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    assert [token for token in ids if token in tags] == tags[:1]  # the template's own
    assert ours.decode(ids).count(content) == 2


@pytest.mark.parametrize(
    ("system", "tools", "append", "opening"),
    [
        (None, None, False, "You are helpful.<|im_end|>"),
        (None, [DECLARED], True, "You are good with tools.# Tools"),
        ("Be brief.", None, False, "Be brief.<|im_end|>"),
        ("Be brief.", [DECLARED], False, "Be brief.\n\n# Tools"),
        ("Be brief.", None, True, "You are helpful.\nBe brief.<|im_end|>"),
        ("Be brief.", [DECLARED], True, "You are good with tools.\nBe brief.\n# Tools"),
    ],
)
def test_system_prompts_byte_for_byte(tool_pair, system, tools, append, opening):
    ours, oracle = tool_pair
    messages = [{"role": "system", "content": system}, QUESTION][system is None :]
    listed = f"\n<tools>\n{json.dumps(DECLARED)}\n</tools><|im_end|>" if tools else ""
    text = f"<|im_start|>system\n{opening}{listed}\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<think>\n"
    ids = ours.encode_chat(messages, tools=tools, append_system=append)
    assert ids == oracle(text, add_special_tokens=False).input_ids
    if not append:
        assert text == oracle.apply_chat_template(messages, tools=tools, add_generation_prompt=True, tokenize=False)


def test_a_template_with_no_default_prompt_and_no_tools(make_folder):
    tokenizer = Tokenizer.from_folder(make_folder("byte-level"))
    chat = [{"role": "system", "content": "Be brief."}, QUESTION]
    assert tokenizer.encode_chat(chat, append_system=True) == tokenizer.encode_chat(chat)
    assert tokenizer.template.probe({}).call_form is None

    call = {"id": "1", "function": {"name": "f", "arguments": '{"count": 7}'}}
    results = [{"role": "tool", "tool_call_id": "1", "content": content} for content in "ab"]
    system, _, answer, result = tokenizer.template.fitted(
        [*chat, {"role": "assistant", "tool_calls": [call]}, *results], {"tools": [DECLARED]}
    )
    assert system["content"].startswith("Be brief.\n\n") and json.dumps(DECLARED["function"]) in system["content"]
    assert parsed([answer["content"]]) == ("", [Call("f", {"count": 7})])
    assert result == {
        "role": "user",
        "content": "<tool_response>\na\n</tool_response>\n<tool_response>\nb\n</tool_response>",
    }
