"""When the prefix cache is used. The identity suite shows that using it changes nothing."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import folder, lively, random_ids

import looplm
from looplm.solve.groups import Group

PROMPT = random_ids(50).tolist()


def cached(llm, prompt=PROMPT, **options):
    return llm.generate([prompt], **{"max_tokens": 4, "seed": 0} | options)[0].stats.cached_tokens


def test_the_key_has_all_that_changes_the_cache_and_no_more():
    ouro, huginn = looplm.LLM(folder("ouro")), looplm.LLM(folder("huginn"))
    assert [cached(ouro), cached(ouro, seed=1, temperature=1)] == [0, 49]
    assert [cached(ouro, loops=2), cached(ouro, exit_threshold=0.5), cached(ouro, loops=2)] == [0, 0, 49]
    assert [cached(huginn), cached(huginn), cached(huginn, seed=1), cached(huginn, sample=1)] == [0, 49, 0, 0]


def test_samples_of_one_prompt_compute_it_once():
    llm = looplm.LLM(folder("ouro"))
    results = llm.complete([llm.prepare(PROMPT, seed=0, sample=index, max_tokens=4) for index in range(5)])
    assert [result.stats.cached_tokens for result in results] == [0, 49, 49, 49, 49]


def test_scores_are_whole_whatever_is_cached():
    llm, options = looplm.LLM(folder("ouro")), {"max_tokens": 0, "prompt_logprobs": 1}
    (whole,) = llm.generate([PROMPT], **options)
    (tail,) = llm.generate([PROMPT], score_from=40, **options)
    assert (tail.stats.cached_tokens, tail.token_ids, tail.prompt_loops) == (39, [], [4] * 10)
    assert tail.prompt_logprobs == whole.prompt_logprobs[39:]
    assert [next(iter(row)) for row in whole.prompt_logprobs] == PROMPT[1:]
    assert len(llm.generate([[1] * 513], **options)[0].prompt_logprobs) == 512  # the last is only a target
    assert llm.generate([[1]], **options)[0].prompt_logprobs == []


@pytest.fixture(scope="module", params=["ouro", "plt", "lt2-hybrid"])
def pair(request):
    model = lively(request.param)
    return looplm.LLM(model, cache_bytes=3 << 20), looplm.LLM(model, prefix_cache=False)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 120), st.integers(1, 20)), min_size=1, max_size=6))
def test_eviction_under_a_tight_budget_loses_nothing(pair, jobs):
    jobs = [((PROMPT[:20] + [branch] * 100)[:length], {"max_tokens": new, "seed": 0}) for branch, length, new in jobs]
    tight, cold = (llm.complete([llm.prepare(ids, logprobs=1, **options) for ids, options in jobs]) for llm in pair)
    assert tight == cold
    assert pair[0].engine.cache.bytes_in_use == pair[0].engine.prefixes.bytes <= 3 << 20


def test_a_salt_keeps_prefixes_apart():
    llm = looplm.LLM(folder("ouro"))
    assert [cached(llm, cache_salt=salt) for salt in ("a", "b", "a")] == [0, 0, 49]


@pytest.mark.parametrize("known", [20, 30, 32, 45])
def test_in_blocks_nothing_tells_a_right_guess_at_the_next_token_from_a_wrong_one(known):
    def observed(guess):
        llm = looplm.LLM(folder("ouro"))
        llm.engine.prefixes.block = 32
        cached(llm)
        count = cached(llm, [*PROMPT[:known], guess], max_tokens=1)
        again = cached(llm, [*PROMPT[:known], guess, 0, 0], max_tokens=1)
        return count, again, llm.engine.prefixes.bytes, llm.engine.cache.bytes_in_use

    assert observed(PROMPT[known]) == observed(PROMPT[known] ^ 1)
    assert observed(0)[0] == known // 32 * 32


def test_in_blocks_a_calls_own_samples_reuse_everything_and_a_next_turn_replaces_the_last():
    llm = looplm.LLM(folder("ouro"))
    llm.engine.prefixes.block = 32
    results = llm.complete([llm.prepare(PROMPT, seed=0, sample=index, max_tokens=4) for index in range(3)])
    assert [result.stats.cached_tokens for result in results] == [0, 49, 49]
    assert cached(llm, PROMPT + results[0].token_ids + [1]) == 32
    turns = [cached(llm, PROMPT + [1] * length) for length in (20, 60, 100)]
    assert turns == [32, 64, 96]
    alone = looplm.LLM(folder("ouro"))
    cached(alone, PROMPT + [1] * 100)
    assert llm.engine.prefixes.bytes <= 1.2 * alone.engine.prefixes.bytes


@pytest.mark.parametrize("design", ["lt2-hybrid", "lt2-sparse", "plt"])
def test_in_blocks_what_serves_one_length_is_kept_at_the_prompts_last_whole_block(design):
    model = lively(design)
    llm = looplm.LLM(model)
    llm.engine.prefixes.block = 32
    plain = looplm.LLM(model, prefix_cache=False)
    for length, reused in ((0, 0), (14, 32), (60, 64), (70, 96)):
        (result,) = llm.generate(PROMPT + [1] * length, max_tokens=4, seed=0, logprobs=1)
        assert [result] == plain.generate(PROMPT + [1] * length, max_tokens=4, seed=0, logprobs=1)
        assert result.stats.cached_tokens == reused


@pytest.mark.parametrize("design", ["ouro", "lt2-hybrid"])
@pytest.mark.parametrize("known", [15, 20, 40])
def test_in_blocks_a_guess_left_in_the_cache_fares_the_same_whether_it_is_right_or_wrong(known, design):
    def observed(guess):
        llm = looplm.LLM(lively(design))
        llm.engine.prefixes.block = 32
        cached(llm, [*PROMPT[:known], guess], max_tokens=1)
        victims = cached(llm)  # which the server's metrics add up
        size = llm.engine.prefixes.bytes
        return victims, size, cached(llm, [*PROMPT[:known], guess, PROMPT[known + 1] ^ 1], max_tokens=1)

    assert observed(PROMPT[known]) == observed(PROMPT[known] ^ 1)


@pytest.mark.parametrize("design", ["ouro", "lt2-hybrid"])
def test_samples_take_nothing_from_a_leader_that_ended_before_its_prompt_did(design):
    llm = looplm.LLM(lively(design), prefill_chunk=8)
    llm.engine.prefixes.block = 32
    options = {"max_tokens": 4, "seed": 0, "logprobs": 1}
    group = Group(llm, PROMPT, range(2), **options)
    leader = group.leader.sequence
    llm.engine.add(leader)
    while len(leader.depths) < 32:
        llm.engine.step()
    llm.engine.finish(leader, "cancelled")
    results = llm.complete(group.samples)
    assert results == llm.complete([llm.prepare(PROMPT, sample=index, **options) for index in range(2)])
