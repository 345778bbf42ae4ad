import pytest
from support import folder, with_costs

import looplm
from benchmarks.standins import grow_huginn
from benchmarks.standins.scripted import script_drafts, script_text

SAMPLED = {"max_tokens": 60, "seed": 0, "ignore_eos": True}


def test_a_grown_huginn_keeps_its_logits():
    model = grow_huginn.grown_huginn(width=192, heads=2, inner=320, vocab_size=5000, own_tokens=128)
    grow_huginn.check(looplm.LLM(model, "float32"))
    model.stages[1].carry.adapter.weight.data.neg_()
    with pytest.raises(AssertionError):
        grow_huginn.check(looplm.LLM(model, "float32"))


def test_a_scripted_text_is_written_and_only_its_repeats_are_guessed():
    def passes(answer):
        llm = with_costs(looplm.LLM(folder("trained-ouro")))
        script_text(llm, [*range(10, 80), *answer])
        (result,) = llm.generate([list(range(10, 80))], **SAMPLED)
        assert result.token_ids == answer
        return result.passes_per_token

    assert passes(list(range(10, 70))) < 1 < passes(list(range(100, 160))) == 4


@pytest.mark.parametrize(("rank", "passes"), [(0, 1), (7, 2)])
def test_scripted_drafts_are_right_as_often_as_asked(rank, passes):
    llm = with_costs(looplm.LLM(folder("trained-nanbeige")))
    (text,) = llm.generate([[5]], **SAMPLED)
    llm.engine.scheduler.speculator.ngrams.is_on = False
    script_drafts(llm, [5, *text.token_ids], lambda _position, _loop: (rank, None))
    assert llm.generate([[5]], **SAMPLED)[0].passes_per_token == pytest.approx(passes, abs=0.1)
