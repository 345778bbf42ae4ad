"""Draws a tokenizer, its config, a template and a chat, and compares the prompt with AutoTokenizer's."""

import json
from pathlib import Path

import pytest
import tokenizers
from chat_templates import CHATML, TEMPLATES
from hypothesis import given, settings
from hypothesis import strategies as st
from support import edited
from transformers import AutoTokenizer

import looplm
from looplm.text import Tokenizer

TOOL = {"type": "function", "function": {"name": "tide", "description": "é <b>", "parameters": {"type": "object"}}}
PLAIN_TEMPLATES = [
    CHATML,
    "{{ bos_token }}{% for m in messages %}{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' "
    "else ' ' + m.content | trim + eos_token }}{% endfor %}",
    "{{ strftime_now('%Y') | length }}\n{% for m in messages %}\n  {% generation %}\n{{ m.content | trim }}\n"
    "  {% endgeneration %}\n{{ eos_token }} <new>{% endfor %}{{ 'go' if add_generation_prompt }}",
]
TOOL_TEMPLATES = [
    (Path(__file__).parents[1] / "fixtures/tool_template.jinja").read_text(),
    *(TEMPLATES[name] for name in ("hermes", "bare", "array", "python")),
]
CONFIGS = st.fixed_dictionaries(
    {},
    optional={
        "add_bos_token": st.booleans(),
        "add_eos_token": st.booleans(),
        "legacy": st.sampled_from([True, False, None]),
        "add_prefix_space": st.sampled_from([True, False, None]),
        "additional_special_tokens": st.just(["<new>"]),
    },
)
TEXTS = st.lists(st.sampled_from([" ", "\n", "ab", "a", "é", "語", "12", "<"]), min_size=1, max_size=5).map("".join)


def store(folder, template, place):
    """In one of the places in which checkpoints keep a template."""
    config = json.loads((folder / "tokenizer_config.json").read_text())
    if place == "config":
        config["chat_template"] = template
    elif place == "list":
        config["chat_template"] = [{"name": name, "template": template} for name in ("default", "tool_use")]
    else:
        (folder / "chat_template.jinja").write_text(template)
    if place == "folder":
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text("With tools. " + template)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


@settings(derandomize=True, deadline=None, max_examples=80)
@given(st.data())
def test_a_prompt_has_the_tokens_that_transformers_gives(tmp_path_factory, write_tokenizer, data):
    layout = data.draw(st.sampled_from(["byte-level", "first", "always", "prepend"]))
    classes = ["PreTrainedTokenizerFast", "LlamaTokenizer", "LlamaTokenizerFast"]
    config = data.draw(CONFIGS) | {"tokenizer_class": data.draw(st.sampled_from(classes)), "unk_token": None}
    folder = write_tokenizer(tmp_path_factory.mktemp("drawn"), layout, config)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    template = data.draw(st.sampled_from(PLAIN_TEMPLATES + TOOL_TEMPLATES))
    store(folder, template, data.draw(st.sampled_from(["config", "list", "file", "folder"])))

    messages = [{"role": "system", "content": data.draw(TEXTS)}] if data.draw(st.booleans()) else []
    messages.append({"role": "user", "content": data.draw(TEXTS)})
    options = {}
    if template in TOOL_TEMPLATES and data.draw(st.booleans()):
        options["tools"] = [TOOL]
        call = {"id": "abcDEF123", "type": "function", "function": {"name": "tide", "arguments": {"at": "é"}}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": data.draw(TEXTS)})
    ending = data.draw(st.sampled_from(["add_generation_prompt", "continue_final_message", None]))
    if ending != "add_generation_prompt":
        messages.append({"role": "assistant", "content": data.draw(TEXTS)})
    options |= {"add_generation_prompt": False} | ({ending: True} if ending else {})

    ours = Tokenizer.from_folder(folder)
    oracle = AutoTokenizer.from_pretrained(folder)
    ids = ours.encode_chat(messages, **options)
    assert ids == oracle.apply_chat_template(messages, return_dict=False, **options)
    assert ours.decode(ids) == oracle.decode(ids)
    text = f"{messages[0]['content']}<|im_end|>a"
    assert ours.encode(text) == oracle(text).input_ids


def test_reasoning_can_be_continued(tool_pair):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "", "reasoning_content": "So "}]
    expected = tool_pair.oracle.apply_chat_template(
        messages, continue_final_message="reasoning_content", return_dict=False
    )
    assert tool_pair.ours.encode_chat(messages, continue_final_message="reasoning_content") == expected


