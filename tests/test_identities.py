"""One float32 suite for every design: each preset, and designs that mix all the choices."""

import copy

import pytest
import torch
from stepwise import stepwise
from support import lively, logprob_table, random_ids, with_costs
from varied_designs import DELTANET, RELATIVE, varied_designs

import looplm
from looplm import testing
from looplm.spec import design

SAMPLED = {"temperature": 0.6, "seed": 3, "ignore_eos": True}
PROMPT = 21


def close(got, want):
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


def rounding_feedback(model, ids, logits):
    """With overwriting, depth has no end, and some random models are chaotic. This is what rounding alone then does."""
    if not model.spec.kv.is_engine_only:
        return 0
    nudged, generator = copy.deepcopy(model).requires_grad_(False), torch.Generator().manual_seed(0)
    for parameter in nudged.parameters():
        parameter *= 1 + 1e-7 * torch.randn(parameter.shape, generator=generator)
    change = (stepwise(nudged, ids, PROMPT, seed=3)[0] - logits)[PROMPT - 1 :].abs().amax(-1, keepdim=True)
    return 10 * change.cummax(0).values


def engine_equals_forward_and_oracle(model):
    prompt, vocab = random_ids(PROMPT, vocab=model.spec.vocab_size).tolist(), model.spec.vocab_size
    (result,) = looplm.LLM(model, speculate=False).generate([prompt], max_tokens=32, logprobs=vocab, **SAMPLED)
    ids = prompt + result.token_ids[:-1]
    logits, depths = stepwise(model, ids, PROMPT, seed=3)
    error = logprob_table(result.logprobs) - logits[PROMPT - 1 :].log_softmax(-1)
    assert (error.abs() < 1e-4 + rounding_feedback(model, ids, logits)).all()
    assert result.loops == depths[PROMPT - 1 :]
    if not model.spec.kv.is_engine_only:
        output = model(torch.tensor([ids]), seed=3)
        close(output.logits[0], logits)
        assert output.loops[0].tolist() == depths


def policies_change_no_bit_and_leak_no_page(model):
    llms = []

    def open_llm(*arguments, **settings):
        llms.append(with_costs(looplm.LLM(*arguments, **settings)))
        return llms[-1]

    for identity in testing.ENGINE_IDENTITIES:
        identity(model, open_llm)
    for llm in llms:
        assert llm.engine.cache.bytes_in_use == llm.engine.prefixes.bytes
        llm.engine.prefixes.clear()
        assert llm.engine.cache.bytes_in_use == 0


def a_paused_request_resumes_to_the_same_bits(model):
    llm = with_costs(looplm.LLM(model, prefix_cache=False, prefill_chunk=8))
    prompt, options = [1, 2, 3] * 4, {"max_tokens": 40, "logprobs": 2, **SAMPLED}
    transcript = llm.prepare(prompt, **options)
    for length in (0, 1, 9):
        llm.engine.add(transcript.sequence)
        llm.engine.step()
        while len(transcript.sequence.output) < length:
            llm.engine.step()
        llm.engine.pause(transcript.sequence)
    assert llm.complete([transcript]) == llm.generate([prompt], **options)


def the_cache_stays_within_its_prediction(model):
    for speculate in (False, True):
        llm = with_costs(looplm.LLM(model, speculate=speculate, prefill_chunk=8, prefix_cache=False))
        stream, peak, reserved = llm.stream(list(range(1, 8)) * 6, max_tokens=60, **SAMPLED), 0, 0
        for _ in stream:
            peak = max(peak, llm.engine.cache.bytes_in_use)
            reserved = max(reserved, llm.engine.statistics().reserved_bytes)
            assert llm.engine.cache.bytes_in_use <= llm.engine.statistics().reserved_bytes
        assert 0 < peak <= reserved
        windowed = any(pages.store.window for stage in llm.engine.cache.stages for pages in stage)
        if not speculate and not windowed and set(stream.result.loops) == {model.spec.loops}:
            assert peak == reserved or model.spec.halting.kind != "fixed"


def shallow(name):
    """Two presets run eight loops, of which the later ones only repeat what the second does."""
    return lively(name, loops=3) if design(name).loops > 4 else lively(name)


IDENTITIES = [
    engine_equals_forward_and_oracle,
    policies_change_no_bit_and_leak_no_page,
    a_paused_request_resumes_to_the_same_bits,
    *testing.MODULE_IDENTITIES,
    the_cache_stays_within_its_prediction,
]


@pytest.mark.parametrize("identity", IDENTITIES)
@pytest.mark.parametrize("name", looplm.TEXT_PRESETS)
def test_preset(name, identity):
    identity(shallow(name))


@pytest.mark.parametrize("precision", [{"dtype": "bfloat16"}, {"quantize": "int8"}, {"quantize": "int4"}], ids=str)
@pytest.mark.parametrize("name", ["huginn", "lt2-hybrid", "loopie", "relaxed", "mor-expert", "plt"])
def test_speculation_changes_no_bit_at_any_precision(name, precision):
    model, prompt, options = shallow(name), [[1, 2, 3] * 5], {"max_tokens": 40, "logprobs": 2, **SAMPLED}
    guessing = with_costs(looplm.LLM(model, **precision)).generate(prompt, **options)
    assert guessing == looplm.LLM(model, speculate=False, **precision).generate(prompt, **options)


@pytest.mark.parametrize("name", ["huginn", "ouro", "lt2-linear", "lt2-sparse", "lt2-hybrid", "universal", "parcae"])
def test_an_early_readout_saves_passes(name):
    (result,) = with_costs(looplm.LLM(lively(name))).generate([[1, 2]], max_tokens=150, temperature=4, seed=0)
    assert result.passes_per_token < 0.7 * sum(result.loops) / len(result.loops)


@pytest.mark.parametrize("spec", varied_designs(14))
def test_varied_design(spec):
    for identity in IDENTITIES:
        identity(lively(spec))


@pytest.mark.parametrize(
    "fields",
    [
        {"carry": "input", "halting": {"kind": "gate", "threshold": 0.7}, "kv": "active", "branch_taps": 3},
        {"carry": {"kind": "messages", "rank": 4}, "shape": {"core": 3}, "conditioning": "lora"},
    ],
    ids=["leaving early", "no prelude"],
)
def test_pooled_residuals_with_other_parts(fields):
    sizes = {"vocab_size": 40, "width": 32, "context": 128, "loops": 3, "shape": {"prelude": 1, "core": 2, "coda": 1}}
    parts = {"mixers": [RELATIVE, DELTANET], "mlp": {"kind": "gelu", "width": 50}, "pooled_blocks": 2}
    model = lively(looplm.ModelSpec(**sizes | parts | fields))
    engine_equals_forward_and_oracle(model)
    testing.the_plan_counts_the_parameters_and_the_flops(model)
