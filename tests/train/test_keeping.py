"""The best model and the last few are kept, and nothing of the user's is lost to them."""

import json
import os
import shutil

import pytest
from training_runs import before_step, ctrl_c

import looplm
from looplm import LooplmError

KEEPING = {"save_every": 1, "eval_every": 1, "keep_best": True, "keep_last": 2}


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def kept(out):
    return sorted(path.name for path in (out / "saves").iterdir())


def test_the_best_is_the_model_of_the_lowest_validation_loss(run, tmp_path, monkeypatch):
    before_step(monkeypatch, 3, lambda learner: learner.model.embedding.data.normal_(0, 3))
    out = run(eval_every=1, save_every=1, keep_best=True, keep_last=3)
    losses = [json.loads(line)["validation"]["loss"] for line in (out / "log.jsonl").read_text().splitlines()]
    note = json.loads((out / "best" / "save.json").read_text())
    assert (note["step"], note["loss"]) == (2, min(losses)) == (1 + losses.index(min(losses)), losses[1])
    assert kept(out) == ["step-2", "step-3", "step-4"]
    assert weights(out / "best") == weights(out / "saves" / "step-2") != weights(out)
    assert weights(out / "saves" / "step-4") == weights(out)
    assert looplm.load(out / "best").companions == looplm.load(out).companions


def test_a_kept_model_can_be_trained_for_longer(run):
    out = run(steps=1, objective="per-loop", keep_best=True)
    record = json.loads((run(out / "best", "longer", steps=1) / "training" / "run.json").read_text())
    assert record["identity"]["stage 1.objective.kind"] == "per-loop" and record["stage_rows"][0]["first"] == 4


def test_a_save_that_the_user_has_touched_stays(run, tmp_path, monkeypatch):
    saves = tmp_path / "run" / "saves"
    (saves / "step-1").mkdir(parents=True)
    (saves / "step-1" / "mine.txt").write_text("from before the run")
    before_step(monkeypatch, 3, lambda _: (saves / "step-2" / "notes.txt").write_text("good one"))
    before_step(monkeypatch, 4, lambda _: (saves / "step-3" / "generation_config.json").write_text("{}"))
    out = run(steps=5, save_every=1, keep_last=1)
    assert kept(out) == ["step-1", "step-2", "step-3", "step-5"]
    assert os.listdir(saves / "step-1") == ["mine.txt"] and looplm.load(saves / "step-2")


def test_stopping_and_resuming_without_the_option_remove_nothing(run, tmp_path, monkeypatch):
    before_step(monkeypatch, 3, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        run(save_every=2, keep_last=1)
    assert kept(run(save_every=1)) == ["step-2"]


def test_what_cannot_be_kept_is_refused_before_a_step(run, tmp_path, monkeypatch):
    calls = before_step(monkeypatch, 0, None)
    looplm.build("plt", size=1).save(tmp_path / "run" / "best")
    with pytest.raises(LooplmError, match="best is not from this run"):
        run(keep_best=True)
    (tmp_path / "few.jsonl").write_text('{"question": "Who?", "answer": "A frog."}\n')
    with pytest.raises(LooplmError, match="chooses by validation, and this run has none"):
        run(out="other", data=tmp_path / "few.jsonl", keep_best=True)
    assert not calls and looplm.load(tmp_path / "run" / "best").spec.carry.kind == "shift"


def test_a_kill_while_a_model_is_kept_changes_nothing(run, tmp_path, monkeypatch):
    """A copy taken just before a rename is what a kill at that moment leaves."""
    copies = []
    rename = os.rename

    def spy(old, new):
        if "best" in str(new).removeprefix(str(tmp_path)) or "saves" in str(new):
            copies.append(shutil.copytree(tmp_path / "run", tmp_path / f"copy{len(copies)}"))
        rename(old, new)

    settings = KEEPING | {"steps": 2, "keep_last": 1}
    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", spy)
        out = run(**settings)
    assert len(copies) > 5
    for copy in copies[1::2] + copies[-1:]:
        run(out=copy.name, **settings)
        assert kept(copy) == ["step-2"] and not list(copy.glob(".*"))
        assert weights(copy / "best") == weights(out / "best")
        assert weights(copy / "saves" / "step-2") == weights(out)
