"""The real engine when memory is short, and when something fails."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import folder, lively, random_ids, with_costs

import looplm

OPTIONS = {"max_tokens": 70, "temperature": 1, "seed": 0, "ignore_eos": True}
PROMPTS = [random_ids(length, seed=length).tolist() for length in (3, 20, 35, 9)]


class Counting:
    """A constraint with a state: it forbids the ids that are the number of tokens so far, modulo 3."""

    def __init__(self, count=0):
        self.count = count

    def allowed(self):
        return np.arange(256) % 3 != self.count % 3

    def after(self, token):
        return Counting(self.count + 1)


def squeezed(model, monkeypatch, **settings):
    """An LLM whose cache holds one and a half of these requests, and which starts as many as it can."""
    monkeypatch.setattr("looplm.engine.admission.GROWTH", 4)
    monkeypatch.setattr("looplm.engine.admission._SHORTEST_LOOKAHEAD", 0)
    roomy = looplm.LLM(model, speculate=False, **settings)
    needed = roomy.engine.bytes_needed(roomy.prepare(PROMPTS[2], **OPTIONS).sequence.request)
    return with_costs(looplm.LLM(model, cache_bytes=needed * 3 // 2, **settings)), roomy


@pytest.mark.parametrize(
    ("name", "settings"),
    [(name, {}) for name in ("ouro", "huginn", "plt", "lt2-hybrid", "lt2-sparse", "mor-expert", "loopie", "universal")]
    + [("ouro", {"kv": "last-loop"}), ("ouro", {"kv": "modulo:2"}), ("huginn", {"halting": "argmax"})]
    + [("dory", {}), ("dory", {"kv": "shared-last"})],
    ids=str,
)
def test_a_preempted_request_resumes_to_the_same_bits(name, settings, monkeypatch):
    small = {"mixers": [{"kind": "deltanet", "heads": 1, "head_dim": 4}, lively("ouro").spec.mixers[0]]}
    tight, roomy = squeezed(lively(name, **small if name == "lt2-hybrid" else {}), monkeypatch, **settings)
    options = OPTIONS | {"logprobs": 2, "prompt_logprobs": 1, "frequency_penalty": 0.5, "constraint": Counting()}
    results = tight.generate(PROMPTS, **options)
    assert results == roomy.generate(PROMPTS, **options)
    assert sum(result.stats.preemptions for result in results) > 0
    assert tight.engine.cache.bytes_in_use == tight.engine.prefixes.bytes


@pytest.mark.parametrize("name", ["ouro", "lt2-hybrid"])
def test_an_answer_that_is_rounded_otherwise_than_a_prompt_is_run_again_as_an_answer(name):
    llm = with_costs(looplm.LLM(lively(name), prefix_cache=False))
    (want,) = llm.generate(PROMPTS[1], **OPTIONS, logprobs=1)
    llm.engine.prefixes.alike_until = 25  # as on a card
    transcript = llm.prepare(PROMPTS[1], **OPTIONS, logprobs=1)
    llm.engine.add(sequence := transcript.sequence)
    while len(sequence.output) < 50:
        llm.engine.step()
    llm.engine.pause(sequence)
    assert llm.engine.is_idle and llm.engine.cache.bytes_in_use == 0
    assert llm.complete([transcript]) == [want]
    assert sequence.prompt_end == 25


class Faulty:
    def __init__(self, mask):
        self.mask = mask

    def allowed(self):
        return self.mask()

    def after(self, token):
        return self


@pytest.mark.parametrize(
    "mask",
    [lambda: [1, 2], lambda: np.ones((2, 9), bool), lambda: "yes", list, lambda: 1 / 0, lambda: [[True], 2]],
)
def test_a_bad_constraint_fails_its_own_request_alone(mask):
    llm = looplm.LLM(folder("ouro"))
    (want,) = llm.generate(PROMPTS[0], **OPTIONS)
    stream = llm.stream(PROMPTS[0], **OPTIONS)
    next(stream)
    with pytest.raises(looplm.LooplmError):
        llm.generate([1], constraint=Faulty(mask))
    list(stream)
    assert stream.result == want
    assert llm.generate([1], max_tokens=9, constraint=Faulty(lambda: [False, True]))[0].token_ids == [1] * 9


@pytest.mark.parametrize("fault", [RuntimeError, KeyboardInterrupt])
def test_a_step_that_breaks_off_costs_the_others_nothing(fault):
    llm = looplm.LLM(folder("ouro"))
    want = llm.generate(PROMPTS, **OPTIONS)
    run = llm.engine.runner.run

    def poisoned(batch):
        run(batch)
        if any(node.sequence.request.seed == 13 and node.position > 5 for node in batch.nodes):
            raise fault("poisoned")

    llm.engine.runner.run = poisoned
    streams = [llm.stream(prompt, **OPTIONS) for prompt in PROMPTS]
    for stream in streams:
        next(stream)
    with pytest.raises(fault, match="poisoned"):
        llm.generate([1], **OPTIONS | {"seed": 13})
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(list, streams))
    assert [stream.result for stream in streams] == want
    assert llm.engine.is_idle and llm.engine.cache.bytes_in_use == llm.engine.prefixes.bytes


def test_after_half_an_update_requests_are_refused_until_a_whole_one():
    llm, new = looplm.LLM(lively("ouro")), lively("ouro", seed=1)

    def failing(name):
        return new.get_parameter(name) if "blocks.1" not in name else 1 / 0

    with pytest.raises(ZeroDivisionError):
        llm.update(failing)
    with pytest.raises(looplm.LooplmError, match="update them again"):
        llm.generate([1])
    llm.update(new.get_parameter)
    assert llm.generate([1], **OPTIONS) == looplm.LLM(new).generate([1], **OPTIONS)


@pytest.fixture
def small_machine(monkeypatch):
    """It has 4 MB for caches, less what the engines in `llms` hold and what `others` says that other programs do."""
    monkeypatch.setattr("looplm.engine.cache.budget._budgets", type(looplm.engine.cache.budget._budgets)())
    monkeypatch.setattr("looplm.engine.cache.budget._FRESH_SECONDS", -math.inf)
    monkeypatch.setattr("looplm.engine.cache.pages.SLAB_BYTES", 1)
    monkeypatch.setattr("looplm.engine.cache.pages.SPARE_BYTES", 100_000)
    llms, others = [], [0]

    def free(_):
        return 4_000_000 - others[0] - sum(llm.engine.cache.bytes_allocated for llm in llms)

    monkeypatch.setattr("looplm.engine.cache.budget.free_memory", free)
    monkeypatch.setattr("looplm.engine.cache.budget.mapped_bytes", lambda: 0)  # earlier tests' weights may linger
    return llms, others, free


def test_two_llms_share_the_free_memory(small_machine):
    llms, _, free = small_machine
    # Guesses take slots by the clock, which would move what the first leaves to the second.
    llms += [looplm.LLM(folder("ouro"), prefix_cache=False, speculate=False) for _ in range(2)]
    held = [llms[0].stream([index] * 90, **OPTIONS) for index in range(4)]  # over half of it
    for stream in held:
        next(stream)
    streams = [llms[1].stream([index] * 90, **OPTIONS) for index in range(4)]
    for _ in zip(*streams, strict=False):
        assert free(None) > 0
    assert all(len(list(stream)) < 70 and len(stream.result.token_ids) == 70 for stream in held + streams)


def test_memory_that_another_program_takes_is_left_to_it(small_machine):
    llms, others, _ = small_machine
    llms.append(llm := looplm.LLM(folder("ouro")))
    others[0] = 3_000_000
    assert len(llm.generate([1] * 20, **OPTIONS)[0].token_ids) == 70
    with pytest.raises(looplm.LooplmError, match="memory is left for the cache"):
        llm.generate([2] * 20, **OPTIONS | {"max_tokens": 400})


@pytest.mark.parametrize("name", ["ouro", "lt2-hybrid"])
def test_the_peak_is_given_back_and_the_kept_prefixes_still_serve(name, monkeypatch):
    monkeypatch.setattr("looplm.engine.cache.pages.SLAB_BYTES", 1 << 18)
    monkeypatch.setattr("looplm.engine.cache.pages.SPARE_BYTES", 1 << 18)
    llm = looplm.LLM(lively(name), speculate=False)  # so that the last to start is the last to end, and is kept
    cold = looplm.LLM(lively(name), prefix_cache=False)
    llm.engine.prefixes.limit = 1
    prompts = [[index] * 20 for index in range(24)]
    last = llm.generate(prompts, **OPTIONS)[-1]
    assert llm.engine.cache.bytes_allocated <= llm.engine.prefixes.bytes + (3 << 18)
    turn = [*prompts[-1], *last.token_ids, 1]
    (result,) = llm.generate(turn, **OPTIONS, logprobs=1)
    assert result.stats.cached_tokens == 89 and [result] == cold.generate(turn, **OPTIONS, logprobs=1)
