"""Two gloo ranks against one process. This file is also the script that torchrun starts."""

import json
import os
import signal
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import looplm
from looplm.data import Batch
from looplm.train import Learner, train
from looplm.train.logs import Logs
from looplm.train.methods import Final
from looplm.train.objective import NextToken
from looplm.train.ranks import Ranks
from looplm.train.unroll import Unrolling

STAGES = 'preset = "ouro"\nsize = 1\n[[stages]]\nsteps = 3\n[[stages]]\nsteps = 1\nobjective = "gate"'
HALTING = {"start": "act.toml", "depth": "poisson", "steps": 10}
CASES = {
    "halting": HALTING,
    "halting-sharded": HALTING | {"shard": True, "recompute": True},
    "truncated-sharded": {"start": "huginn", "size": 1, "loops": 4, "backprop_loops": 2, "shard": True},
    "routed-uneven": {"start": "mor-token", "size": 1, "batch": 3, "micro_batch": 1},
    "experts-sharded": {"start": "loopie", "size": 2, "shard": True, "recompute": True, "micro_batch": 1},
    "pooled-sharded": {"start": "inkling", "size": 1, "shard": True, "steps": 2},
    "stages": {"start": "stages.toml"},
    "stages-sharded": {"start": "stages.toml", "shard": True, "regather": True},
    "lora-sharded": {"start": "./base", "lora": 2, "shard": True},
}


def run(out, stop_after=None, **settings):
    calls, step = [], Learner.step

    def counted(*arguments):
        calls.append(None)
        if len(calls) == stop_after and os.environ.get("RANK", "1") == "1":  # one rank's signal stops both
            signal.raise_signal(signal.SIGINT)
        return step(*arguments)

    small = {"data": "book.txt", "steps": 4, "batch": 4, "context": 32, "dtype": "float32", "lr": 0.003}
    small["device"] = "cpu"
    with pytest.MonkeyPatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(Learner, "step", counted)
        patch.setattr(Logs, "plot", lambda self: None)
        train(out=out, sample=False, quiet=True, **(small | settings))
    return len(calls)


@pytest.fixture(scope="module")
def place(book, tmp_path_factory):
    path = tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(path)
        patch.setenv("LOOPLM_CACHE", str(path / "cache"))
        Path("book.txt").write_text(Path(book).read_text())
        Path("stages.toml").write_text(STAGES)
        Path("act.toml").write_text('preset = "universal"\nsize = 1\nhalting = { kind = "act", threshold = 0.8 }')
        run("base", start="nanbeige", size=1)
        run("begun-alone", 5, **CASES["halting-sharded"])
        launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        done = subprocess.run([*launch, "--nproc-per-node", "2", __file__], capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr[-6000:]
        assert run("begun-together", **CASES["halting-sharded"]) == 5
        for name, settings in CASES.items():
            run(f"{name}-alone", **settings)
    return path


def same(first, second):
    logs = [[json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()] for out in (first, second)]
    for key in ("loops", "objective", "gradient_norm"):
        assert [entry[key] for entry in logs[0]] == pytest.approx([entry[key] for entry in logs[1]], rel=1e-3)
    assert logs[0][-1]["validation"]["loss"] == pytest.approx(logs[1][-1]["validation"]["loss"], rel=1e-4)
    torch.testing.assert_close(*(looplm.load(out).state_dict() for out in (first, second)), atol=5e-4, rtol=0)


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_equal_one_process(name, place):
    same(place / name, place / f"{name}-alone")


@pytest.mark.parametrize("name", ["begun-alone", "begun-together"])
def test_a_run_resumes_at_another_rank_count(name, place):
    same(place / name, place / "halting-alone")


def test_the_ranks_had_tokens_that_halted_at_different_loops(place):
    entries = [json.loads(line) for line in (place / "halting" / "log.jsonl").read_text().splitlines()]
    assert len({entry["loops"] for entry in entries}) > 2
    assert any(sum(share > 0 for share in entry["exit_shares"]) > 1 for entry in entries)


def collectives(name, loops, regather=False, recompute=False):
    """How often FSDP gathers and reduces each unit in a step of two micro-batches."""
    model, ids = looplm.build(name, size=1), torch.randint(256, (1, 8))
    learner = Learner(model, Ranks(torch.distributed.get_rank(), 2), shard=True)
    learner.shards.regather, objective = regather, NextToken(Final(), Unrolling(loops, None, recompute))
    with torch.profiler.profile() as profile:
        learner.step(objective, [(0, Batch(ids, ids, None, None))] * 2, 1e-3)
    counts = Counter(event.name for event in profile.events())
    looped = [f"model.stages.{index}.blocks.0" for index, stage in enumerate(model.spec.stages) if stage.looped][-1]
    return [counts[f"FSDP::{what} ({looped})"] for what in ("all_gather", "post_backward_reduce")]


COUNTED = [("ouro", 2), ("ouro", 5), ("huginn", 3, False, True), ("loopie", 3), ("ouro", 2, True)]


def test_a_looped_block_is_gathered_once_a_step_and_reduced_once_a_micro_batch(place):
    *kept, (gathers, _) = json.loads((place / "collectives.json").read_text())
    assert kept == [[1, 2]] * 4
    assert gathers == 2 * 2 * 2  # with `regather`: micro-batches, loops, and forward and backward


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    for name, settings in CASES.items():
        run(name, **settings)
    assert run("begun-alone", **CASES["halting-sharded"]) == 5
    run("begun-together", 5, **CASES["halting-sharded"])
    counts = [collectives(*case) for case in COUNTED]
    if torch.distributed.get_rank() == 0:
        Path("collectives.json").write_text(json.dumps(counts))
    torch.distributed.destroy_process_group()
