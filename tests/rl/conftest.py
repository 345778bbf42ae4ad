import json
import re

import pytest
from support import lively

from looplm.data import train_tokenizer, vocabulary_size
from looplm.rl import reinforce
from looplm.rl.problems import open_problems
from looplm.rl.recipe import RlStage
from looplm.rl.rewards import open_reward
from looplm.rl.sandbox import Sandbox
from looplm.util.errors import LooplmError


@pytest.fixture(scope="session")
def start(tmp_path_factory):
    """A random model whose tokens are bytes, but for a few."""
    companions, path = train_tokenizer("task:addition", 261), tmp_path_factory.mktemp("start")
    model = lively("nanbeige", size=1, vocab_size=vocabulary_size(companions))
    model.companions = companions
    model.save(path)
    return path


def letters(example, response):
    return len(re.findall("[A-Za-z]", response.replace("think>", ""))) / 3


@pytest.fixture
def run(start, tmp_path, monkeypatch):
    """A short run, which returns its log."""
    monkeypatch.setattr("looplm.rl.logs.RewardLogs.plot", lambda self: None)
    monkeypatch.setattr("looplm.rl.problems._TASK_SAMPLE", 4)

    def run(out="run", **settings):
        small = {"task": "addition:length=2", "reward": letters, "steps": 3, "batch": 4, "group": 4, "max_tokens": 3}
        reinforce(start, tmp_path / out, quiet=True, **(small | {"dtype": "float32", "device": "cpu"} | settings))
        return [json.loads(line) for line in (tmp_path / out / "log.jsonl").read_text().splitlines()]

    return run


@pytest.fixture
def rewards(tmp_path):
    def rewards(row, *responses, **settings):
        (tmp_path / "rows.jsonl").write_text(json.dumps(row))
        problems = open_problems(tmp_path / "rows.jsonl")
        reward = open_reward(RlStage(**settings), problems)
        reward.check(problems.known)
        return reward([(problems.known[0], response) for response in responses])

    return rewards


@pytest.fixture(scope="session")
def sandbox():
    try:
        return Sandbox(20, 128)
    except LooplmError as error:
        pytest.skip(str(error))
