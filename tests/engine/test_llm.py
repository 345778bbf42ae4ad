"""`LLM` as users call it."""

import math
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock, patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import edited, folder, lively, logprob_table, random_ids, with_costs

import looplm
from looplm.spec import design

SEEDED = {"seed": 1, "max_tokens": 40, "ignore_eos": True}


@pytest.fixture(scope="module")
def llm():
    return looplm.LLM(folder("trained-ouro"), prefix_cache=False)


def test_cached_steps_equal_the_forward_pass_at_each_depth_in_turn():
    llm, model, prompt = looplm.LLM(folder("ouro")), looplm.load(folder("ouro")), random_ids(20).tolist()
    for loops in (1, 2, 4, 1):
        (result,) = llm.generate([prompt], loops=loops, logprobs=256, temperature=1, **SEEDED)
        want = model(torch.tensor([prompt + result.token_ids[:-1]]), loops=loops).logits[0, 19:]
        torch.testing.assert_close(logprob_table(result.logprobs), want.log_softmax(-1), atol=1e-4, rtol=0)


def test_the_cache_has_a_slot_for_each_visit():
    llm = looplm.LLM(folder("ouro"), speculate=False)
    with llm.stream([1] * 32, max_tokens=2) as stream:
        next(stream)
        assert llm.engine.cache.bytes_in_use == 32 * (3 * 4) * (2 * 64) * 4  # tokens, visits, key and value, bytes


@pytest.mark.filterwarnings("ignore::looplm.LooplmWarning")
@pytest.mark.parametrize("name", looplm.TEXT_PRESETS)
def test_sequences_that_join_and_leave_at_any_step_and_depth_write_their_solo_tokens(name):
    llm = with_costs(looplm.LLM(lively(name), prefix_cache=False))
    threshold = {"exit_threshold": 0.6} if llm.spec.halting.kind == "gate" else {}
    jobs = [
        (random_ids(length, seed=length).tolist(), {"max_tokens": new, "loops": loops, "seed": 0, "temperature": 1})
        for length, new, loops in [(33, 20, None), (1, 5, 1), (7, 14, 3), (40, 9, None)]
    ]
    streams = []
    for prompt, options in jobs:
        streams.append(llm.stream(prompt, **options, **threshold))
        for stream in streams:
            next(stream, None)
    for stream in streams:
        list(stream)
    for stream, (prompt, options) in zip(streams, jobs, strict=True):
        assert [stream.result] == llm.generate([prompt], **options, **threshold)


def test_threads_may_share_one(llm):
    prompts = [f"Chapter {number}" for number in range(8)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda prompt: llm.generate(prompt, **SEEDED)[0], prompts))
    assert together == llm.generate(prompts, **SEEDED)


def test_sampling_settings_come_from_the_checkpoint_and_seeds_are_fresh(llm):
    assert llm.generate("The", **SEEDED) == llm.generate("The", temperature=0.7, **SEEDED)
    assert llm.generate("The", **SEEDED) != llm.generate("The", temperature=0, **SEEDED)
    assert llm.generate("The", **SEEDED) != llm.generate("The", sample=1, **SEEDED)
    first, second = llm.generate(["The", "The"], max_tokens=40, ignore_eos=True)
    assert first.token_ids != second.token_ids
    assert llm.generate("The", **SEEDED | {"seed": first.seed}) == [first]


@pytest.mark.parametrize("token", [0, 2])
def test_either_end_token_stops_and_stays_out_of_the_text(llm, token):
    (result,) = llm.generate("The", logit_bias={token: 100})
    assert (result.token_ids, result.text, result.finish_reason) == ([token], "", "stop")
    assert llm.generate("The", logit_bias={token: 100}, **SEEDED)[0].token_ids == [token] * 40


@given(st.integers(0, 1000), st.integers(0, 60), st.integers(1, 9))
def test_a_stream_gives_the_text_up_to_the_stop_string(llm, seed, start, length):
    options = SEEDED | {"seed": seed, "temperature": 1.5}
    (whole,) = llm.generate("“Ah", **options)
    assert whole.text == llm.tokenizer.decode([token for token in whole.token_ids if token > 2])
    stop = whole.text[start : start + length]
    stream = llm.stream("“Ah", stop=stop, **options)
    assert "".join(stream) == stream.result.text == whole.text.partition(stop)[0]
    assert stream.result.finish_reason == "stop"
    assert llm.engine.cache.bytes_in_use == 0


def test_a_dropped_stream_frees_its_cache(llm):
    stream = llm.stream("The", **SEEDED)
    next(stream)
    assert llm.engine.cache.bytes_in_use > 0
    del stream
    assert llm.engine.cache.bytes_in_use == 0


def test_reasoning_stays_out_of_a_chats_text(llm):
    question = "Tom has 3 apples and buys 4 more. How many apples does he have?"
    result = llm.chat([{"role": "user", "content": question}], seed=0, max_tokens=400)
    assert (result.token_ids[0], result.token_ids[-1], result.finish_reason) == (3, 2, "stop")
    assert result.reasoning and result.text
    assert "think>" not in result.text + result.reasoning


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_threshold_of_one_is_fixed_depth_even_where_the_gate_saturates(tmp_path, dtype):
    sure = edited(tmp_path, "ouro", lambda weights: weights["model.early_exit_gate.bias"].fill_(50))
    options, ids = SEEDED | {"logprobs": 2}, random_ids(1, 9)
    gated, fixed = looplm.LLM(sure, dtype), looplm.LLM(sure, dtype, halting="fixed")
    assert gated.generate(ids, exit_threshold=1.0, **options) == fixed.generate(ids, **options)
    assert gated.generate(ids, exit_threshold=0.99, **options)[0].loops == [1] * 40
    logits = looplm.load(sure, dtype)(ids, exit_threshold=1.0).logits
    assert logits.equal(looplm.load(sure, dtype, halting="fixed")(ids).logits)


