"""Every field that carries meaning reaches training, or is named."""

import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from looplm import LooplmError, LooplmWarning
from looplm.data import open_data
from looplm.data.records import read_prompt

pytestmark = pytest.mark.filterwarnings("error::looplm.LooplmWarning")

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% if mood %}({{ mood }}){% endif %}"
    "{% for m in messages %}{{ m.role[0] }}:{% if m.reasoning_content %}[{{ m.reasoning_content }}]{% endif %}"
    "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


def user(text, **more):
    return {"role": "user", "content": text, **more}


def reply(text, **more):
    return {"role": "assistant", "content": text, **more}


def turn(speaker, text):
    return {"from": speaker, "value": text}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


SYSTEM = {"role": "system", "content": "S"}
CHAT = [user("Q"), reply("A")]
FUNCTION = {"name": "f", "parameters": {"type": "object"}}
TOOL = {"type": "function", "function": FUNCTION}
OLD_CALL = {"name": "f", "arguments": '{"x": 1}'}
THINKING = [{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}]

MEANINGS = {
    ("s:S|u:Q|a:A|", "A|"): [
        {"system": "S", "conversations": [turn("human", "Q"), turn("gpt", "A")]},
        {"system": "S", "messages": [SYSTEM, *CHAT]},
        {"system": [{"type": "text", "text": "S"}], "conversation": CHAT},
        {"system": "S", "prompt": CHAT[:1], "completion": CHAT[1:]},
        {"system_prompt": "S", "question": "Q", "response": "A", "id": 7},
        {"system": "S", "question": "Q", "chosen": "A"},
        {"prompt": json.dumps([SYSTEM, user("Q")]), "completion": json.dumps(CHAT[1:])},
        {"prompt": [SYSTEM, user("Q")], "completion": "A"},
        {"prompt": "Q", "chosen": [SYSTEM, *CHAT]},
        {"messages": [json.dumps(each) for each in (SYSTEM, *CHAT)], "tools": "[]"},
        {"system": "S", "instruction": "Q", "input": float("nan"), "output": "A", "history": []},
    ],
    ("u:Q\n\n0|a:A|", "A|"): [{"instruction": "Q", "input": 0, "output": "A"}],
    ("s:S|u:Q|a:A|u:R|a:B|", "A|B|"): [
        {"system": "S", "history": [["Q", "A"]], "instruction": "R", "output": "B"},
        {"system": "S", "history": json.dumps(CHAT), "question": "R", "answer": "B"},
    ],
    ("u:Q|a:A|u:R|a:B|", "B|"): [
        {"conversations": [turn("human", "Q"), turn("gpt", "A"), turn("human", "R")], "chosen": turn("gpt", "B")},
        {"prompt": [*CHAT, user("R")], "chosen": [reply("B")]},
        *(
            {"messages": [user("Q", train=False), reply("A", **flag), user("R"), reply("B", weight=1)]}
            for flag in ({"weight": 0}, {"weight": "0"}, {"train": False}, {"loss_mask": 0})
        ),
    ],
    (json.dumps([TOOL]) + 'u:Q|a:f{"x": 1}|t:T|a:A|', 'f{"x": 1}|A|'): [
        {
            "tools": [json.dumps(TOOL)],
            "messages": [user("Q"), reply(None, tool_calls=[call("f", x=1)]), turn("tool", "T"), reply("A")],
        },
        {
            "functions": [FUNCTION],
            "messages": [user("Q"), reply(None, function_call=OLD_CALL), turn("function", "T"), reply("A")],
        },
        {
            "tools": json.dumps([TOOL]),
            "messages": [user("Q"), turn("function_call", json.dumps(OLD_CALL)), turn("observation", "T"), reply("A")],
        },
    ],
    ("u:Q|a:[R]A|", "[R]A|"): [
        {"messages": [user([{"type": "input_text", "text": "Q"}]), reply(THINKING)]},
        {"messages": [user("Q"), reply("A", reasoning="R")]},
    ],
    ("(calm)u:Q|a:A|", "A|"): [{"messages": CHAT, "chat_template_kwargs": {"mood": "calm"}}],
}


