"""One float32 suite for every design: each preset, and specs drawn at random."""

import copy

import pytest
import torch
from hypothesis import Phase, given, reject, settings
from hypothesis import strategies as st
from stepwise import stepwise
from support import lively, logprob_table, random_ids, with_costs

import looplm
from looplm.spec.axes import OVERWRITING_KV

SAMPLED = {"temperature": 0.6, "seed": 3, "ignore_eos": True}
PROMPT = 21


def close(got, want):
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


def rounding_feedback(model, ids, logits):
    """With overwriting, depth has no end, and some random models are chaotic. This is what rounding alone then does."""
    if model.spec.kv.kind not in OVERWRITING_KV:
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
    if model.spec.kv.kind not in OVERWRITING_KV:
        output = model(torch.tensor([ids]), seed=3)
        close(output.logits[0], logits)
        assert output.loops[0].tolist() == depths


def no_policy_changes_a_bit(model):
    """Speculation, chunking and batch mates, with repeats in the prompts so that n-grams guess too."""
    prompts = [(random_ids(5, seed=length, vocab=8).tolist() * 9)[:length] for length in (1, 7, 33)]
    options = {"max_tokens": 24, "logprobs": 3, **SAMPLED}
    plain = looplm.LLM(model, speculate=False)
    alone = [plain.generate([prompt], **options)[0] for prompt in prompts]
    for chunk in (1, 3, 16):
        llm = with_costs(looplm.LLM(model, prefill_chunk=chunk))
        assert llm.generate(prompts, **options) == alone
        assert llm.engine.cache.bytes_in_use == llm.engine.prefixes.bytes
    greedy = options | {"temperature": 0}
    assert llm.generate(prompts[2:], **greedy) == plain.generate(prompts[2:], **greedy)


def reusing_a_prefix_changes_no_bit(model):
    """A later turn, a branch from the middle, and the same prompt again, each while another sequence runs."""
    options, first = {"max_tokens": 9, "logprobs": 3, **SAMPLED}, random_ids(19, vocab=model.spec.vocab_size).tolist()
    cold, warm = looplm.LLM(model, prefix_cache=False), with_costs(looplm.LLM(model))
    running = warm.stream(first, **options | {"max_tokens": 70})
    next(running)
    second = first + warm.generate([first], **options)[0].token_ids + [1, 2]
    for prompt in (second, [*second, 3, 3], [*second[:24], 4], first):
        (result,) = warm.generate([prompt], **options)
        assert [result] == cold.generate([prompt], **options)
        assert result.stats.cached_tokens >= len(first) or prompt is first
    list(running)
    assert [running.result] == cold.generate([first], **options | {"max_tokens": 70})
    warm.engine.prefixes.clear()
    assert warm.engine.cache.bytes_in_use == 0


def no_logit_depends_on_later_tokens_batch_mates_or_padding(model):
    ids = random_ids(3, 20, vocab=model.spec.vocab_size)
    together = model(ids).logits
    assert torch.equal(model(ids).logits, together)
    close(model(ids[1:2, :9]).logits[0], together[1, :9])
    mask = torch.arange(20) >= torch.tensor([[0], [19], [6]])
    padded = model(ids, attention_mask=mask).logits
    for row in range(3):
        close(padded[row, mask[row]], model(ids[row, mask[row]][None]).logits[0])


class Untied(torch.nn.Module):
    """Stands for a block, with a fresh copy at each visit."""

    def __init__(self, block):
        super().__init__()
        self.block, self.copies = block, []

    def forward(self, x, rows):
        self.copies.append(copy.deepcopy(self.block))
        return self.copies[-1](x, rows)


def gradients_equal_those_of_untied_copies(model):
    ids, untied = random_ids(2, 12, vocab=model.spec.vocab_size), copy.deepcopy(model)
    for stage in untied.stages:
        stage.blocks = torch.nn.ModuleList(map(Untied, stage.blocks))
    for each in (model, untied):
        torch.nn.functional.cross_entropy(each(ids).logits.transpose(1, 2), ids.roll(-1, 1)).backward()
    for stage, other in zip(model.stages, untied.stages, strict=True):
        for block, visits in zip(stage.blocks, other.blocks, strict=True):
            for name, parameter in block.named_parameters():
                parts = [each.get_parameter(name).grad for each in visits.copies]
                assert parameter.grad.isfinite().all()
                close(parameter.grad, sum(part for part in parts if part is not None))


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


