"""Each evidence run works at a toy size, and the full-size recipes describe the published models."""

import json
import math
import random
import re
import tomllib
from pathlib import Path

import pytest

from evidence.__main__ import NAMES, RECIPES, main
from evidence.report import Panel
from looplm.checkpoint.model import Model
from looplm.checkpoint.translation import read_spec
from looplm.plan.report import Job, report
from looplm.train.recipe import read_recipe
from looplm.train.schedule import filled, scheduled

ROOT = Path(__file__).parents[2]
SMALLER = {
    "compile": "false",
    "seeds": 1,
    "problems": 4,
    "windows": 2,
    "rounds": 1,
    "distances": [1, 12],
    "test_loops": [1, 16],
}


@pytest.fixture(autouse=True)
def little_around_the_steps(monkeypatch):
    """A run of two steps would spend its time on the trainer's plot and validation."""
    monkeypatch.setattr("looplm.train.logs.Logs.plot", lambda self: None)
    monkeypatch.setattr("looplm.data.rows._TASK_VALIDATION_TOKENS", 1)
    monkeypatch.setattr("looplm.train.trainer.VALIDATION_TOKENS", 1)


@pytest.fixture
def toy(tmp_path, capsys):
    (books := tmp_path / "books").mkdir()
    words = random.Random(0).choices(["loop", "gate", "state", "again", "and", "the", "deep"], k=900)
    (books / "long.txt").write_text(" ".join(words[:700]))
    (books / "short.txt").write_text(" ".join(words[700:]))

    def run(name, *more):
        text = re.sub(r"loops = \[1, .*", "loops = [1, 2]", (RECIPES / f"{name}.toml").read_text())
        for key, value in SMALLER.items():
            text = re.sub(rf"^{key} = .*", f"{key} = {value}", text, flags=re.M)
        (recipe := tmp_path / "toy.toml").write_text(text)
        places = ["--recipe", str(recipe), "--data", str(books), "--out", str(tmp_path / "out")]
        main([name, *places, "--scale", "0.002", "--json", *more])
        return json.loads(capsys.readouterr().out)["rows"]

    return run


@pytest.mark.parametrize("name", NAMES)
def test_a_run_measures_every_variant(name, toy, tmp_path):
    rows = toy(name)
    assert rows == json.loads((tmp_path / "out" / f"{name}.json").read_text())["rows"]
    assert (tmp_path / "out" / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    for variant in tomllib.loads((RECIPES / f"{name}.toml").read_text())["variants"]:
        assert any(variant in row["variant"] for row in rows)
    assert all(0 <= row["accuracy"] <= 1 if "accuracy" in row else 0 < row["loss"] < math.inf for row in rows)
    figures = [row["loss"] for row in rows if "loss" in row and row.get("at") is None]
    assert len(set(figures)) == len(figures)  # no variant is another under a new name


def test_the_same_command_adds_seeds_and_another_is_refused(toy, tmp_path):
    first = toy("random-depth")
    both = toy("random-depth", "--seeds", "2")
    assert both[: len(first)] == first  # with the same times, so nothing ran again
    assert {row["loss"] for row in both[len(first) :]}.isdisjoint(row["loss"] for row in first)
    with pytest.raises(SystemExit, match="holds a different run"):
        toy("random-depth", "--scale", "0.003")
    with pytest.raises(SystemExit, match="is never overwritten"):
        toy("gates")
    assert json.loads((tmp_path / "out" / "random-depth.json").read_text())["rows"] == both


def test_a_text_run_needs_a_file_to_hold_out(tmp_path):
    (tmp_path / "one.txt").write_text("only one")
    with pytest.raises(SystemExit, match="two text files or more"):
        main(["gates", "--data", str(tmp_path / "one.txt"), "--out", str(tmp_path / "out")])


def test_a_point_gathers_its_seeds():
    rows = [
        {"variant": "v", "panel": panel, "at": at, "seed": seed} for panel in "ab" for seed in (0, 1) for at in (1, 2)
    ]
    assert Panel("a", "loss").lines(rows) == {"v": [[rows[0], rows[2]], [rows[1], rows[3]]]}


@pytest.mark.parametrize(
    ("name", "released", "applications", "tokens"),
    [
        ("ouro-1.4b", "Ouro-1.4B", 96, 7.72e12),
        ("huginn-0125", "huginn-0125", 132, 8e11),
        ("loopie-6b", None, 36, 4.2e12),
    ],
)
def test_a_full_size_recipe_is_the_published_model(name, released, applications, tokens):
    recipe = read_recipe(ROOT / "recipes" / "full" / f"{name}.toml", {"data": "corpus/"})
    spec = recipe.spec()
    planned, weights = report(spec, Job(context=4096, memory=1 << 40)), list(Model(spec).parameters())
    assert all(weight.is_meta for weight in weights)
    assert planned["parameters"] == sum(weight.numel() for weight in weights)
    assert planned["block_applications"] == applications
    if released:
        theirs = read_spec(str(ROOT / "tests" / "fixtures" / "released-configs" / released))
        aside = {"trained_loops": True, "carry": {"state_std"}}  # the default, and the same number written out
        assert spec.model_dump(exclude=aside) == theirs.model_dump(exclude=aside)
        assert spec.state_std == pytest.approx(theirs.state_std)
    defaults = {"warmup": 0, "decay": 0, "weight_decay": 0}
    stages = [scheduled(filled(stage, spec, defaults), spec) for stage in recipe.stages]
    assert max(stage.context for stage in stages) == spec.context
    assert sum(stage.steps * stage.batch * stage.context for stage in stages) == pytest.approx(tokens, rel=1e-3)