def test_added_tokens_file(make_folder, load_pair):
    folder = make_folder("byte-level")
    (folder / "added_tokens.json").write_text('{"<later>": 4097, "<new>": 4096}')
    ours, oracle = load_pair(folder)
    assert ours.encode("a<new><later>") == oracle("a<new><later>").input_ids


@pytest.mark.parametrize("in_config", [None, "config"])
def test_a_processors_template_file_counts_where_there_is_no_other(make_folder, in_config):
    folder = make_folder("byte-level", chat_template=in_config)
    (folder / "chat_template.json").write_text('{"chat_template": "file"}')
    tokenizer = Tokenizer.from_files({path.name: path.read_bytes() for path in folder.iterdir()})
    assert tokenizer.render_chat([{"role": "user", "content": "Hi"}]) == (in_config or "file")


def test_a_prompt_that_spells_its_bos_gets_no_second(make_folder):
    tokenizer = Tokenizer.from_folder(make_folder())
    chat = [{"role": "user", "content": "ab"}]
    assert tokenizer.encode(tokenizer.render_chat(chat)) == tokenizer.encode_chat(chat)


def with_vocab_and_merges(tmp_path, **config):
    """A checkpoint whose tokenizer is stored in the older way."""
    model = edited(tmp_path, "trained-ouro")
    tokenizers.Tokenizer.from_file(str(model / "tokenizer.json")).model.save(str(model))
    (model / "tokenizer.json").unlink()
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    return model


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "Qwen2Tokenizer", "Qwen2TokenizerFast"])
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"add_prefix_space": True},
        {"add_bos_token": True, "bos_token": "<|im_start|>"},
        {"eos_token": "<end>", "added_tokens_decoder": {"4096": {"content": "<end>", "special": True}}},
    ],
)
def test_vocab_and_merges_give_the_tokens_that_transformers_gives_even_after_a_save(tmp_path, name, config):
    model = with_vocab_and_merges(tmp_path, tokenizer_class=name, **config)
    looplm.load(model).save(tmp_path / "saved")
    ours = Tokenizer.from_folder(tmp_path / "saved")
    (model / "config.json").unlink()
    oracle = AutoTokenizer.from_pretrained(model)
    text = "IT'S 12345, she said.\n\n  (cafe\u0301 語)<end><|endoftext|> it's"
    assert ours.encode(text) == oracle(text).input_ids
    assert ours.decode(ours.encode(text)) == oracle.decode(oracle(text).input_ids)
    assert ours.eos_ids == {oracle.eos_token_id}


def test_merges_may_have_a_bom_crlf_and_blank_lines_and_a_bad_line_is_named(tmp_path):
    model = with_vocab_and_merges(tmp_path, tokenizer_class="GPT2Tokenizer")
    clean = looplm.load(model).companions
    merges = model / "merges.txt"
    merges.write_bytes(b"\xef\xbb\xbf" + merges.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert looplm.load(model).companions == clean
    merges.write_text("#version: 0.2\nq zzzz\n")
    with pytest.raises(looplm.LooplmError, match=r"merges\.txt.*line 2"):
        looplm.load(model)


def test_vocab_and_merges_of_an_unknown_class_are_not_guessed_at(tmp_path):
    model = with_vocab_and_merges(tmp_path, tokenizer_class="RobertaTokenizer")
    assert "tokenizer.json" not in looplm.load(model).companions
