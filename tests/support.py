"""Fixtures and helpers that several test files share."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from looplm.engine.speculation.costs import Cost
from looplm.ops.tensor.backend import TensorBackend
from looplm.testing import lively as lively

FIXTURES = Path(__file__).parent / "fixtures"
TINY = ["nanbeige", "nanbeige-skip-loop-norm", "ouro", "huginn", "retrofit-llama", "retrofit-olmo", "loopie"]
TRAINED = ["trained-ouro", "trained-nanbeige"]


def folder(name):
    return FIXTURES / name


def expected(name):
    return load_file(FIXTURES / "expected" / f"{name}.safetensors")


def edited(tmp_path, name, tensors=None, **config):
    """A copy of a fixture with config keys set, and `tensors(dict)` applied to its weights."""
    copy = shutil.copytree(folder(name), tmp_path / name)
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | config))
    if tensors:
        weights = {key: value.clone() for key, value in load_file(copy / "model.safetensors").items()}
        tensors(weights)
        save_file(weights, copy / "model.safetensors")
    return copy


def random_ids(*shape, seed=0, vocab=256):
    return torch.randint(vocab, shape, generator=torch.Generator().manual_seed(seed))


class SetCost(Cost):
    """A cost that ignores the clock, so that a test of speculation repeats exactly."""

    def __init__(self, fixed, per_row):
        self.fixed, self.per_row = fixed, per_row

    def observe(self, rows, seconds):
        pass


def with_costs(llm, row=0.002, read=0.0, cache=0.0, drafter=0.01):
    """Make speculation believe that a row, the head, a cached token and a second model cost these shares of a pass.

    The default is reckless.
    """
    if speculator := llm.engine.scheduler.speculator:
        speculator.costs.loop = SetCost(1, row)
        speculator.costs.read = speculator.costs.draft = SetCost(read, row / 20)
        speculator.tree.cache_share = cache
        if speculator.second_model:
            speculator.second_model.cost = speculator.second_model.block_cost = SetCost(drafter, drafter / 20)
    return llm


def backend(kind):
    """The Triton kernels or the reference operations, on a card if there is one."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if kind == "reference":
        return TensorBackend(device)
    return pytest.importorskip("looplm.ops.cuda.backend").TritonBackend(device)


def logprob_table(logprobs):
    """[token, vocab], where as many were asked for as the vocabulary has."""
    return torch.tensor([[row[token] for token in range(len(row))] for row in logprobs])
