"""The user's files in --out are never deleted or overwritten, and a run never reads its own files as data."""

import json
import shutil
import signal
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

import looplm
from looplm import LooplmError
from looplm.train import trainer
from looplm.train.logs import Logs

REAL_PLOT = Logs.plot
LOOK_ALIKES = [".tmp_notes", ".tmpAbC123", ".chapter.partial", ".loss.png.mine.partial", "notes.txt", "step-1/a.txt"]


def put(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


def lost(folder, names):
    return [name for name in names if not (folder / name).exists() or (folder / name).read_bytes() != b"mine"]


@pytest.fixture
def stopped(run, tmp_path, monkeypatch):
    """The folder of a run that was stopped after its first step."""
    write = Logs.write
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Logs, "write", lambda *arguments: (write(*arguments), signal.raise_signal(signal.SIGINT)))
        run()
    return tmp_path / "run"


def test_files_that_look_like_scratch_stay(run, tmp_path):
    names = [*LOOK_ALIKES, ".log.jsonl.0123abcd.partial"]
    put(tmp_path / "run", names)
    assert not lost(run(save_every=1), names)


@pytest.mark.parametrize(
    "name",
    ["log.jsonl", "loss.png", "tensorboard/events", "training/step-1/a", "tokenizer.json", ".save-staging/a"],
)
def test_a_file_in_the_way_is_named(name, run, tmp_path):
    put(tmp_path / "run", [name])
    with pytest.raises(LooplmError, match=f"{name.split('/')[0]}.* is not from a run"):
        run()
    assert not lost(tmp_path / "run", [name])


def test_a_lock_file_does_not_make_a_log_ours(run, tmp_path):
    put(tmp_path / "run", ["training/.lock", "log.jsonl"])
    with pytest.raises(LooplmError, match=r"log\.jsonl is not from a run"):
        run()


def test_what_is_added_between_sessions_stays(stopped, run, monkeypatch):
    backup = shutil.copytree(stopped / "training" / "step-1", stopped / "training" / "step-1-best")
    names = [*LOOK_ALIKES, "loss.png", "tensorboard/mine", "training/step-1/why.txt", "training/step-900/plan.txt"]
    put(stopped, names)
    edited = json.dumps(json.loads((stopped / "generation_config.json").read_text()) | {"temperature": 0.1})
    (stopped / "generation_config.json").write_text(edited)
    with (stopped / "log.jsonl").open("a") as log:
        log.write('\nmoved to the laptop\n{"step": 9, "stage": 1, "seconds": 1}\n{"step": 1')
    monkeypatch.setattr(Logs, "plot", REAL_PLOT)
    run()
    assert not lost(stopped, names)
    assert any(backup.iterdir())
    assert (stopped / "generation_config.json").read_text() == edited
    assert "\nmoved to the laptop\n" in (stopped / "log.jsonl").read_text()
    assert len((stopped / "log.jsonl").read_text().splitlines()) == 6
    assert [entry["step"] for entry in Logs(stopped).entries()] == [1, 2, 3, 4]


def test_a_state_that_cannot_be_written_leaves_the_model_of_the_last_save(stopped, run, monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    before = (stopped / "model.safetensors").read_bytes()
    monkeypatch.setattr("torch.distributed.checkpoint.save", full)
    with pytest.raises(LooplmError, match="the save of step 1 is intact"):
        run()
    assert (stopped / "model.safetensors").read_bytes() == before


def test_a_run_that_saves_while_another_prepares_is_left_alone(run, monkeypatch):
    prepare = trainer.prepare

    def overtaken(*arguments):
        prepared = prepare(*arguments)
        monkeypatch.setattr(trainer, "prepare", prepare)
        run(steps=1, seed=1)
        return prepared

    monkeypatch.setattr(trainer, "prepare", overtaken)
    with pytest.raises(LooplmError, match="another process"):
        run()


def test_start_is_never_the_out(run):
    out = run(steps=1)
    with pytest.raises(LooplmError, match="is the model to start from"):
        run(out / ".." / "run")
    assert looplm.load(out)


@pytest.fixture
def shelf(book, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("shelf/old").mkdir(parents=True)
    text = Path(book).read_text()
    Path("shelf/a.txt").write_text(text[:4000])
    Path("shelf/old/b.txt").write_text(text[4000:8000])


@pytest.mark.parametrize(
    ("out", "settings"),
    [
        ("shelf", {"data": "shelf"}),
        ("shelf/old", {"data": "shelf"}),
        ("shelf", {"data": "shelf/*.*"}),
        ("shelf/run", {"data": ["shelf/a.txt", "shelf/**/*.json*"]}),
        ("shelf/old", {"data": "shelf/a.txt", "validation": "shelf/old/../old"}),
        ("shelf/old", {"data": "shelf/a.txt", "mix": {"shelf/old": 0.5}}),
    ],
)
def test_an_out_among_the_data_is_refused_at_once(out, settings, shelf, run):
    with pytest.raises(LooplmError, match="--out"):
        run(out=out, **settings)
    assert not Path(out, "training").exists()


@pytest.mark.parametrize(("out", "data"), [("shelf/run", "shelf"), (".", "shelf"), ("shelf", "shelf/**/*.txt")])
def test_an_out_beside_the_data_resumes(out, data, shelf, run, capsys):
    run(out=out, data=data, steps=1)
    run(out=out, data=data, steps=1)
    assert "This run has finished" in capsys.readouterr().err


def test_weights_and_biases_is_told_where_the_events_are(run, monkeypatch):
    """`wandb.init(sync_tensorboard=True)` replaces this class, and follows each folder that it is given."""
    writer = Mock()
    monkeypatch.setitem(sys.modules, "wandb", Mock())
    monkeypatch.setattr("tensorboardX.writer.EventFileWriter", writer)
    out = run(steps=1)
    writer.assert_called_once_with(str(out / "tensorboard"))
