"""How much work each policy does, counted in rows and passes."""

import math
from unittest.mock import Mock

import pytest
import torch
from support import SetCost, edited, folder, lively, with_costs

import looplm
from looplm.engine.speculation.costs import Cost

SAMPLED = {"max_tokens": 200, "seed": 0, "ignore_eos": True}


@pytest.fixture
def even_gate(tmp_path):
    """Each loop takes half of the probability left: thresholds of 0.4, 0.7 and 1 leave at loops 1, 2 and 4."""

    def change(weights):
        weights["model.early_exit_gate.weight"].zero_()
        weights["model.early_exit_gate.bias"].zero_()

    return looplm.LLM(edited(tmp_path, "ouro", change), speculate=False)


def test_rows_that_leave_at_1_2_and_4_cost_7_row_passes(even_gate):
    llm, runner = even_gate, even_gate.engine.runner
    jobs = [{"exit_threshold": threshold, "max_tokens": 1, "seed": 0, "logprobs": 3} for threshold in (0.4, 0.7, 1)]
    together = llm.complete([llm.prepare([5], **job) for job in jobs])
    assert ([result.loops for result in together], runner.row_passes) == ([[1], [2], [4]], 7)
    assert together == [llm.generate([[5]], **job)[0] for job in jobs]
    assert runner.row_passes == 14


def test_leaving_at_loop_2_of_4_halves_the_work(even_gate):
    even_gate.generate([[1] * 9], exit_threshold=0.7, **SAMPLED)
    half = even_gate.engine.runner.row_passes
    even_gate.generate([[1] * 9], **SAMPLED)
    assert even_gate.engine.runner.row_passes - half == 2 * half == 4 * (9 + 199)


@pytest.mark.parametrize("name", ["mor-expert", "mor-token", "universal", "ponder"])
def test_depths_vary_in_decoding_and_only_those_are_paid_for(name):
    llm = looplm.LLM(lively(name), speculate=False)
    (result,) = llm.generate([[1]], temperature=2, **SAMPLED)
    assert len(set(result.loops)) > 1
    assert llm.engine.runner.row_passes == sum(result.loops)


@pytest.mark.filterwarnings("ignore::looplm.LooplmWarning")
@pytest.mark.parametrize("loops", [2, 3])
def test_plt_decodes_all_loops_in_one_pass(loops):
    (result,) = looplm.LLM(lively("plt", loops=loops)).generate([[1, 2, 3]], **SAMPLED)
    assert (result.stats.passes, result.stats.rows) == (199, 199 * loops)


@pytest.mark.parametrize("length", [1000, 1024, 1111])
def test_after_the_prompt_a_later_plt_loop_holds_little_more_than_its_window(length):
    llm = looplm.LLM(lively("plt", loops=3), prefix_cache=False)
    stream = llm.stream([1] * length, **SAMPLED)
    next(stream)
    slots = llm.engine.cache.bytes_in_use / (2 * 2 * 128 * 4)  # blocks, key and value, width, bytes
    assert length + 2 * 63 <= slots <= length + 16 + 2 * 96


@pytest.mark.parametrize(
    "precision", [{}, {"dtype": torch.float32}, {"quantize": "int8"}, {"quantize": "int4"}], ids=str
)
@pytest.mark.parametrize("temperature", [0, 0.7])
def test_a_trained_model_needs_about_one_pass_a_token_for_the_same_text(precision, temperature):
    options = SAMPLED | {"temperature": temperature, "logprobs": 1}
    (plain,) = looplm.LLM(folder("trained-ouro"), speculate=False, **precision).generate("It was late", **options)
    (quick,) = with_costs(looplm.LLM(folder("trained-ouro"), **precision), 0.03).generate("It was late", **options)
    assert quick == plain
    assert quick.passes_per_token < 1.4 < plain.passes_per_token == 4


def test_copied_text_starts_several_tokens_in_a_pass():
    llm = with_costs(looplm.LLM(folder("trained-nanbeige")), 0.03)
    (result,) = llm.generate("It was late", temperature=0, **SAMPLED)
    llm.engine.scheduler.speculator.ngrams.is_on = False
    assert result.passes_per_token < 1 < llm.generate("It was late", temperature=0, **SAMPLED)[0].passes_per_token


@pytest.mark.parametrize(("name", "row"), [("trained-nanbeige", 0.05), ("trained-nanbeige", 0.5), ("trained-ouro", 5)])
def test_speculation_backs_off_where_drafts_are_wrong_or_rows_are_dear(name, row):
    def cost(speculate):
        llm = with_costs(looplm.LLM(folder(name), speculate=speculate), row, read=0.2)
        head = llm.engine.predictor.head.logits = Mock(wraps=llm.engine.predictor.head.logits)
        (result,) = llm.generate("It was late", **SAMPLED)
        return result.stats.passes + row * result.stats.rows + 0.2 * head.call_count

    assert cost(True) < 1.03 * cost(False)


