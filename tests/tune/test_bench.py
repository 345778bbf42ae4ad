"""`looplm bench`, and the note about an official drafter."""

import json
import shutil

import pytest
import torch
from support import folder
from typer.testing import CliRunner

import looplm
from looplm.cli import app
from looplm.tune.timing import decode_alone

OURO = folder("trained-ouro")


def run(*words):
    return CliRunner().invoke(app, [*map(str, words), "--threads", "1"], catch_exceptions=False)


def test_the_figures_are_those_of_the_text_that_generate_gives():
    options = ["--max-tokens", 24, "--ignore-eos", "--dtype", "float32", "--ids", "--json"]
    found = json.loads(run("bench", OURO, "300 301", *options).stdout)
    answer = json.loads(run("generate", OURO, "300 301", "--seed", 0, *options).stdout)["token_ids"]
    assert found["same_tokens"]
    assert found["decode_tokens"] == found["without_speculation"]["tokens"] == 23
    assert found["passes_per_token"] <= found["without_speculation"]["passes_per_token"] == 4
    assert min(found["prefill_tokens_per_second"], found["decode_tokens_per_second"]) > 0
    readouts = looplm.load(OURO).readouts(torch.tensor([[300, 301, *answer[:-1]]]), [1, 2, 3, 4])
    *early, last = (readout.logits()[0, 1:].argmax(1) for readout in readouts)
    shares = {str(loop): float((each == last).double().mean()) for loop, each in enumerate(early, 1)}
    assert found["agreement_by_loop"] == pytest.approx(shares)


def test_the_table_without_speculation():
    text = run("bench", "demo", "--no-speculate", "--max-tokens", 4, "--loops", 2).stdout
    assert "decode " in text
    assert "loop 1: " in text
    assert "without speculation" not in text


def test_an_answer_is_cut_off_when_time_is_up_and_one_token_cannot_be_timed():
    llm = looplm.LLM("demo", speculate=False)
    (result,) = decode_alone(llm, [[5]], {"max_tokens": 50, "ignore_eos": True}, seconds=0)
    assert len(result.token_ids) == 2
    with pytest.raises(looplm.LooplmError, match="cannot be timed"):
        run("bench", "demo", "--max-tokens", 1)


def test_chat_names_an_official_drafter_once(tmp_path):
    model = shutil.copytree(folder("trained-nanbeige"), tmp_path / "Nanbeige4.2-3B")
    hint = "--drafter Nanbeige/Nanbeige4.2-3B-DSpark"
    assert run("chat", model, "Hi", "--max-tokens", 1).stderr.count(hint) == 1
    assert hint not in run("chat", model, "Hi", "--max-tokens", 1, "--no-speculate").stderr
    assert hint not in run("chat", OURO, "Hi", "--max-tokens", 1).stderr
