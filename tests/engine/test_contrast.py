"""Contrast with the first loop, against its formula over two forward passes."""

import pytest
import torch
from support import backend, folder, lively, logprob_table, random_ids, with_costs

import looplm

SAMPLED = {"temperature": 0.7, "seed": 3, "ignore_eos": True}
PROMPT = random_ids(6).tolist() * 4


def written_out(model, ids, weight, adaptive, **options):
    with torch.no_grad():
        first, last = (
            each.logits()[0] for each in model.readouts(torch.tensor([ids]), [1, model.spec.loops], seed=3, **options)
        )
    if adaptive:
        top = last.softmax(-1).topk(2).values
        weight = weight * (1 - (top[:, :1] - top[:, 1:]))
    return (last + weight * (last - first)).log_softmax(-1)


def check(llm, model, adaptive, tokens=12, **options):
    vocab = model.spec.vocab_size
    asked = {"contrast": 0.8, "adaptive_contrast": adaptive, "logprobs": vocab, "prompt_logprobs": vocab}
    (result,) = llm.generate([PROMPT], max_tokens=tokens, **asked, **SAMPLED, **options)
    got = logprob_table(result.prompt_logprobs + result.logprobs)
    ids = PROMPT + result.token_ids[:-1]
    torch.testing.assert_close(got, written_out(model, ids, 0.8, adaptive, **options), atol=3e-4, rtol=1e-4)
    assert not torch.allclose(got, written_out(model, ids, 0, False, **options), atol=0.01)


@pytest.mark.parametrize(
    ("name", "adaptive", "options"),
    [("ouro", False, {}), ("ouro", True, {"exit_threshold": 0.6}), ("huginn", True, {})],
)
def test_it_is_the_formula(name, adaptive, options):
    check(with_costs(looplm.LLM(folder(name))), looplm.load(folder(name)), adaptive, **options)


@pytest.mark.parametrize("preset", ["plt", "dory"])
def test_it_is_the_formula_in_other_designs(preset):
    model = lively(preset)
    check(with_costs(looplm.LLM(model)), model, True)


def test_it_is_the_formula_on_tensors():
    check(looplm.LLM(folder("huginn"), device=backend("reference")), looplm.load(folder("huginn")), True, tokens=3)


@pytest.mark.parametrize("name", ["trained-nanbeige", "huginn"])
def test_guesses_batch_mates_and_prefixes_change_no_bit(name):
    plain = looplm.LLM(folder(name), speculate=False, prefix_cache=False)
    llm = with_costs(looplm.LLM(folder(name)))
    contrasts = [{}, {"contrast": 0.5}, {"contrast": 1.5, "adaptive_contrast": True}]
    options = [each | SAMPLED | {"max_tokens": 24, "logprobs": 2} for each in contrasts]
    alone = [plain.generate([PROMPT], **each)[0] for each in options]
    assert alone[0].token_ids != alone[1].token_ids
    for each, expected in zip(options, alone, strict=True):
        (result,) = llm.generate([PROMPT], **each)
        assert result == expected
        assert result.stats.rows > result.stats.passes  # so it has guessed
    assert result.stats.cached_tokens == len(PROMPT) - 1
    assert llm.complete([llm.prepare(PROMPT, **each) for each in options * 7]) == alone * 7
    llm.engine.prefixes.clear()
    assert llm.engine.cache.bytes_in_use == 0


def test_the_codas_second_cache_is_promised():
    llm = looplm.LLM(folder("huginn"), speculate=False, prefix_cache=False)
    stream = llm.stream(PROMPT, max_tokens=4, contrast=1, **SAMPLED)
    next(stream)
    statistics = llm.engine.statistics()
    assert statistics.cache_bytes == statistics.reserved_bytes


@pytest.mark.parametrize(
    ("name", "settings", "options", "complaint"),
    [
        ("ouro", {}, {"contrast": -1}, "contrast"),
        ("ouro", {}, {"contrast": float("nan")}, "contrast"),
        ("ouro", {}, {"adaptive_contrast": True}, "needs contrast"),
        ("loopie", {}, {"contrast": 1}, "each block in turn"),
        ("huginn", {"halting": "kl"}, {"contrast": 1}, "halting 'kl'"),
    ],
)
def test_refusals(name, settings, options, complaint):
    with pytest.raises(looplm.LooplmError, match=complaint):
        looplm.LLM(folder(name), **settings).generate([PROMPT], **options)
