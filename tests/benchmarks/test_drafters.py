import pytest
from support import folder, with_costs

import looplm
from benchmarks.drafters import rows
from benchmarks.drafters.report import report
from benchmarks.standins.drafters import DSPARK, DSPARK_ACCEPTANCE, tokens_per_round
from benchmarks.standins.held import Guesses
from looplm.model.block_drafter import BlockDrafter

PROMPT = [5, 6, 7]
SAMPLED = {"max_tokens": 41, "seed": 0, "temperature": 5, "ignore_eos": True}


def test_the_stand_in_for_dspark_has_the_published_size_and_rates():
    assert sum(parameter.numel() for parameter in BlockDrafter(DSPARK).parameters()) == 847_946_241
    per_round = [tokens_per_round(rate, DSPARK.drafts) for (rate,) in DSPARK_ACCEPTANCE]
    assert per_round == pytest.approx([2.4, 2.7], abs=0.01)


@pytest.mark.parametrize("drafter", ["nanbeige", "nanbeige-dspark"])
def test_a_held_drafter_is_right_as_often_as_asked_and_changes_no_token(drafter):
    (plain,) = looplm.LLM(folder("nanbeige"), speculate=False).generate([PROMPT], **SAMPLED)

    def held(rates):
        llm = with_costs(looplm.LLM(folder("nanbeige"), drafter=folder(drafter)), drafter=1e-9)
        guesses = Guesses(llm, PROMPT, plain.token_ids)
        guesses.hold(rates, seed=0)
        (result,) = llm.generate([PROMPT], **SAMPLED)
        assert result.token_ids == plain.token_ids
        return guesses.acceptance(), result.passes_per_token

    never, slow = held([0])
    often, fast = held([0.6, 0.8, 0.9])
    assert never == [0, 0, 0]
    assert often == pytest.approx([0.6, 0.8, 0.9], abs=0.08)
    assert fast < 0.8 * slow


def test_a_row_is_measured_against_its_fastest_peer():
    speeds = {rows.DRAFTER: 30, rows.RELEASE: 20, rows.LLAMA: 5, "llama.cpp, drafting 3": 12, rows.IK_LLAMA: 10}
    turns = {side: {"speed": speed, "passes per token": 1} for side, speed in speeds.items()}
    line = report({"Nanbeige4.2-3B, int8": [turns]}).splitlines()[-1]
    assert "| llama.cpp, drafting 3: 12.0 | 2.50x (2.50-2.50) |" in line
    assert line.endswith("| 1.50x (1.50-1.50); floor 1.3x |")