IDENTITIES = [
    engine_equals_forward_and_oracle,
    no_policy_changes_a_bit,
    reusing_a_prefix_changes_no_bit,
    no_logit_depends_on_later_tokens_batch_mates_or_padding,
    gradients_equal_those_of_untied_copies,
    the_cache_stays_within_its_prediction,
]


@pytest.mark.parametrize("identity", IDENTITIES)
@pytest.mark.parametrize("name", looplm.PRESETS)
def test_preset(name, identity):
    identity(lively(name))


@pytest.mark.parametrize("name", looplm.PRESETS)
def test_preset_survives_saving(name, tmp_path):
    model, ids = lively(name), random_ids(1, 9)
    model.save(tmp_path)
    assert torch.equal(looplm.load(tmp_path)(ids).logits, model(ids).logits)
    assert looplm.LLM(tmp_path).generate(ids, max_tokens=4, **SAMPLED) == looplm.LLM(model).generate(
        ids, max_tokens=4, **SAMPLED
    )


@pytest.mark.parametrize("precision", [{"dtype": "bfloat16"}, {"quantize": "int8"}, {"quantize": "int4"}], ids=str)
@pytest.mark.parametrize("name", ["huginn", "lt2-hybrid", "loopie", "relaxed", "mor-expert", "plt"])
def test_speculation_changes_no_bit_at_any_precision(name, precision):
    model, prompt, options = lively(name), [[1, 2, 3] * 5], {"max_tokens": 40, "logprobs": 2, **SAMPLED}
    guessing = with_costs(looplm.LLM(model, **precision)).generate(prompt, **options)
    assert guessing == looplm.LLM(model, speculate=False, **precision).generate(prompt, **options)


@pytest.mark.parametrize("name", ["huginn", "ouro", "lt2-linear", "lt2-sparse", "lt2-hybrid", "universal", "parcae"])
def test_an_early_readout_saves_passes(name):
    (result,) = with_costs(looplm.LLM(lively(name))).generate([[1, 2]], max_tokens=150, temperature=4, seed=0)
    assert result.passes_per_token < 0.7 * sum(result.loops) / len(result.loops)


def options(*choices):
    return st.sampled_from(choices)


attention = st.fixed_dictionaries(
    {
        "kind": st.just("attention"),
        "heads": st.just(2),
        "kv_heads": options(1, 2),
        "head_dim": st.just(16),
        "window": options(None, None, 1, 5),
        "qk_norm": options("none", "head", "all"),
        "qk_bias": st.booleans(),
        "output_gate": st.booleans(),
    }
)
# These thresholds make a random model's tokens leave at different loops.
HALTINGS = {"gate": 0.7, "ponder": None, "act": None, "expert-choice": None, "token-choice": None, "latent": 0.6}
HALTINGS |= {"entropy": 0.02, "kl": 0.05, "minp-kl": 0.05, "argmax": 1}
specs = st.fixed_dictionaries(
    {
        "vocab_size": st.just(40),
        "width": options(32, 40),
        "context": st.just(128),
        "loops": options(3, 4, 2, 1),
        "shape": st.fixed_dictionaries(
            {
                "prelude": options(0, 1),
                "core": options(2, 1),
                "coda": options(0, 1),
                "order": options(*["cycle"] * 4, "sequence"),
            }
        ),
        "mixers": st.lists(
            st.one_of(attention, attention, st.just({"kind": "deltanet", "heads": 2, "head_dim": 16})),
            min_size=1,
            max_size=2,
        ),
        "mlp": options(
            {"kind": "swiglu", "width": 48},
            {"kind": "gelu", "width": 50},
            {"kind": "experts", "width": 20, "count": 4, "top_k": 2},
        ),
        "norms": options("before", "around-branch", "around-sum", "after-branch", "after-sum"),
        "positions": options("rope", "learned", "none"),
        "tied_head": st.booleans(),
        "carry": options("none", "norm", "input", "adapter", "decay", "shift", "gated"),
        "conditioning": options("none", "step-code", "modulation", "lora", "residual-scale"),
        "halting": st.just("fixed")
        | options(*({"kind": kind, "threshold": value} for kind, value in HALTINGS.items())),
        "kv": options(
            "per-loop",
            "active",
            "shared",
            "last-loop",
            {"kind": "shared-window", "window": 4},
            {"kind": "modulo", "slots": 2},
        ),
    }
)


@settings(max_examples=60, phases=[Phase.generate])  # shrinking would take minutes
@given(specs)
def test_random_design(fields):
    try:
        spec = looplm.ModelSpec(**fields)
    except looplm.LooplmError:
        reject()
    for identity in IDENTITIES:
        identity(lively(spec))
