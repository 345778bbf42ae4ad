"""A budget in any unit is a number of steps, and a run that goes by the clock resumes like any other."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FIXTURES
from torch.utils.flop_counter import FlopCounterMode
from training_runs import before_step, ctrl_c, result
from transformers.optimization import get_cosine_with_min_lr_schedule_with_warmup

import looplm
from looplm import LooplmError
from looplm.data import open_data
from looplm.spec import design
from looplm.train import Learner, train
from looplm.train.budget import Clock, budget_steps, step_flops
from looplm.train.ranks import Ranks
from looplm.train.recipe import read_recipe
from looplm.train.schedule import filled, rate_share, scheduled
from looplm.train.settings import StageSettings


def entries(out):
    return [json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()]


def planned(spec, **fields):
    stage = filled(StageSettings(**fields), spec, {"context": 32, "batch": 4, "lr": 1, "warmup": 0, "decay": 0})
    return stage, scheduled(stage, spec)


def test_tokens_and_epochs_give_the_run_of_as_many_steps(run, book):
    want = run(out="steps", steps=3)
    assert result(run(out="tokens", steps=None, tokens="0.4k")) == result(want)  # 3.1 steps of 128
    rows = open_data(book, looplm.load(want).companions, 32).train.size
    assert result(run(out="epochs", steps=None, epochs=12 / rows)) == result(want)
    with pytest.raises(LooplmError, match=r"tokens was 400.0 and is now 800"):
        run(out="tokens", steps=None, tokens=800)


@pytest.mark.parametrize("fields", [{"objective": "final"}, {"objective": "per-loop"}, {"backprop_loops": 1}])
def test_a_steps_flops_are_those_that_pytorch_counts(fields, run, tmp_path, monkeypatch):
    """To within attention's own products, which PyTorch does not count on a CPU."""
    (tmp_path / "a.toml").write_text("size = 1\nloops = 3\ncarry = 'input'")
    counter = FlopCounterMode(display=False)
    step = Learner.step

    def counted(*arguments):
        with counter:
            return step(*arguments)

    monkeypatch.setattr(Learner, "step", counted)
    spec = looplm.load(run(tmp_path / "a.toml", steps=1, optimizer="adamw", context=8, **fields)).spec
    _, schedule = planned(spec, context=8, **fields)
    assert step_flops(spec, schedule, 3) == pytest.approx(counter.get_total_flops(), rel=0.02)


def test_flops_allow_for_a_depth_that_is_random_and_grows():
    spec = design("huginn", size=1)
    stage, schedule = planned(spec, flops=5e12, ramp=0.5)
    _, schedule = planned(spec, steps=budget_steps(stage, schedule, spec, None), ramp=0.5)
    depths = [schedule.draw_depth(step, 7) for step in range(schedule.steps)]
    spent = sum(depths.count(depth) * step_flops(spec, schedule, depth) for depth in set(depths))
    assert schedule.steps > 1000 and spent == pytest.approx(5e12, rel=0.03)


def test_a_budget_replaces_one_in_another_unit_and_the_stages_share_an_option(tmp_path):
    def budgets(text, **options):
        (tmp_path / "a.toml").write_text(text)
        return [stage.budget for stage in read_recipe(tmp_path / "a.toml", {"data": "x"} | options).stages]

    mixed = "[train]\ntokens = '2.5B'\n[[stages]]\n[[stages]]\nsteps = 5"
    assert budgets(mixed) == [("tokens", 2.5e9), ("steps", 5)]
    assert budgets("[[stages]]\nsteps = 30\n[[stages]]\nsteps = 10", minutes=8) == [("minutes", 6), ("minutes", 2)]
    assert budgets("[[stages]]\nepochs = 0.5\n[[stages]]\nepochs = 1", steps=9) == [("steps", 3), ("steps", 6)]
    assert budgets("[train]\nsteps = 7", tokens="1,000,000") == [("tokens", 1e6)]
    with pytest.raises(
        LooplmError, match="--flops cannot be shared among stages whose budgets are in tokens and steps"
    ):
        budgets(mixed, flops=1e15)


