"""Fitted drafts: they save passes, and never change a token."""

import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import folder, lively, with_costs

import looplm
from looplm.engine.drafter_file import Fitted
from looplm.engine.speculation import ridge
from looplm.tune.drafter import fit_drafter

SAMPLED = {"max_tokens": 150, "seed": 0, "ignore_eos": True, "temperature": 0.7, "logprobs": 1}
OPENINGS = ["It was", "She said", "The old man", "When they", "A farmer has", "I do not", "Then the", "But he"]


def drafting(model, **settings):
    llm = with_costs(looplm.LLM(model, **settings), 0.03)
    llm.engine.scheduler.speculator.ngrams.is_on = False
    return llm


def tuned(model):
    llm = looplm.LLM(model)
    return fit_drafter(llm, [llm.tokenizer.encode(text) for text in OPENINGS], tokens=2048)


@given(st.integers(2, 40), st.integers(1, 24), st.integers(0, 99))
def test_the_fit_is_ridge_regression_with_few_tokens_or_many(count, width, seed):
    generator = torch.Generator().manual_seed(seed)
    early, last = torch.randn(2, count, width, dtype=torch.float64, generator=generator)
    found = ridge.fit(early, last)
    x = (early - early.mean(0)) * found.scale
    rest = last - last.mean(0) - found.kept / 1.3 * (early - early.mean(0))
    penalty = (1e-6 + x.square().sum() / count).sqrt() * torch.eye(width)
    weight = torch.linalg.lstsq(torch.cat([x, penalty]), torch.cat([rest, 0 * penalty])).solution
    torch.testing.assert_close(found.weight / 1.3, weight.T, atol=1e-6, rtol=1e-5)
    torch.testing.assert_close(found(early).mean(0), last.mean(0))


def test_a_tuned_drafter_is_used_from_then_on_and_keeps_the_tokens():
    model = folder("trained-nanbeige")
    (plain,) = looplm.LLM(model, speculate=False).generate("It was late", **SAMPLED)
    (first,) = tuned(model).loops
    assert first.uses_map and first.plain[0] < 0.1 and 0.3 < first.mapped[0] < first.mapped[1] < first.mapped[2]
    (quick,) = drafting(model).generate("It was late", **SAMPLED)
    assert quick == plain
    assert quick.passes_per_token < 1.5


def test_the_engine_fits_its_own_drafter_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("looplm.engine.speculation.fitting._TIME_SHARE", 1e9)
    llm, plain = drafting(folder("trained-nanbeige")), looplm.LLM(folder("trained-nanbeige"), speculate=False)
    results = [llm.generate(text, **SAMPLED)[0] for text in OPENINGS]
    assert results == plain.generate(OPENINGS, **SAMPLED)
    unfitted = drafting(folder("trained-nanbeige"))
    unfitted.engine.scheduler.speculator.fitted_map.fitter = None
    assert results[-1].stats.passes < 0.95 * unfitted.generate(OPENINGS[-1], **SAMPLED)[0].stats.passes
    assert not list(tmp_path.rglob("*.drafter"))


def test_loops_that_predict_well_get_no_map():
    llm = drafting(folder("trained-ouro"))
    llm.generate("It was late", **SAMPLED)
    assert llm.engine.scheduler.speculator.fitted_map.fitter is None and not llm.engine.predictor.head.has_map(1)


@pytest.mark.parametrize("design", ["nanbeige", "ouro", "universal", "relaxed", "lt2-hybrid"])
@pytest.mark.parametrize("words", [256, 200, 8])
def test_no_map_or_shortlist_changes_a_token(design, words, tmp_path):
    lively(design).save(tmp_path / "model")
    llm, options = drafting(tmp_path / "model"), SAMPLED | {"max_tokens": 40, "repetition_penalty": 1.2}
    states = torch.randn(2, 50, llm.spec.width, generator=torch.Generator().manual_seed(0))
    llm.use_drafter(Fitted({1: ridge.fit(*states)}, torch.arange(words)))
    plain = looplm.LLM(tmp_path / "model", speculate=False)
    assert llm.generate([[1, 2, 3], [4]], **options) == plain.generate([[1, 2, 3], [4]], **options)


def test_a_shortlist_of_every_word_drafts_as_the_whole_head_does():
    whole, short = drafting(folder("trained-ouro")), drafting(folder("trained-ouro"))
    whole.use_drafter(Fitted({}, torch.arange(0)))
    short.use_drafter(Fitted({}, torch.randperm(short.spec.vocab_size)))
    first, second = (llm.generate("It was late", **SAMPLED)[0].stats for llm in (whole, short))
    assert (first.passes, first.rows) == (second.passes, second.rows)


def test_a_drafter_belongs_to_one_state_of_a_checkpoint_and_damage_costs_only_speed(tmp_path):
    model = shutil.copytree(folder("trained-nanbeige"), tmp_path / "model")
    tuned(model)
    stored = looplm.LLM(model).drafter_file
    stored.write_bytes(stored.read_bytes()[:1000])
    with pytest.warns(looplm.LooplmWarning, match="run `looplm tune` again"):
        assert not looplm.LLM(model).engine.predictor.head.has_map(1)
    (model / "model.safetensors").touch()
    assert not looplm.LLM(model).drafter_file.exists()
    tuned(model)
    assert list(stored.parent.glob("*.drafter")) == [looplm.LLM(model).drafter_file]


def test_the_users_text_can_stand_for_the_models_own():
    llm = looplm.LLM(folder("trained-nanbeige"))
    rows = [result.token_ids for result in llm.generate(OPENINGS, **SAMPLED)]
    assert fit_drafter(llm, rows, generate=False).loops[0].mapped[2] > 0.5
    with pytest.raises(looplm.LooplmError, match="64 tokens or more"):
        fit_drafter(llm, [[1, 2, 3]], generate=False)
