"""A setting means one thing, wherever it is written, and changes only what it names."""

import json
import math
import string

import pytest
from support import TRAINED, folder, lively

import looplm
from looplm.checkpoint.opening import open_source
from looplm.data import NO_LOSS, open_data
from looplm.train import Learner, compiling
from looplm.train.learner import CARRY_BOOST
from looplm.train.recipe import read_recipe


def last_entry(out):
    return json.loads((out / "log.jsonl").read_text().splitlines()[-1])


@pytest.mark.parametrize("name", ["relaxed", "ouro", "tmlt"])
@pytest.mark.parametrize(("key", "value"), [("loops", 3), ("size", 2), ("vocab_size", 300)])
def test_a_setting_gives_one_design_wherever_it_is_written(name, key, value, tmp_path):
    def recipe(text, **options):
        (tmp_path / "a.toml").write_text(f'preset = "{name}"\n{text}')
        read = read_recipe(tmp_path / "a.toml", {"data": "book.txt"} | options)
        return read.spec(), read.stages

    want = recipe("", **{key: value})
    assert recipe(f"{key} = {value}") == want
    assert recipe(f"[train]\n{key} = {value}") == want
    assert recipe(f"[train]\n{key} = {value + 1}", **{key: value}) == want
    if key == "loops":
        assert recipe(f"[[stages]]\n{key} = {value}") == want


def test_a_model_is_built_for_its_last_stage_and_the_others_keep_the_designs_depth(run, tmp_path):
    (tmp_path / "a.toml").write_text('preset = "relaxed"\nsize = 1\nloops = 2\n[[stages]]\n[[stages]]\nloops = 3')
    out = run(tmp_path / "a.toml", steps=2)
    assert [json.loads(line)["loops"] for line in (out / "log.jsonl").read_text().splitlines()] == [2, 3]
    assert looplm.load(out).spec.loops == 3


@pytest.mark.parametrize("name", ["huginn", "mor-expert"])
def test_validation_does_not_depend_on_the_batch(name, run):
    start = run(name, "start", steps=1)
    ways = [{"batch": 1}, {"batch": 12, "micro_batch": 3}, {"batch": 12, "seed": 1}]
    first, *others = (
        last_entry(run(start, f"run{number}", steps=1, lr=1e-12, context=8, **way))["validation"]
        for number, way in enumerate(ways)
    )
    for other in others:
        assert other["loss"] == pytest.approx(first["loss"], abs=1e-5)
        assert other["bits_per_byte"] == pytest.approx(first["bits_per_byte"], abs=1e-5)


def test_bits_per_byte_are_those_of_the_rows_that_were_scored(run, book, tmp_path, monkeypatch):
    monkeypatch.setattr("looplm.train.trainer.VALIDATION_TOKENS", 4 * 32)
    held = tmp_path / "held.txt"
    held.write_text("the bird quickly flew under the house " * 30 + string.digits * 100)
    out = run(validation=held, steps=1)
    corpus = open_data(book, looplm.load(out).companions, 32, validation=held)
    targets = corpus.validation.rows(0, 4).targets
    targets = targets[targets != NO_LOSS].tolist()
    figures = last_entry(out)["validation"]
    bits = figures["loss"] * len(targets) / math.log(2)
    assert figures["bits_per_byte"] == pytest.approx(bits / len(open_source(out).tokenizer.decode(targets).encode()))


@pytest.mark.parametrize("rank", [None, 2])
def test_a_trained_carry_moves_slower_than_the_blocks(rank, run, tmp_path, monkeypatch):
    """AdamW's first update moves each weight by the rate."""
    model = lively("huginn", size=1, vocab_size=4096)
    model.companions = looplm.load(folder(TRAINED[0])).companions
    model.save(tmp_path / "start")
    moved = {}
    step = Learner.step

    def spy(self, *arguments):
        before = {name: value.detach().clone() for name, value in self.parameters.items()}
        metrics = step(self, *arguments)
        moved.update({name: (value - before[name]).abs().max().item() for name, value in self.parameters.items()})
        return metrics

    monkeypatch.setattr(Learner, "step", spy)
    run(tmp_path / "start", steps=1, lora=rank, optimizer="adamw", lr=0.01, depth="fixed", loops=2)
    weight = "update_up" if rank else "weight"
    assert moved[f"stages.1.carry.adapter.{weight}"] == pytest.approx(0.01 * CARRY_BOOST, rel=0.01)
    assert moved[f"stages.1.blocks.0.mixer.out.{weight}"] == pytest.approx(0.01, rel=0.01)


def test_a_run_goes_on_eagerly_where_it_cannot_compile(run, monkeypatch):
    def broken():
        raise OSError(30, "Read-only file system")

    want = (run(out="eager") / "model.safetensors").read_bytes()
    monkeypatch.setattr(compiling, "_compiled", broken)
    monkeypatch.setattr(compiling, "can_compile", lambda _: True)
    with pytest.warns(looplm.LooplmWarning, match="Read-only file system; training goes on without compiling"):
        assert (run(out="failing", compile=True) / "model.safetensors").read_bytes() == want

    monkeypatch.setattr(compiling, "can_compile", lambda _: False)
    monkeypatch.setattr("looplm.train.fitting._FLOPS_WORTH_COMPILING", {"cpu": 0})
    for asked in (True, None):
        with pytest.warns(looplm.LooplmWarning, match="needs a C.. compiler .* goes on without compiling"):
            assert (run(out=f"lacking {asked}", compile=asked) / "model.safetensors").read_bytes() == want


def test_a_later_stage_gives_no_validation_loss_on_what_an_earlier_one_learned(run, chats, book, tmp_path):
    stages = f"[[stages]]\ndata = '{chats}'\n[[stages]]\ndata = '{book}'\nvalidation = '{chats}'\n"
    (tmp_path / "a.toml").write_text(f"preset = 'ouro'\nsize = 1\n{stages}")
    with pytest.warns(looplm.LooplmWarning, match="an earlier stage trains on"):
        folder = run(tmp_path / "a.toml", data=None, steps=2, context=64)
    assert "validation" not in (folder / "log.jsonl").read_text()
