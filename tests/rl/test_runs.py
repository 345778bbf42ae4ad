"""Whole runs. This file is also the script that torchrun starts."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import looplm
from looplm.cli import main
from looplm.rl import reinforce
from looplm.rl.recipe import read_recipe
from looplm.train import Learner, train
from looplm.util.errors import LooplmError

RECIPES = Path(__file__).parents[2] / "recipes"


def course(log):
    return [[entry[key] for key in ("step", "reward", "responses", "tokens", "gradient_norm")] for entry in log]


def weights(folder):
    return looplm.load(folder).state_dict()


@pytest.mark.parametrize("settings", [{}, {"lora": 4, "dtype": "bfloat16"}])
def test_the_reward_rises_and_the_saved_model_has_learned(run, tmp_path, settings):
    log = run(steps=10, batch=8, group=16, lr=0.05 if settings else 0.02, **settings)
    assert log[-1]["reward"] > log[0]["reward"] + 0.1  # four seeds gain 0.17 to 0.35 with LoRA
    assert max(entry["replay_error"] for entry in log) < (0.05 if settings else 1e-4)
    assert max(entry["clipped"] for entry in log) > 0
    assert looplm.LLM(tmp_path / "run").generate("12+34=", max_tokens=2, temperature=0)[0].text.isalpha()


def test_the_best_model_has_the_highest_validation_reward(run, tmp_path):
    rewards = [entry["validation_reward"] for entry in run(eval_every=1, keep_best=True, lr=0.01)]
    note = json.loads((tmp_path / "run" / "best" / "save.json").read_text())
    assert len(set(rewards)) > 1 and note["step"] == 1 + rewards.index(max(rewards))


def test_groups_that_agree_are_replaced(run):
    asked = []

    def on_even_sums(example, response):
        asked.append(example["prompt"])
        return 0 if int(example["answer"]) % 2 else sum(response.encode())

    for entry in run(reward=on_even_sums, batch=6):
        assert 0 < entry["useful"] < 1 and round(entry["useful"] * entry["responses"] / 4) >= 6
    assert len(set(asked)) > 30


def test_stages_resume_to_the_same_bits(run, tmp_path, monkeypatch):
    (tmp_path / "q.csv").write_text("\ufeffQuestion;Level\r\nWhy?;1\r\n\r\nHow?;2\r\nWho?;3\r\n", encoding="utf-8")
    stages = f"[[stages]]\nsteps=2\nmax_tokens=2\n[[stages]]\nsteps=2\ntask='{tmp_path}/q.csv'\ndepth='poisson'"
    (tmp_path / "r.toml").write_text(stages)
    settings = {"recipe": tmp_path / "r.toml", "steps": None, "updates": 1}
    plain, step, calls = run("plain", **settings), Learner.step, []
    assert [(entry["stage"], round(entry["response_tokens"])) for entry in plain] == [(1, 2), (1, 2), (2, 3), (2, 3)]

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == 3:
            signal.raise_signal(signal.SIGINT)
        return step(*arguments)

    monkeypatch.setattr(Learner, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(**settings)
    assert course(run(**settings)) == course(plain) == course(run(**settings)) and len(calls) == 4
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "plain"), atol=0, rtol=0)
    with pytest.raises(LooplmError, match=r"different run .*group was 4 and is now 5"):
        run(**settings, group=5)
    with pytest.raises(LooplmError, match=r"different run .*gspo"):
        train(tmp_path / "plain", tmp_path / "run", data="task:addition", steps=1)


@pytest.mark.parametrize(
    ("reward", "words"),
    [
        (lambda *_: False, "all wrong.*100% of the responses were cut off"),
        (lambda *_: True, "all right, .*harder"),
        (lambda example, _: int(example["answer"]) % 2, "all right or all wrong"),
    ],
)
def test_a_batch_with_nothing_to_learn_ends_the_run(run, reward, words):
    with pytest.raises(LooplmError, match=f"step 1: each of 8 groups of 4 responses was {words}.*nothing was saved"):
        run(reward=reward, max_groups=8, max_tokens=1)


def test_a_reward_that_raises_names_the_example_and_loses_no_step(run, tmp_path):
    (tmp_path / "q.jsonl").write_text("".join(json.dumps({"prompt": f"Q{n}", "n": n}) + "\n" for n in range(12)))
    seen = {}

    def fragile(example, response):
        seen[example["n"]] = None
        return sum(response.encode()) / (len(seen) != 9)

    with pytest.raises(LooplmError) as caught:
        run(task=tmp_path / "q.jsonl", reward=fragile)
    last = list(seen)[-1]
    assert f"q.jsonl, line {last + 1} ('Q{last}')" in str(caught.value) and "ZeroDivisionError" in str(caught.value)
    assert str(caught.value).endswith("the save of step 2 is intact")
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    seen.clear()
    assert len(run(task=tmp_path / "q.jsonl", reward=fragile)) == 3


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"task": None}, "give --task"),
        ({"task": "countdwn"}, "neither a file nor a generated task"),
        ({"task": __file__}, "problems are rows"),
        ({"group": 1}, "group: .* greater than or equal to 2"),
        ({"grup": 4}, "did you mean 'group'"),
        ({"reward": "nothing.py:f"}, "no such file"),
        ({"reward": "right"}, "reward must be"),
        ({"reward": lambda *_: None}, "returned None"),
        ({"reward": lambda *_: float("nan")}, "not a finite number"),
        ({"exit_threshold": 0.5}, "no exit gate"),
        ({"device": "tpu"}, "device must be"),
        ({"recipe": RECIPES / "rl-start.toml"}, r"settings go under \[rl\]"),
    ],
)
def test_refusals(run, settings, words):
    with pytest.raises(LooplmError, match=words):
        run(**settings)


def test_the_shipped_recipe_is_maths_then_code_with_growing_length():
    stages = read_recipe(RECIPES / "rl-loopie.toml", {}).stages
    assert [each.reward for each in stages] == ["maths", "maths", "code"]
    assert stages[0].max_tokens < stages[1].max_tokens


def test_the_command(start, tmp_path, monkeypatch, capsys):
    (tmp_path / "own.py").write_text("def longer(example, response):\n    return len(response.encode())")
    (tmp_path / "q.json").write_text(json.dumps([{"messages": [{"role": "user", "content": "Hello"}]}]))
    words = f"rl {start} --task {tmp_path}/q.json --reward {tmp_path}/own.py:longer --out {tmp_path}/out --json"
    monkeypatch.setattr(sys, "argv", ["looplm", *words.split(), "--steps=2", "--batch=1", "--max-tokens=2"])
    with pytest.raises(SystemExit) as exit_:
        main()
    summary = json.loads(capsys.readouterr().out)
    assert not exit_.value.code and summary["steps"] == 2 and summary["responses"] == 16
    assert (tmp_path / "out" / "reward.png").read_bytes().startswith(b"\x89PNG")


def together(start, out, **settings):
    def reward(example, response):
        return sum(response.encode()) % 3 == 0

    small = {"task": "addition", "steps": 2, "batch": 3, "group": 3, "max_tokens": 3, "micro_batch": 2}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("looplm.rl.logs.RewardLogs.plot", lambda self: None)
        patch.setattr("looplm.rl.problems._TASK_SAMPLE", 5)
        reinforce(start, out, quiet=True, reward=reward, dtype="float32", device="cpu", **small, **settings)


def test_two_ranks_equal_one_process(start, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*launch, "--nproc-per-node", "2", __file__, start, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-6000:]
    together(start, tmp_path / "alone")
    logs = {
        name: course(map(json.loads, (tmp_path / name / "log.jsonl").read_text().splitlines()))
        for name in ("alone", "replicated", "sharded")
    }
    for name in ("replicated", "sharded"):
        torch.testing.assert_close(logs[name], logs["alone"], atol=0, rtol=1e-3)
        torch.testing.assert_close(weights(tmp_path / name), weights(tmp_path / "alone"), atol=1e-4, rtol=0)


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    together(sys.argv[1], Path(sys.argv[2], "replicated"))
    together(sys.argv[1], Path(sys.argv[2], "sharded"), shard=True)
    torch.distributed.destroy_process_group()