@pytest.mark.parametrize("meaning", MEANINGS, ids=range(len(MEANINGS)))
def test_each_format_means_what_its_users_mean(meaning, learned):
    assert learned(MEANINGS[meaning], TEMPLATE) == [meaning] * len(MEANINGS[meaning])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "the field 'rejected' is not used"),
        ({"question": "Q", "answer": "A", "rationale": "R"}, "the field 'rationale' is not used"),
        ({"prompt": "Q", "completion": "A", "system": "S"}, "the field 'system' is not used"),
        ({"messages": [SYSTEM, *CHAT], "system": "Other"}, "the field 'system' is not used"),
        ({"instruction": "Translate.", "source": "Le chat est gris.", "output": "A"}, "the field 'source' is not used"),
        ({"messages": [*CHAT, user("More")]}, "messages after the assistant's last reply are not used"),
        ({"messages": [user("Q", name="Ann"), reply("A")]}, "leaves out the 'name' of user messages"),
        ({"messages": [user("Q"), reply("A", weight=0.5)]}, "leaves out the 'weight' of assistant messages"),
    ],
)
def test_what_is_not_used_is_named_also_from_the_cache(record, message, write, companions):
    path = write("a.jsonl", [{"messages": CHAT}, record])
    for _ in ("tokenised", "cached"):
        with pytest.warns(LooplmWarning, match=f"a.jsonl, line 2: .*{message}"):
            open_data(path, companions, 64)


def test_a_role_that_the_template_passes_over_is_named(learned):
    template = TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    with pytest.warns(LooplmWarning, match="leaves out the 'content' of system messages"):
        learned([{"messages": [SYSTEM, *CHAT]}], template)


@pytest.mark.parametrize("record", [{"text": "Dull.", "label": "negative"}, {"messages": CHAT, "label": 0}])
def test_any_other_label_is_named(record, write, companions):
    with pytest.warns(LooplmWarning, match="line 1: the field 'label' is not used"):
        open_data(write("a.jsonl", [record]), companions, 512)


def test_a_reply_that_is_labelled_bad_is_not_learned(learned):
    records = [{"prompt": CHAT[:1], "completion": [reply(text)], "label": text == "A"} for text in "AB"]
    with pytest.warns(LooplmWarning, match="line 2: examples whose 'label' is false are left out"):
        assert learned(records, TEMPLATE) == [("u:Q|a:A|", "A|")]


def test_an_image_is_refused(learned):
    with pytest.raises(LooplmError, match="line 1: a part of 'content' must be text"):
        learned([{"messages": [user([{"type": "image_url", "image_url": "a.png"}]), reply("A")]}])


def test_the_nulls_that_arrow_adds_are_not_learned(learned, write, companions, tmp_path, monkeypatch):
    records = [
        {
            "tools": [{"type": "function", "function": {"name": name, "parameters": {"properties": {name: {"a": 1}}}}}],
            "messages": [user("Q"), reply("", tool_calls=[call(name, **{name: [{name: 1}]})])],
        }
        for name in "fg"
    ]
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), data)
    assert learned(data.getvalue(), TEMPLATE, "set/train.parquet") == learned(records, TEMPLATE)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "hub")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    own = companions | {"chat_template.jinja": TEMPLATE.encode()}
    assert open_data(f"hf:{tmp_path}/set", own, 512).sources == open_data(tmp_path / "a.jsonl", own, 512).sources
    assert "null" in learned([{"messages": [user("Q"), reply("", tool_calls=[call("f", x=None)])]}], TEMPLATE)[0][1]


def test_an_empty_cell_is_a_missing_field(learned):
    table = f'messages,question,answer,system\n,Q,A,\n"{json.dumps(CHAT).replace('"', '""')}",,,\n'
    assert learned(table, TEMPLATE, "a.csv") == [("u:Q|a:A|", "A|")] * 2


@pytest.mark.parametrize("depth", [129, 700, 200_000])
def test_json_is_refused_past_the_nesting_limit(depth, learned):
    deep = "[" * depth + "]" * depth
    for content in (f'{{"text": "a", "meta": {deep}}}', [{"messages": CHAT, "tools": deep}]):
        with pytest.raises(LooplmError, match=r"a\.jsonl, line 1: .*nested more than 128 levels"):
            learned(content)


def test_a_prompt_is_a_record_without_its_reply():
    assert read_prompt({"Instruction": "Q", "input": "I", "output": "A"}, "").content == "Q\n\nI"
    prompt = read_prompt({"system": "S", "conversations": [turn("human", "Q"), turn("gpt", "A")], "tools": [TOOL]}, "")
    assert prompt == ([SYSTEM, user("Q")], [TOOL], {}, "A")
    with pytest.raises(LooplmError, match="row 3: 'messages' has no message"):
        read_prompt({"messages": CHAT[1:]}, "row 3")
