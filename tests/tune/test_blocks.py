"""`looplm tune --train-drafter`"""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from support import folder, lively, with_costs
from typer.testing import CliRunner

import looplm
from looplm import LooplmError
from looplm.checkpoint.drafters import open_block_drafter
from looplm.checkpoint.opening import open_source
from looplm.cli import app
from looplm.export import export
from looplm.model.block_drafter import BlockDrafter
from looplm.model.block_pass import eager_rows, run_blocks
from looplm.ops.reference import gumbel
from looplm.spec import design
from looplm.tune import train_drafter
from looplm.tune.blocks.design import at_usual_scale, taps_for
from looplm.tune.blocks.objective import Drafting, blocks_at
from looplm.tune.blocks.recording import TEMPERATURE, record
from looplm.tune.blocks.rounds import measure_rounds

NANBEIGE = folder("trained-nanbeige")
ROWS = eager_rows(torch.zeros((), dtype=torch.long))
SAMPLED = {"temperature": TEMPERATURE, "seed": 0, "max_tokens": 48, "ignore_eos": True}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A model's folder with a drafter of its own, and the command's report."""
    model = shutil.copytree(NANBEIGE, tmp_path_factory.mktemp("blocks") / "model")
    command = ["tune", str(model), "--train-drafter", str(model / "drafter"), "--tokens", "1500", "--steps", "12"]
    result = CliRunner().invoke(app, [*command, "--threads", "1", "--json"], catch_exceptions=False)
    return model, json.loads(result.stdout)


@pytest.fixture(scope="module")
def parts(trained):
    model = looplm.load(NANBEIGE)
    source = open_block_drafter(trained[0] / "drafter", model.spec)
    drafter = BlockDrafter(source.spec)
    drafter.assign(lambda name: source.read(name).float())
    with looplm.LLM(NANBEIGE, "float32", speculate=False, prefix_cache=False) as llm:
        llm.engine.expose(list(source.spec.taps))
        recordings = record(llm, [llm.tokenizer.encode("It was"), llm.tokenizer.encode("She said")], 0, longest=40)
    return model, drafter, Drafting(model.embedding.detach(), model.head.weight.detach()), recordings


def test_a_little_training_beats_chance_and_the_engine_uses_it_unasked(trained):
    model, report = trained
    assert report["tokens_per_round"] == pytest.approx(1 + sum(report["survival"]))
    assert report["tokens_per_round"] > 1.15
    with looplm.LLM(model) as drafted, looplm.LLM(model, speculate=False) as plain:
        assert drafted.weight_bytes > plain.weight_bytes
        assert with_costs(drafted).generate("It was", **SAMPLED) == plain.generate("It was", **SAMPLED)


def test_a_recording_holds_the_models_distributions_and_the_samplers_noise(parts):
    model, _, _, (recording, _) = parts
    logits = model(recording.tokens[None, :-1]).logits[0, recording.answer_start - 1 :] / TEMPERATURE
    chances = logits.softmax(1).gather(1, recording.likeliest.long())
    torch.testing.assert_close(recording.chances, chances, atol=1e-3, rtol=0)
    noise = torch.stack([gumbel(key, model.spec.vocab_size) for key in recording.keys])
    assert (logits + noise).argmax(1).tolist() == recording.tokens[recording.answer_start :].tolist()


@torch.no_grad()
def test_the_reported_rate_is_that_of_drafting_round_by_round(parts):
    model, drafter, drafting, recordings = parts
    lengths = []
    for text in recordings:
        position = text.answer_start
        while position < len(text.tokens) - 1:
            anchor = text.tokens[position].view(1, 1)
            context = text.tapped[None, :position]
            hidden = run_blocks(drafter, model.embedding, context, anchor, torch.tensor([[position]]))[0, 0]
            length = 1
            draft = anchor[0, 0]
            for row in hidden[: len(text.tokens) - 1 - position]:
                logits = model.head(row, ROWS) + drafter.markov_logits(drafter.markov(draft, ROWS), ROWS)
                noise = gumbel(text.keys[position + length - text.answer_start], len(logits))
                draft = (logits / TEMPERATURE + noise).argmax()
                if draft != text.tokens[position + length]:
                    break
                length += 1
            lengths.append(length)
            position += length
    rounds = measure_rounds(drafter, drafting, recordings)
    assert max(lengths) > 1
    assert (rounds.rounds, rounds.tokens_per_round) == (len(lengths), pytest.approx(sum(lengths) / len(lengths)))


@torch.no_grad()
def test_training_at_another_scale_leaves_the_same_function(parts):
    _, trained_drafter, drafting, recordings = parts
    drafter = BlockDrafter(replace(trained_drafter.spec, norm_eps=1e-12))
    drafter.initialize(0)
    blocks = blocks_at(recordings[:1], [torch.tensor([0, 5])], drafter.spec.drafts)
    with at_usual_scale(drafter, drafting) as scaled:
        in_training = scaled.predict(drafter, blocks)
    torch.testing.assert_close(drafting.predict(drafter, blocks), in_training, atol=1e-3, rtol=0)


def test_a_models_own_drafter_changes_no_fingerprint_and_outlasts_a_save(trained, tmp_path):
    looplm.load(NANBEIGE).save(tmp_path / "model")
    fingerprint = open_source(tmp_path / "model").fingerprint
    shutil.copytree(trained[0] / "drafter", tmp_path / "model" / "drafter")
    assert open_source(tmp_path / "model").fingerprint == fingerprint
    model = looplm.load(tmp_path / "model")
    model.save(tmp_path / "model")
    open_block_drafter(tmp_path / "model" / "drafter", model.spec)
    export(tmp_path / "model", "hf", tmp_path / "exported")
    torch.testing.assert_close(looplm.load(tmp_path / "exported").state_dict(), model.state_dict())


def test_taps_lie_in_the_loop():
    assert taps_for(open_source(NANBEIGE).spec) == (0, 3, 6)
    huginn = design("huginn")
    taps = taps_for(huginn)
    assert (taps[0], taps[-1]) == (huginn.shape.prelude, huginn.visits - huginn.shape.coda - 1)


def test_a_model_with_a_coda_and_no_tokenizer_and_the_same_drafter_twice(tmp_path):
    lively("huginn", loops=2, context=32).save(tmp_path / "model")
    for name in "ab":
        train_drafter(tmp_path / "model", tmp_path / name, tokens=256, steps=1, threads=1, quiet=True)
    assert (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()


def test_refusals_come_before_any_work(trained, tmp_path, monkeypatch):
    monkeypatch.setattr("looplm.tune.blocks.training.record", pytest.fail)
    with pytest.raises(LooplmError, match="exists already"):
        train_drafter(NANBEIGE, trained[0] / "drafter")
    with pytest.raises(LooplmError, match="steps must be"):
        train_drafter(NANBEIGE, tmp_path / "new", steps=0)
    with pytest.raises(LooplmError, match="give fewer tokens"):
        train_drafter(NANBEIGE, tmp_path / "new", tokens=10**9)
    with pytest.raises(LooplmError, match="one loop at a time"):
        train_drafter(folder("loopie"), tmp_path / "new")
    assert not (tmp_path / "new").exists()
