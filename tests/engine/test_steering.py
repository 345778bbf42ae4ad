"""Penalties, biases and constraints, against the forward pass and with speculation on."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from support import folder, with_costs

import looplm

PROMPT = [7, 8, 9] * 4
GREEDY = {"temperature": 0, "max_tokens": 30, "ignore_eos": True, "seed": 0}


@pytest.fixture(scope="module")
def llm():
    return with_costs(looplm.LLM(folder("ouro")))


def greedy(adjust):
    model, ids = looplm.load(folder("ouro")).requires_grad_(False), list(PROMPT)
    for _ in range(30):
        logits = model(torch.tensor([ids])).logits[0, -1]
        adjust(logits, ids)
        ids.append(int(logits.argmax()))
    return ids[len(PROMPT) :]


def test_penalties_and_bias(llm):
    def adjust(logits, ids):
        for token in set(ids):
            logits[token] *= 1 / 1.2 if logits[token] > 0 else 1.2
        for token, count in Counter(ids[len(PROMPT) :]).items():
            logits[token] -= 0.3 * count - 0.5
        logits[8] += 3

    options = {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": -0.5, "logit_bias": {8: 3}}
    (steered,), (free,) = (llm.generate([PROMPT], logprobs=5, **GREEDY, **each) for each in (options, {}))
    assert steered.token_ids == greedy(adjust) != free.token_ids
    assert free.logprobs[0].items() <= steered.logprobs[0].items()


@dataclass(frozen=True)
class Residues:
    """Allows the ids below 100 whose residue mod 3 is that of the sum so far."""

    total: int = 0
    limit: int = 10**9

    def allowed(self):
        if self.total > self.limit:
            raise RuntimeError("too\nmuch")
        return np.arange(100) % 3 == (self.total + 1) % 3

    def after(self, token):
        assert self.allowed()[token]
        return Residues(self.total + token, self.limit)


def test_a_constraint_holds_for_every_token(llm):
    def adjust(logits, ids):
        ids_allowed = torch.arange(256) % 3 == (sum(ids[len(PROMPT) :]) + 1) % 3
        logits[~ids_allowed | (torch.arange(256) >= 100)] = -torch.inf

    (result,) = llm.generate([PROMPT], constraint=Residues(), **GREEDY)
    assert result.token_ids == greedy(adjust)
    assert result.stats.rows > result.stats.passes


def test_a_failing_constraint_ends_its_own_sequence_only(llm):
    other = llm.stream(PROMPT, **GREEDY)
    next(other)
    with pytest.raises(looplm.LooplmError, match="too much"):
        llm.generate([PROMPT], constraint=Residues(limit=100), **GREEDY)
    list(other)
    assert other.result.token_ids == greedy(lambda *_: None)
