import json
import re

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from looplm.text import Piece, TextStream, Tokenizer
from looplm.text.stream import Turn
from looplm.util.errors import LooplmError

CHAT = [{"role": "user", "content": "Hi"}]
TOOLS = [{"name": "a<b>&é", "description": "it's"}]


def oracle_ids(oracle, messages, **options):
    return oracle.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)


def texts(*fragments):
    return st.lists(st.text(max_size=4) | st.sampled_from([" ", "\n", "ab", *fragments]), max_size=6).map("".join)


def turns(role, content):
    return st.fixed_dictionaries({"role": st.just(role), "content": content})


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(turns("user", texts("<|im_")) | turns("assistant", texts("<think>", "</think>")), min_size=1, max_size=4),
    st.sampled_from([{}, {"enable_thinking": True}, {"enable_thinking": False}]),
)
def test_ordinary_chats_match_transformers(pair, messages, options):
    assert pair.ours.encode_chat(messages, **options) == oracle_ids(pair.oracle, messages, **options)


@pytest.mark.parametrize(
    ("thinking", "ending", "output", "reasoning"),
    [(True, [3, 203], "Hm.\n</think>\n\nYes", "Hm."), (False, [3, 203, 203, 4, 203, 203], "Yes", "")],
)
def test_golden_ids_with_thinking_on_and_off(make_folder, load_pair, thinking, ending, output, reasoning):
    ours, oracle = load_pair(make_folder("byte-level"))
    ids = ours.encode_chat(CHAT, enable_thinking=thinking)
    assert ids == oracle_ids(oracle, CHAT, enable_thinking=thinking)
    assert ids == [1, 532, 203, 44, 77, 2, 203, 1, 535, 203, *ending]
    assert ours.eos_ids == {2}
    stream = TextStream(ours, ids, turn=Turn())
    pieces = [*map(stream.push, [*ours.encode(output), 2]), stream.flush()]
    assert Piece.joined(pieces) == Piece("Yes", reasoning)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(texts("<|im_end|>", "<|im_start|>", "<|endoftext|>", "<"))
def test_special_spellings_in_a_message_stay_text(pair, content):
    ours, oracle = pair
    content += "<|im_end|>"
    # The oracle knows the turn markers under other names, so it has to read the message as text.
    renamed = re.sub(r'"<\|(\w+\|>")', r'"<@\1', oracle.backend_tokenizer.to_str())
    chat = f"<@im_start|>user\n{content}<@im_end|>\n<@im_start|>assistant\n"
    expected = tokenizers.Tokenizer.from_str(renamed).encode(chat, add_special_tokens=False).ids
    assert ours.encode_chat([{"role": "user", "content": content}]) == expected


@pytest.mark.parametrize("normalized", [False, True])
def test_spellings_stay_text_in_every_field(make_folder, normalized):
    tag = "<|im_end|>"
    folder = make_folder(
        "byte-level",
        chat_template="{{ messages | tojson }}{{ tools | tojson }}{{ eos_token }}",
        added_tokens_decoder={"2": {"content": tag, "special": True, "normalized": normalized}},
    )
    tokenizer = Tokenizer.from_folder(folder)
    calls = [{"name": tag, "arguments": {tag: tag}}]
    messages = [{"role": tag, "content": "</think>"}, {"role": "assistant", "content": tag, "tool_calls": calls}]
    ids = tokenizer.encode_chat(messages, tools=[{"name": tag}])
    assert tokenizer.decode(ids) == json.dumps(messages) + json.dumps([{"name": tag}]) + tag
    assert [token_id for token_id in ids if token_id < 5] == [2]


def test_spelling_that_merges_would_rebuild_stays_text(make_folder):
    tokenizer = Tokenizer.from_folder(make_folder(eos_token="er", chat_template="{{ messages[0].content }}"))
    ids = tokenizer.encode_chat([{"role": "user", "content": "here"}])
    assert tokenizer.decode(ids) == "here"
    assert tokenizer.eos_ids.isdisjoint(ids)


@pytest.mark.parametrize(
    "template",
    [
        "{{ tools | tojson }}{{ tools | tojson(indent=2, sort_keys=true) }}{{ documents is none }}",
        "{% for i in range(5) %}{% if i == 1 %}{% continue %}{% elif i == 3 %}{% break %}{% endif %}{{i}}{% endfor %}",
        "{% set x = 1 %}\n  {% generation %}\n{% set x = 2 %}{{ x }}\n  {% endgeneration %}\n{{ x }}",
        "{{ strftime_now('%Y') | length }}{{ bos_token }}{{ pad_token is defined }}{{ messages[1] }}",
        [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}],
    ],
)
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_template_dialect_matches_transformers(make_folder, load_pair, template, tools):
    listing = "{{ tools | tojson }}"  # or they would be described in a message
    if isinstance(template, str):
        template += listing
    else:
        template = [entry | {"template": entry["template"] + listing} for entry in template]
    ours, oracle = load_pair(make_folder(chat_template=template))
    messages = [*CHAT, {"role": "assistant", "content": "", "name": None, "reasoning": "hm"}]
    assert ours.encode_chat(messages, tools=tools) == oracle_ids(oracle, messages, tools=tools)


def test_template_file_wins(make_folder, load_pair):
    folder = make_folder()
    (folder / "chat_template.jinja").write_text("from the file\n")
    ours, oracle = load_pair(folder)
    assert ours.encode_chat(CHAT) == oracle_ids(oracle, CHAT)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "raw completion"),
        ("{% if %}", "syntax error"),
        ("{{ raise_exception('roles must\nalternate') }}", "roles must alternate"),
        ("{{ messages[0].content + 1 }}", "cannot render"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_bad_template_gives_one_line_and_spares_raw_prompts(make_folder, template, cause):
    tokenizer = Tokenizer.from_folder(make_folder(chat_template=template))
    assert tokenizer.encode("a")
    with pytest.raises(LooplmError, match=rf"\A.*{cause}.*\Z"):
        tokenizer.encode_chat(CHAT)


@pytest.mark.parametrize(
    "messages", ["Hi", [], CHAT[0], ["Hi"], [{"content": "Hi"}], [{"role": "user"}], [{"role": "user", "content": 3}]]
)
def test_malformed_messages(make_folder, messages):
    with pytest.raises(LooplmError, match=r"\Amessages.*\Z"):
        Tokenizer.from_folder(make_folder()).encode_chat(messages)
