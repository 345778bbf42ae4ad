"""Whole runs, as a user makes them."""

import json
import math
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import TRAINED, folder, lively, random_ids
from tensorboardX.proto.event_pb2 import Event

import looplm
from looplm import LooplmError, LooplmWarning
from looplm.data import open_data
from looplm.train import lora
from looplm.train.recipe import read_recipe
from looplm.train.schedule import filled, scheduled
from looplm.train.settings import StageSettings

RECIPES = Path(__file__).parents[2] / "recipes"


def log(out):
    return [json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()]


def held_out_loss(out, data, loops=None):
    model = looplm.load(out)
    split = open_data(data, model.companions, 32).validation
    batch = split.rows(0, min(split.size, 128))
    with torch.no_grad():
        logits = model(batch.ids, loops, positions=batch.positions).logits
    return torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch.targets).item()


def test_the_command_trains_logs_plots_and_chats(book, tmp_path):
    def command(*words, **options):
        return subprocess.run(
            [sys.executable, "-m", "looplm", *words], cwd=tmp_path, text=True, capture_output=True, **options
        )

    done = command("train", "ouro", "--data", book, "--out", "run", "--steps", "3", "--size", "1", "--json")
    assert done.returncode == 0, done.stderr
    summary, last = json.loads(done.stdout), log(tmp_path / "run")[-1]
    assert summary["validation_loss"] == last["validation"]["loss"] and summary["sample"]
    assert "step 3/3: loss" in done.stderr and "tokens/s" in done.stderr and "left" in done.stderr
    assert [len(last[key]) for key in ("loop_losses", "state_norms", "exit_shares")] == [4, 4, 4]
    assert sum(last["exit_shares"]) == pytest.approx(1, abs=1e-4)
    assert (tmp_path / "run" / "loss.png").read_bytes().startswith(b"\x89PNG")
    (events,) = (tmp_path / "run" / "tensorboard").iterdir()
    rest, scalars = events.read_bytes(), {}
    while rest:
        size = int.from_bytes(rest[:8], "little")
        scalars |= {value.tag: value.simple_value for value in Event.FromString(rest[12 : 12 + size]).summary.value}
        rest = rest[16 + size :]
    assert scalars["validation_loop_losses/2"] == pytest.approx(last["validation"]["loop_losses"][1])
    assert looplm.LLM(tmp_path / "run").chat([{"role": "user", "content": "Hello"}], seed=0).token_ids


@pytest.mark.parametrize("name", looplm.TEXT_PRESETS)
def test_every_preset_learns_and_is_a_model(name, run, book):
    out = run(name, steps=12, dtype=None)
    entries = log(out)
    assert entries[-1]["validation"]["loss"] < entries[0]["loss"] - 1
    assert held_out_loss(out, book) == pytest.approx(entries[-1]["validation"]["loss"], abs=0.05)


def test_the_seed_decides_the_run(run):
    weights = [(run(out=str(n), seed=seed) / "model.safetensors").read_bytes() for n, seed in enumerate((None, 0, 1))]
    assert weights[0] == weights[1] != weights[2]


def test_random_depth_gains_from_loops_and_holds_beyond_them(run, book, tmp_path):
    (design := tmp_path / "core.toml").write_text('preset = "huginn"\nsize = 1\nshape = { core = 1 }')
    out = run(design, steps=80, batch=8, loops=4)
    assert len({entry["loops"] for entry in log(out)}) > 4
    one, trained, twice = (held_out_loss(out, book, loops) for loops in (1, 4, 8))
    assert trained < one and twice < 1.05 * trained


@pytest.mark.parametrize("name", ["ouro", "huginn", "tmlt", "universal", "lt2-hybrid"])
def test_bfloat16_at_64_loops_stays_finite_and_logs_each_norm(name, run, monkeypatch):
    monkeypatch.setattr("looplm.train.trainer.VALIDATION_TOKENS", 1)  # at this depth it would take most of the time
    settings = {"loops": 64, "depth": "fixed", "dtype": "bfloat16", "batch": 1, "context": 24}
    (entry,) = log(run(name, steps=1, data="task:parity:length=12", **settings))
    assert len(entry["state_norms"]) == 64
    assert all(math.isfinite(value) for value in [*entry["state_norms"], entry["loss"], entry["gradient_norm"]])


@pytest.mark.parametrize("rank", [None, 4])
def test_twenty_examples_fine_tune_a_checkpoint(rank, run, chats):
    start = folder(TRAINED[0])
    out = run(start, data=chats, steps=14, batch=1, context=64, lora=rank, lr=0.01 if rank else 0.002, dtype=None)
    before, after = looplm.load(start), looplm.load(out)
    assert before.state_dict().keys() == after.state_dict().keys()
    assert torch.equal(before.embedding, after.embedding) == bool(rank)
    answer = looplm.LLM(out).chat([{"role": "user", "content": "Who is 3?"}], temperature=0, max_tokens=12)
    assert (answer.text, answer.finish_reason) == ("A small green frog.", "stop")


@pytest.mark.parametrize("name", ["relaxed", "huginn", "loopie"])
def test_merging_lora_keeps_the_function(name):
    model, ids = lively(name, size=1), random_ids(2, 9)
    plain, before = lively(name, size=1), model(ids).logits
    lora.add_factors(model, 2, seed=0)
    assert torch.equal(model(ids).logits, before)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert sum(parameter.numel() for parameter in trained) == lora.factor_count(plain, 2)
    for parameter in trained:
        parameter.data += 0.05
    plain.assign(lambda name: lora.merged(model, name))
    torch.testing.assert_close(plain(ids).logits, model(ids).logits, atol=1e-3, rtol=1e-3)
    assert not torch.allclose(plain(ids).logits, before, atol=0.01)


