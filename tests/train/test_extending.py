"""A run given as START goes on to new rows, by the same method."""

import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FIXTURES

from looplm import LooplmWarning
from looplm.train import Learner
from looplm.train.logs import Logs
from looplm.train.record import read_record, stage_settings
from looplm.train.rows import next_span

OPEN = {"batch": None, "context": None}  # the `run` fixture would set them


@pytest.fixture
def trained_on(monkeypatch):
    """The rows of every update, in order."""
    rows = []
    step = Learner.step

    def spy(self, objective, batches, *arguments):
        rows.extend(tuple(row) for _, batch in batches for row in batch.ids.tolist())
        return step(self, objective, batches, *arguments)

    monkeypatch.setattr(Learner, "step", spy)
    return rows


def ran_by(out):
    record = read_record(out)
    return stage_settings(record, 1) | {key: record["identity"][key] for key in ("seed", "lora", "optimizer")}


def test_extensions_read_the_rows_of_one_long_run(run, trained_on, book, tmp_path):
    run(out="long", steps=8, seed=5)
    want = trained_on.copy()
    trained_on.clear()
    first = run(out="first", steps=2, seed=5)
    copied_book = shutil.copy(book, tmp_path / "elsewhere.txt")
    second = run(shutil.copytree(first, tmp_path / "copy"), "second", steps=2, data=copied_book, **OPEN)
    third = run(second, "third", steps=2, lora=2, **OPEN)
    shutil.rmtree(third / "training" / "step-2")
    run(third, "fourth", steps=2, **OPEN)
    assert trained_on == want


def test_an_extension_of_a_stopped_run_goes_on_from_its_save(run, trained_on, tmp_path, monkeypatch):
    run(out="long")
    want = trained_on.copy()
    trained_on.clear()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("looplm.train.logs.Logs.write", lambda *_: signal.raise_signal(signal.SIGINT))
        run(out="stopped")
    run(tmp_path / "stopped", "more", steps=3)
    assert trained_on == want


def test_an_extension_resumes_without_the_record_that_it_started_from(run, monkeypatch):
    first = run(out="first", objective="per-loop", seed=3)
    plain = run(first, "plain", **OPEN)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("looplm.train.logs.Logs.write", lambda *_: signal.raise_signal(signal.SIGINT))
        run(first, "stopped", **OPEN)
    shutil.rmtree(first / "training")
    resumed = run(first, "stopped", **OPEN)
    assert (resumed / "model.safetensors").read_bytes() == (plain / "model.safetensors").read_bytes()


def test_an_extension_of_a_run_of_format_1_goes_on_from_its_save(run, tmp_path):
    old = shutil.copytree(FIXTURES / "training-state-1", tmp_path / "old")
    more = run(old / "run", data=old / "text.txt", steps=1, **OPEN)
    (span,) = read_record(more)["stage_rows"]
    assert (span["first"], span["count"], span["context"]) == (3 * 2, 2, 16)


@pytest.mark.parametrize("change", [{"mix": {"task:parity:length=12": 0.1}}, {"overlong": "drop"}])
def test_the_same_book_read_in_another_way_does_not_start_over(change, run, trained_on):
    first = run(out="first")
    before = set(trained_on)
    trained_on.clear()
    run(first, "more", **change)
    assert sum(row in before for row in trained_on) < 4


def test_a_stage_that_adds_a_source_does_not_start_over(run, tmp_path):
    recipe = tmp_path / "stages.toml"
    recipe.write_text('size = 1\n[[stages]]\n[[stages]]\nmix = { "task:parity:length=12" = 0.001 }\n[[stages]]')
    spans = read_record(run(recipe, steps=3))["stage_rows"]
    assert [(span["order"] == 0, span["first"]) for span in spans] == [(True, 0), (False, 0), (True, 4)]


def test_an_extension_keeps_the_settings_that_it_leaves_open(run, chats, capsys):
    method = {"objective": "per-loop", "depth": "poisson", "loops": 3, "max_loops": 5, "backprop_loops": 5}
    others = {"lr": 0.002, "optimizer": "adamw", "clip": 0.5, "seed": 7, "batch": 3, "context": 64}
    first = run(out="first", validation=Path(chats), **method, **others)
    second = run(first, "second", **OPEN)
    assert "objective per-loop" in capsys.readouterr().err.split("From the run in")[1]
    third = run(second, "third", **OPEN)
    assert ran_by(first) == ran_by(second) == ran_by(third)
    depths = [[entry["loops"] for entry in Logs(out).entries()] for out in (first, second)]
    assert depths[0] != depths[1]
    changed = ran_by(run(first, "changed", objective="final", depth="fixed", **OPEN))
    assert (changed["objective"]["kind"], changed["depth"], changed["batch"]) == ("final", "fixed", 3)


def test_other_data_keeps_the_objective_and_the_depth_alone(run, chats):
    first = run(out="first", objective="per-loop", depth="poisson", lr=0.02, seed=7)
    tuned = run(first, "tuned", data=chats, context=64)
    got = ran_by(tuned)
    assert (got["objective"]["kind"], got["depth"], got["lr"], got["seed"]) == ("per-loop", "poisson", 0.1 / 64, 0)
    assert read_record(tuned)["stage_rows"][0]["first"] == 0


def test_lora_is_kept_until_it_is_turned_off(run):
    adapted = run(run(out="base"), "adapted", lora=2, lr=0.003)
    kept = ran_by(run(adapted, "kept"))
    off = ran_by(run(adapted, "off", lora=0))
    assert (kept["lora"], kept["optimizer"], kept["lr"]) == (2, "adamw", 0.003)
    assert (off["lora"], off["optimizer"], off["lr"]) == (None, "muon", 0.1 / 64)


def test_a_closing_gate_stage_is_not_the_method(run, tmp_path):
    recipe = tmp_path / "stages.toml"
    recipe.write_text('preset = "ouro"\nsize = 1\n[[stages]]\nobjective = "per-loop"\n[[stages]]\nobjective = "gate"')
    more = run(run(recipe, "first"), "more")
    assert ran_by(more)["objective"]["kind"] == "per-loop"
    assert read_record(more)["stage_rows"][0]["first"] == 16


def test_a_model_with_a_damaged_record_still_trains(run):
    first = run(out="first", steps=1)
    (first / "training" / "run.json").write_text('{"format_version": 1, "identity": 3}')
    with pytest.warns(LooplmWarning, match="is damaged"):
        run(first, "more", steps=1)


def problems(context):
    """Stands for a corpus of generated problems, which are numbered from `context` times their row."""
    rows = SimpleNamespace(context=context, size=None)
    return SimpleNamespace(fingerprint="task", sources=("task",), train=rows, head=None)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(2, 512), st.integers(1, 100)), min_size=2, max_size=6))
def test_no_generated_problem_comes_twice_whatever_the_contexts(stages):
    spans = []
    reached = 0
    for context, count in stages:
        spans.append(next_span(spans, problems(context), 0, count))
        assert spans[-1]["first"] * context >= reached
        reached = (spans[-1]["first"] + count) * context
