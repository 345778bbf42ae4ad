"""Nothing is lost: not to a kill, a full disk, a bad rate, or another run."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import filelock
import pytest
import torch
from support import FIXTURES, folder
from training_runs import before_step, ctrl_c, result

import looplm
from looplm import LooplmError
from looplm.train import train


def saves(out):
    return sorted(each.name for each in (out / "training").glob("*step-*"))


def test_a_kill_resumes_to_the_same_bits(run, book, tmp_path):
    settings = {"data": book, "steps": 20, "batch": 4, "context": 32, "size": 1, "save-every": 1, "dtype": "float32"}
    words = [str(word) for key, value in settings.items() for word in (f"--{key}", value)]
    command = [sys.executable, "-m", "looplm", "train", "huginn", "--out", tmp_path / "run", *words]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, env=os.environ | {"OMP_NUM_THREADS": "1"}) as process:
        while process.poll() is None and not any((tmp_path / "run" / "training").glob("step-[3-9]")):
            time.sleep(0.001)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert result(run("huginn", steps=20)) == result(run("huginn", "plain", steps=20))


def test_the_folder_resumes_as_it_stands_at_every_change_to_it(run, tmp_path, monkeypatch):
    """A copy taken just before a rename or a removal is what a kill at that moment leaves."""
    copies = []

    def copying(function):
        def spy(*arguments, **options):
            if str(tmp_path / "run") in str(arguments[0]):
                copies.append(shutil.copytree(tmp_path / "run", tmp_path / f"copy{len(copies)}"))
            return function(*arguments, **options)

        return spy

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "rmdir"):
            patch.setattr(os, name, copying(getattr(os, name)))
        want = result(run(steps=2, save_every=1))
    assert len(copies) > 10
    for copy in copies:
        assert result(run(out=copy.name, steps=2)) == want
        assert saves(copy) == ["step-2"] and not list(copy.glob(".*"))


@pytest.mark.parametrize("settings", [{"start": "loopie"}, {"start": folder("trained-ouro"), "lora": 2, "dtype": None}])
def test_ctrl_c_saves(settings, run, tmp_path, monkeypatch):
    calls = before_step(monkeypatch, 2, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        run(**settings)
    assert saves(tmp_path / "run") == ["step-2"]
    resumed = result(run(**settings))
    assert len(calls) == 4
    assert result(run(**settings)) == resumed and len(calls) == 4
    assert result(run(out="plain", **settings)) == resumed


@pytest.mark.parametrize("room", [100, 100_000, 500_000], ids=["for nothing", "for the log", "for the model"])
def test_a_full_disk_leaves_the_last_save(room, run, tmp_path, monkeypatch):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    before_step(monkeypatch, 3, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1])))
    try:
        with pytest.raises(LooplmError, match=r"cannot (save|write) to .*too large.*step 2 is intact"):
            run(save_every=2, quiet=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saves(tmp_path / "run") == ["step-2"] and looplm.load(tmp_path / "run")
    assert result(run()) == result(run(out="plain"))


def test_a_loss_that_is_not_finite_leaves_the_last_save(run, tmp_path, monkeypatch):
    before_step(monkeypatch, 3, lambda learner: learner.model.embedding.data.fill_(torch.nan))
    with pytest.raises(LooplmError, match=r"not finite at step 3 .* the save of step 2 is intact"):
        run(save_every=1)
    assert all(parameter.isfinite().all() for parameter in looplm.load(tmp_path / "run").parameters())


def test_an_update_that_ruins_the_model_is_not_saved(run, tmp_path):
    with pytest.raises(LooplmError, match=r"not finite at step 1 .* nothing was saved"):
        run("vanilla", lr=1e30, save_every=1)
    run("vanilla")  # so the folder is free for a better rate


def test_another_run_is_refused_by_name(run, chats, tmp_path):
    out = run(lr=0.01)
    before = result(out)
    for settings, message in [
        ({"steps": 5}, "steps was 4 and is now 5"),
        ({"lr": None}, "lr was 0.01"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"data": chats, "context": None}, "other data"),
        ({"start": "nanbeige"}, "model.halting.kind was gate and is now fixed"),
    ]:
        with pytest.raises(LooplmError, match=f"holds a different run .*{message}"):
            run(**({"lr": 0.01} | settings))
    assert result(out) == before


def test_a_folder_that_is_not_ours_is_left_alone(run, tmp_path):
    looplm.build("plt", size=1).save(tmp_path / "model")
    (tmp_path / "file").touch()
    for out, message in [("model", "not from a run"), ("file", "is a file"), ("file/run", "cannot write")]:
        with pytest.raises(LooplmError, match=message):
            run(out=out)
    assert looplm.load(tmp_path / "model").spec.carry.kind == "shift"


def test_two_trainers_do_not_share_a_folder(run, tmp_path):
    with (
        filelock.FileLock(tmp_path / "run" / "training" / ".lock"),
        pytest.raises(LooplmError, match="another process"),
    ):
        run()


def test_a_damaged_or_newer_state_is_named(run):
    out = run()
    next((out / "training" / "step-4").iterdir()).write_bytes(b"half")
    with pytest.raises(LooplmError, match=r"cannot resume from .*step-4"):
        run()
    (out / "training" / "run.json").write_text('{"format_version": 2}')
    with pytest.raises(LooplmError, match="has format 2, and this looplm reads 1"):
        run()


def test_a_state_of_format_1_resumes(tmp_path, monkeypatch):
    """Every release must finish this run as the one that began it would have. Never make the fixture again."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "training-state-1", tmp_path / "old"))
    calls = before_step(monkeypatch, 0, None)
    train("recipe.toml", "run", sample=False)
    losses = [loss for _, loss in result(Path("run"))[1]]
    assert len(calls) == 3 and losses == pytest.approx(json.loads(Path("losses.json").read_text()), abs=1e-3)


def as_of_0_2_1(out, **identity):
    """Leaves a record with only the keys that the release wrote."""
    path = out / "training" / "run.json"
    record = json.loads(path.read_text())
    old = {"format_version": 1, "identity": record["identity"] | identity, "defaults": record["defaults"]}
    path.write_text(json.dumps(old))


def test_an_old_run_goes_on_where_its_data_now_gives_more_tokens(run, book, tmp_path, monkeypatch):
    """The old release left out a `system` column, so it saw the rows that `plain` has."""
    plain = [{"question": f"Who is {n}?", "answer": "A frog."} for n in range(8)]
    data = tmp_path / "chats.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in plain))
    before_step(monkeypatch, 2, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        run(data=data)
    data.write_text("".join(json.dumps(row | {"system": "Be brief. " * 8}) + "\n" for row in plain))
    with pytest.raises(LooplmError, match="needs a context of"):
        run(data=data)
    as_of_0_2_1(tmp_path / "run")
    with pytest.raises(LooplmError, match="other data"):
        run(data=book)
    with pytest.warns(looplm.LooplmWarning, match="an older looplm began this run"):
        assert len(result(run(data=data))[1]) == 4


def test_an_old_run_keeps_the_depth_that_its_model_was_built_for(run, tmp_path, monkeypatch):
    """The old release built the model for the preset's depth, whatever `[train]` said."""
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('preset = "ouro"\nsize = 1\n[train]\nloops = 3')
    before_step(monkeypatch, 2, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        run(recipe)
    as_of_0_2_1(tmp_path / "run", **{"model.loops": 4, "model.trained_loops": [1, 4]})
    with pytest.raises(LooplmError, match="loops was 3 and is now 2"):
        run(recipe, loops=2)
    assert result(run(recipe)) == result(run(recipe, "plain"))