def test_an_untrained_depth_runs_with_a_warning(llm):
    with pytest.warns(looplm.LooplmWarning, match="not trained at"):
        assert llm.generate("The", loops=6, **SEEDED)[0].loops == [6] * 40


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([1, 4096], {}, "token id 4096 is out of range"),
        ([-1], {}, "token id -1 is out of range"),
        ([1.5], {}, "list of token ids"),
        ("\ud800", {}, "not valid Unicode"),
        ([1] * 4096, {}, "context of 4096"),
        ("a" * 300_000, {}, "context of 4096"),
        ("a", {"max_tokens": 5000}, "context of 4096"),
        ("a", {"max_tokens": 0}, "max_tokens"),
        ("a", {"temperature": math.nan}, "temperature"),
        ("a", {"top_p": 0}, "top_p"),
        ("a", {"loops": 0}, "loops"),
        ("a", {"exit_threshold": 2}, "exit_threshold"),
        ("a", {"logit_bias": {5000: 1}}, "token id 5000"),
        ("a", {"stop": [""]}, "stop"),
        ("a", {"temprature": 1}, "unknown key 'temprature'"),
    ],
    ids=lambda value: f"{value!a:.20}",
)
def test_bad_request(llm, prompt, options, cause):
    with pytest.raises(looplm.LooplmError, match=cause):
        llm.generate(["A good one", prompt], **options)
    assert llm.engine.is_idle


def test_the_memory_budget_is_kept_or_the_request_refused(llm):
    small, prompts = looplm.LLM(folder("trained-ouro"), cache_bytes=1 << 20), [[n] * 30 for n in range(5, 12)]
    with pytest.raises(looplm.LooplmError, match="cache memory"):
        small.generate("The", max_tokens=200)
    assert 64 < len(small.generate("The", max_tokens=200, cap_tokens=True, ignore_eos=True)[0].token_ids) < 200
    transcripts = [small.prepare(prompt, **SEEDED) for prompt in prompts]
    for transcript in transcripts:
        small.engine.add(transcript.sequence)
    while not small.engine.is_idle:
        small.engine.step()
        assert small.engine.cache.bytes_in_use <= 1 << 20
    assert [each.update().token_ids for each in transcripts] == [r.token_ids for r in llm.generate(prompts, **SEEDED)]


def test_prefill_reads_one_row_of_logits_and_its_scratch_memory_follows_the_chunk():
    llm, rows = looplm.LLM(lively("ouro", context=4096), prefill_chunk=16, prefix_cache=False), []
    logits = llm.engine.predictor.head.logits
    llm.engine.predictor.head.logits = lambda nodes, x: rows.append(len(nodes)) or logits(nodes, x)
    llm.generate([[1] * 2000], max_tokens=1)  # the cache's pages stay for the next
    tracemalloc.start()
    llm.generate([[1] * 2000], max_tokens=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == [1, 1]
    assert peak < 2000 * 128 * 4 / 2  # half of the prompt's hidden states


def test_damaged_weights_give_an_error_and_no_text(tmp_path):
    broken = edited(tmp_path, "ouro", lambda weights: weights["model.norm.weight"].fill_(math.nan))
    with pytest.raises(looplm.LooplmError, match="not finite"):
        looplm.LLM(broken).generate([[1, 2]])


def test_an_interrupted_step_leaves_the_engine_usable(llm, monkeypatch):
    before = llm.generate("The", **SEEDED)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm.engine.predictor.head, "logits", Mock(side_effect=KeyboardInterrupt))
        llm.generate("The", **SEEDED)
    assert llm.engine.cache.bytes_in_use == 0
    assert llm.generate("The", **SEEDED) == before


def test_a_request_that_was_interrupted_is_refused_and_never_passed_off_as_whole():
    llm = looplm.LLM("demo")
    transcript = llm.prepare("Once", max_tokens=30, ignore_eos=True)
    chunks = llm.driver.stream(transcript)
    next(chunks)
    chunks.close()
    with pytest.raises(looplm.LooplmError, match="prepare it again"):
        llm.complete([transcript])


@pytest.mark.parametrize("coda", [0, 1])
def test_a_prompts_last_visit_stops_at_the_cache_unless_it_is_read(coda):
    model = looplm.build(design("ouro", size=1, loops=2, shape={"core": 2, "coda": coda}, vocab_size=64, context=512))
    prompt = [position % 61 for position in range(200)]
    with looplm.LLM(model, device="cpu", prefix_cache=False, speculate=False) as llm:
        runner = llm.engine.runner
        last = (runner.coda or runner.core).step.ops
        with patch.object(last, "run_for_cache", wraps=last.run_for_cache) as shortened:
            (read,) = llm.generate([prompt], max_tokens=3, temperature=0, logprobs=2, prompt_logprobs=0)
            assert not shortened.called
            (unread,) = llm.generate([prompt], max_tokens=3, temperature=0, logprobs=2)
            assert shortened.called
        assert last._cache_written < len(last.tape)
    assert unread.logprobs == read.logprobs