@pytest.mark.parametrize(
    ("budget", "message"),
    [
        ({"steps": 4, "tokens": 100}, "one budget, and not both steps and tokens"),
        ({"tokens": "1,5"}, "tokens: .*valid number"),
        ({"minutes": 0}, "minutes: .*greater than 0"),
        ({"flops": float("inf")}, "flops: .*finite"),
        ({"tokens": 10}, "less than one step, which takes 128"),
        ({"tokens": 1e30}, "more than 1,000,000,000 steps"),
        ({"epochs": 1, "data": "task:addition"}, "has no epochs"),
    ],
)
def test_a_budget_that_makes_no_run_is_refused(budget, message, run, tmp_path):
    with pytest.raises(LooplmError, match=message):
        run(**{"steps": None} | budget)
    assert not (tmp_path / "run").exists()


@pytest.fixture
def seconds_a_loop(monkeypatch):
    """A step takes ten seconds for each loop."""
    now = [0.0]
    step = Learner.step

    def slow(self, objective, *arguments):
        now[0] += 10 * objective.how.loops
        return step(self, objective, *arguments)

    monkeypatch.setattr(Learner, "step", slow)
    monkeypatch.setattr("looplm.train.trainer.time", SimpleNamespace(perf_counter=lambda: now[0], time=lambda: 0.0))


def test_minutes_end_on_time_and_resume_to_the_same_bits(run, seconds_a_loop, tmp_path, monkeypatch):
    stages = "[[stages]]\nloops = 1\nminutes = 1\n[[stages]]\nloops = 2\nminutes = 2\n[[stages]]\nsteps = 1"
    (tmp_path / "a.toml").write_text(f"size = 1\n[train]\ncompile = false\nschedule = 'cosine'\n{stages}")
    whole = run(tmp_path / "a.toml", "whole", steps=None)
    log = entries(whole)
    assert [sum(entry["seconds"] for entry in log if entry["stage"] == stage) for stage in (1, 2)] == [60, 120]
    assert log[11]["lr"] < 0.1 * log[2]["lr"] and "validation" in log[11]
    spans = json.loads((whole / "training" / "run.json").read_text())["stage_rows"]
    assert [(span["first"], span["count"]) for span in spans] == [(0, 24), (24, 24), (48, 4)]

    for steps_until_stopped in (4, 5):  # in each of the two stages
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            before_step(patch, steps_until_stopped, ctrl_c)
            run(tmp_path / "a.toml", steps=None)
    assert result(run(tmp_path / "a.toml", steps=None)) == result(whole)
    assert result(run(tmp_path / "a.toml", steps=None)) == result(whole)  # and it stays finished


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.floats(0.5, 3), min_size=1, max_size=20), st.floats(0, 500))
def test_the_clock_spends_its_minutes_whatever_compiling_takes(pattern, compiling):
    clock = Clock([SimpleNamespace(minutes=2)], Ranks())
    clock.count(0, compiling)
    seconds = []
    while 1 + len(seconds) < clock.lengths()[0]:
        seconds.append(pattern[len(seconds) % len(pattern)])
        clock.count(0, seconds[-1])
    assert sum(seconds) == pytest.approx(120, abs=2 * max(pattern))


@pytest.mark.parametrize("floor", [0, 0.1])
def test_the_cosine_is_that_of_transformers(floor):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    (theirs,) = get_cosine_with_min_lr_schedule_with_warmup(optimizer, 10, 100, min_lr_rate=floor).lr_lambdas
    ours = [rate_share(step, 100, 0.1, 0.9, True, floor) for step in range(100)]
    assert ours[10:] == pytest.approx([theirs(step) for step in range(10, 100)])
    assert ours[:10] == pytest.approx([theirs(step + 1) for step in range(10)])  # theirs wastes a step at a rate of 0


def test_a_cosine_fills_the_stage_after_the_warm_up(run):
    rates = [entry["lr"] for entry in entries(run(lr=0.01, warmup=0.25, schedule="cosine", decay_to=0.2))]
    assert rates == pytest.approx([0.01, 0.01, 0.008, 0.004])


@pytest.mark.parametrize("change", [{"schedule": "cosine"}, {"decay_to": 0.1}, {"minutes": 1}])
def test_a_run_of_0_2_1_does_not_resume_with_a_setting_that_it_never_had(change, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "training-state-1", tmp_path / "old"))
    with pytest.raises(LooplmError, match=f"{next(iter(change))} was"):
        train("recipe.toml", "run", sample=False, **change)
