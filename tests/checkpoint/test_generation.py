"""Where a model stops, and how it samples unless it is told."""

import json

import pytest
from support import edited, folder

import looplm
from looplm.checkpoint.generation import default_options, stop_ids
from looplm.checkpoint.opening import open_source

WORD = 1000
CHAT = [{"role": "user", "content": "Hello"}]


def with_settings(tmp_path, name, settings, **config):
    copy = edited(tmp_path, name, **config)
    (copy / "generation_config.json").write_text(json.dumps(settings))
    return copy


def test_a_stale_id_is_dropped_and_a_line_end_is_not():
    tokenizer = open_source(folder("trained-ouro")).tokenizer
    (newline,) = tokenizer.encode("\n")
    assert tokenizer.decode([WORD]).strip().isalpha()
    assert stop_ids(tokenizer, {"eos_token_id": [0, WORD, newline, 70000, -1]}) == {0, 2, newline}
    assert stop_ids(None, {"eos_token_id": WORD}) == {WORD}


def test_the_tokenizer_and_the_template_stop_an_answer_and_a_stale_id_does_not(tmp_path):
    copy = with_settings(tmp_path, "trained-ouro", {"eos_token_id": WORD}, eos_token_id=WORD)
    path = copy / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"eos_token": "<|endoftext|>"}))
    llm = looplm.LLM(copy)
    ends = {token: llm.chat(CHAT, max_tokens=2, logit_bias={token: 100}).finish_reason for token in (0, 2, WORD)}
    assert ends == {0: "stop", 2: "stop", WORD: "length"}


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("ouro", {"temperature": 1.0, "top_p": 0.7}),
        ("nanbeige", {"temperature": 0.6, "top_p": 0.95, "top_k": 20}),
        ("huginn", {"temperature": 0.7}),
        ("retrofit-llama", {"temperature": 0}),
    ],
)
def test_a_chat_takes_the_familys_sampling_even_after_a_save(tmp_path, name, published):
    looplm.load(folder(name)).save(tmp_path)
    settings = open_source(tmp_path).generation_config
    assert default_options(settings, chat=True) == published
    assert default_options(settings) == {"temperature": 0}
    assert default_options(settings | {"do_sample": False}, chat=True) == {"temperature": 0}


def test_a_setting_that_is_not_applied_is_named():
    with pytest.warns(looplm.LooplmWarning, match="num_beams") as heard:
        default_options({"num_beams": 4, "bad_words_ids": [], "min_length": 0})
    assert len(heard) == 1


def test_a_top_p_of_zero_is_greedy():
    assert default_options({"do_sample": True, "top_p": 0}) == {"top_p": 1, "temperature": 0}


def test_the_generation_configs_stop_strings_and_banned_tokens_apply(tmp_path):
    plain = looplm.LLM(folder("trained-ouro"))
    options = {"max_tokens": 12, "temperature": 0}
    (free,) = plain.generate("Once upon a time", **options)
    first, second = free.token_ids[:2]
    (banned,) = plain.generate("Once upon a time", logit_bias={first: -100, second: -100}, **options)
    stop = plain.tokenizer.decode(banned.token_ids[5:7])
    settings = {"suppress_tokens": [first, 1 << 20], "bad_words_ids": [[second]], "stop_strings": [stop]}
    (result,) = looplm.LLM(with_settings(tmp_path, "trained-ouro", settings)).generate("Once upon a time", **options)
    assert (result.text, result.finish_reason) == (banned.text.partition(stop)[0], "stop")


def test_a_requests_logit_bias_leaves_other_tokens_banned(tmp_path):
    options = {"max_tokens": 1, "temperature": 0}
    (first,) = looplm.LLM(folder("trained-ouro")).generate("Once upon a time", **options)[0].token_ids
    llm = looplm.LLM(with_settings(tmp_path, "trained-ouro", {"suppress_tokens": [first]}))
    assert llm.generate("Once upon a time", logit_bias={first + 1: -1}, **options)[0].token_ids != [first]
    assert llm.generate("Once upon a time", logit_bias={first: 0}, **options)[0].token_ids == [first]


def test_an_llm_samples_a_chat_by_the_familys_settings_unless_the_checkpoint_has_its_own(tmp_path):
    options = {"seed": 0, "max_tokens": 12, "ignore_eos": True}
    bare = looplm.LLM(with_settings(tmp_path, "trained-ouro", {"eos_token_id": 2}))
    assert bare.chat(CHAT, **options) == bare.chat(CHAT, temperature=1.0, top_p=0.7, **options)
    own = looplm.LLM(folder("trained-ouro"))
    assert own.chat(CHAT, **options) == bare.chat(CHAT, temperature=0.7, top_p=1, **options)