@pytest.mark.parametrize(("name", "stages"), [("ouro", 6), ("loopie", 3)])
def test_the_shipped_recipes_run(name, stages, run):
    out = run(RECIPES / f"{name}.toml", size=1, steps=stages, batch=1)
    assert [entry["stage"] for entry in log(out)] == list(range(1, stages + 1))
    if name == "ouro":
        assert [entry["loops"] for entry in log(out)] == [8, 4, 4, 4, 4, 4]
        assert (looplm.load(out).spec.loops, looplm.load(out).spec.trained_loops) == (4, (1, 8))
        assert json.loads((out / "generation_config.json").read_text())["trained_context"] == 1024


def test_the_demo_is_its_recipes_model():
    recipe, demo = read_recipe(RECIPES / "demo.toml", {}), looplm.load("demo")
    assert recipe.spec() == demo.spec


def test_a_gate_stage_changes_the_gate_alone(run):
    start = run()
    before, after = (
        looplm.load(out).state_dict() for out in (start, run(start, "gate", objective="gate", weight_decay=0.1))
    )
    assert {name for name in before if not torch.equal(before[name], after[name])} == {
        "stages.0.halting.weight",
        "stages.0.halting.bias",
    }


def test_a_design_file_is_a_recipe(run, tmp_path):
    (design := tmp_path / "Design.TOML").write_bytes(b'\xef\xbb\xbfpreset = "plt"\r\nsize = 1\r\nvocab_size = 256\r\n')
    with pytest.warns(LooplmWarning, match="raised from 256 to the tokenizer's 261"):
        assert looplm.load(run(design)).spec.carry.kind == "shift"


def test_a_file_as_people_save_it_trains_like_the_clean_one(run, chats, tmp_path):
    clean = Path(chats).read_text().replace("green", "green\\u2028")
    (tmp_path / "a.jsonl").write_text(clean)
    (tmp_path / "B.JSONL").write_bytes(
        ("\ufeff" + clean.replace("\\u2028", "\u2028").replace("\n", "\r\n\r\n")).encode()
    )
    runs = [run(out=name[0], data=tmp_path / name, context=64) for name in ("a.jsonl", "B.JSONL")]
    assert len({(out / "model.safetensors").read_bytes() for out in runs}) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[train]\nstpes = 3", "unknown key 'stpes'; did you mean 'steps'"),
        ("[[stages]]\n[[stages]]\nwarmpu = 0.1", "stage 2: unknown key 'warmpu'; did you mean 'warmup'"),
        ('[train]\nobjective = { kind = "entropy", betta = 1 }', "did you mean 'beta'"),
        ("[[stage]]", "did you mean 'stages'"),
        ("lopos = 3", "did you mean 'loops'"),
        ("lr = 0.1", r"'lr' belongs under \[train\]"),
        ("[[stages]]\nseed = 1", "holds for the whole run"),
        ("[[stages]]\nbatch = 1", "--batch would do nothing"),
        ("[[stages]]\n" * 5, "too few for the recipe's 5 stages"),
        ("[train]\nlr = -1", "lr: Input should be greater than 0"),
        ("[train]\nlr = ", "cannot read"),
        ('[train]\nobjective = "gate"', "needs halting 'gate', and this model has 'fixed'"),
        ('preset = "loopie"\n[train]\nobjective = "per-loop"', "in sequence order"),
        ("[train]\nlora = 4", "a design has no weights"),
        ("[train]\nwarmup = 0.6\ndecay = 0.6", "more than the whole stage"),
        ("context = 16", "more than the model's 16"),
        ("size = 250", r"needs [\d.]+ GB of memory"),
    ],
)
def test_a_bad_recipe_is_refused_before_anything_is_written(text, message, run, tmp_path):
    (recipe := tmp_path / "recipe.toml").write_text(text)
    with pytest.raises(LooplmError, match=message):
        run(recipe)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("text", "message"), [("\n", "bad.jsonl"), ('{"text": "a"}\n{"text": ', r"bad.jsonl.*\b2\b")])
def test_bad_data_is_refused_before_anything_is_written(text, message, run, tmp_path):
    (tmp_path / "bad.jsonl").write_text(text)
    with pytest.raises(LooplmError, match=message):
        run(data=tmp_path / "bad.jsonl")
    assert not (tmp_path / "run").exists()


def schedule(**settings):
    spec, rest = looplm.spec.design("huginn"), {"context": 8, "lr": 1, "warmup": 0, "decay": 0, "weight_decay": 0}
    return scheduled(filled(StageSettings(**settings), spec, rest), spec)


def test_huginns_depths_have_the_published_moments():
    draw = schedule(loops=32).draw_depth
    depths = [draw(step, 0) for step in range(4000)]
    figures = statistics.mean(depths), statistics.median(depths), statistics.stdev(depths)
    assert figures == pytest.approx((33, 29, 18), abs=1)


def test_scheduled_depth_and_rate():
    ramp = {"steps": 8, "loops": 8, "depth": "fixed", "ramp": 0.5}
    assert [schedule(**ramp).draw_depth(step) for step in range(6)] == [2, 4, 6, 8, 8, 8]
    assert [schedule(**ramp, ramp_curve="sqrt").draw_depth(step) for step in range(6)] == [2, 3, 4, 8, 8, 8]
    rates = [schedule(steps=8, warmup=0.25, decay=0.5).rate(step) for step in range(8)]
    assert rates == [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25]