def test_good_drafts_are_read_even_where_a_read_costs_more_than_a_pass():
    """As it does through a long coda."""

    def cost(speculate):
        llm = with_costs(looplm.LLM(folder("trained-huginn"), speculate=speculate), 0.05, read=2)
        if speculate:
            llm.engine.scheduler.speculator.ngrams.is_on = False
        head = llm.engine.predictor.head.logits = Mock(wraps=llm.engine.predictor.head.logits)
        (result,) = llm.generate("It was late", temperature=0.7, **SAMPLED)
        return result.stats.passes + 0.05 * result.stats.rows + 2 * head.call_count

    assert cost(True) < 0.44 * cost(False)


def test_costs_are_fitted_through_stalls():
    cost = Cost()
    for step in range(400):
        rows = 1 + step % 7
        cost.observe(rows, 5.0 if step == 300 else 0.020 + 0.002 * rows)
    assert math.isclose(cost.fixed, 0.020, rel_tol=0.1)
    assert math.isclose(cost.per_row, 0.002, rel_tol=0.15)


@pytest.mark.parametrize("speculate", [False, True])
@pytest.mark.parametrize(
    ("name", "settings", "threshold"),
    [("ouro", {}, 0.6), ("universal", {}, None), ("mor-expert", {}, None), ("huginn", {"halting": "latent"}, 0.3)],
)
def test_exits_that_are_heard_late_give_the_same_text_with_one_wait_a_pass(name, settings, threshold, speculate):
    options = {"max_tokens": 40, "seed": 0, "ignore_eos": True, "temperature": 2, "exit_threshold": threshold}
    model, prompts = lively(name), [[1, 2, 3], [4]]
    llm = with_costs(looplm.LLM(model, speculate=speculate, **settings))
    llm.engine.runner.defers_exits = True
    if speculate:
        llm.engine.scheduler.speculator.fitted_map.fitter = None
    waits = llm.engine.backend.download = Mock(wraps=llm.engine.backend.download)
    plain = looplm.LLM(model, speculate=False, **settings).generate(prompts, **options)
    assert llm.generate(prompts, **options) == plain
    assert min(plain[0].loops) < model.spec.loops
    stream = llm.stream([5], **options)
    next(stream)
    waits.reset_mock()
    list(stream)
    assert waits.call_count <= stream.result.stats.passes


def test_at_a_long_context_tokens_go_through_the_later_loops_together():
    def run(cache):
        llm, reads = with_costs(looplm.LLM(folder("trained-ouro")), 0.03, cache=cache), []
        run_batch = llm.engine.runner.run
        llm.engine.runner.run = lambda batch: reads.append(len(set(batch.loops))) or run_batch(batch)
        (result,) = llm.generate("It was late", temperature=0.7, **SAMPLED)
        return result, sum(1 + 0.6 * count for count in reads)

    (alone, bytes_alone), (together, bytes_together) = run(0), run(0.006)
    assert together == alone
    assert bytes_together < 0.85 * bytes_alone


@pytest.mark.parametrize("name", ["ouro", "huginn", "universal", "mor-expert", "lt2-hybrid", "lt2-sparse", "parcae"])
def test_waiting_for_one_another_changes_no_token(name):
    options, prompts = {"max_tokens": 40, "seed": 0, "temperature": 1, "logprobs": 1}, [[1, 2, 3], [4] * 20]
    llm = with_costs(looplm.LLM(lively(name)), cache=0.02)
    should_wait, waited = llm.engine.scheduler.speculator.tree._should_wait, []
    llm.engine.scheduler.speculator.tree._should_wait = lambda line: waited.append(should_wait(line)) or waited[-1]
    assert llm.generate(prompts, **options) == looplm.LLM(lively(name), speculate=False).generate(prompts, **options)
    assert any(waited)


def test_a_pass_that_is_shorter_than_the_guessing_makes_no_guesses():
    llm = looplm.LLM(folder("trained-ouro"))
    llm.engine.scheduler.speculator.costs.loop = SetCost(5e-5, 1e-7)
    (result,) = llm.generate("It was late", **SAMPLED)
    assert result.stats.rows == result.stats.passes == 4 * 199


def test_a_batch_decodes_before_any_pass_has_been_timed():
    llm, prompts = looplm.LLM(folder("trained-ouro")), [[5, 6] * 40] * 8 + [[7] * 2000]
    llm.engine.scheduler.speculator.costs.loop = SetCost(0, 0)
    assert {len(result.token_ids) for result in llm.generate(prompts, **SAMPLED | {"max_tokens": 8})} == {8}
