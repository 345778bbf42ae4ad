"""The evidence recipes describe the runs that were reported, and the full-size recipes the published models."""

import json
from pathlib import Path

import pytest
from support import folder

from evidence.no_skipping import without_skipping
from looplm.checkpoint.model import Model
from looplm.checkpoint.translation import read_spec
from looplm.evaluate import Loss, grid, sweep
from looplm.experiments import compare, run_experiment
from looplm.experiments.variants import read_experiment
from looplm.plan import parameters
from looplm.plan.report import Job, report
from looplm.train.recipe import read_recipe
from looplm.train.schedule import filled, scheduled

ROOT = Path(__file__).parents[2]
CLAIMS = ["serial-depth", "random-depth", "gates", "design-choices", "reach", "equal-time"]


def planned_runs(recipe):
    """The parameters and the tokens of each variant that is evaluated, with those of the variant that it follows."""
    options = {"data": "books/", "validation": "alice.txt"} if "--data books/" in recipe.read_text() else {}
    specs = {}
    tokens = {}
    for variant in read_experiment(recipe, options, None).variants:
        spec = specs[variant.name] = specs.get(variant.after) or variant.recipe.spec()
        (given,) = variant.recipe.stages
        stage = scheduled(filled(given, spec, {"warmup": 0, "decay": 0, "weight_decay": 0}), spec)
        tokens[variant.name] = None if stage.minutes else stage.steps * stage.batch * stage.context
        if variant.after and variant.after.startswith("half"):
            tokens[variant.name] += tokens[variant.after]
        if variant.evaluations and not variant.conversion:
            yield parameters(spec).total, tokens[variant.name]


@pytest.mark.parametrize("claim", CLAIMS)
def test_the_recipes_have_the_sizes_of_the_reported_runs(claim):
    rows = json.loads((ROOT / "docs" / "results" / f"{claim}.json").read_text())["rows"]
    reported = {(row["parameters"], None if claim == "equal-time" else row["training_tokens"]) for row in rows}
    assert {run for recipe in ROOT.glob(f"evidence/{claim}*.toml") for run in planned_runs(recipe)} == reported


def test_a_recipe_trains_a_gate_after_its_model_and_evaluates_both(tmp_path, monkeypatch):
    monkeypatch.setattr("looplm.train.logs.Logs.plot", lambda self: None)
    monkeypatch.setattr("looplm.data.rows._TASK_VALIDATION_TOKENS", 1)
    monkeypatch.setattr("looplm.train.trainer.VALIDATION_TOKENS", 1)
    recipe = tmp_path / "gates.toml"
    recipe.write_text((ROOT / "evidence" / "gates-sudoku.toml").read_text().replace("limit = 200", "limit = 2"))
    run_experiment(recipe, tmp_path / "out", seeds=1, variants=["stage II"], steps=1, batch=2, compile=False)
    first, second = compare(tmp_path / "out").report()["runs"]
    assert [result["mean_depth"] for result in first["eval"][:4]] == [1, 2, 3, 4]
    assert second["flops"] == pytest.approx(first["flops"] / 3)  # only the gate learns, so there is no backward pass
    depths = [result["mean_depth"] for result in second["eval"]]
    assert depths == sorted(depths) and depths[0] < depths[-1]


def test_a_gate_read_without_skipping_spans_the_first_loop_to_the_last():
    model = str(folder("trained-ouro"))
    benchmark = Loss(str(ROOT / "LICENSE"), 16, 2)
    first, last = sweep(benchmark, grid(model, loops=[1, 4], device="cpu"))
    never, always = without_skipping(benchmark, model, [0, 1.1])
    assert never == pytest.approx((first["loss"], 1)) and always == pytest.approx((last["loss"], 4))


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
