import pytest
import torch
from support import folder, lively, logprob_table, random_ids, with_costs

import looplm
from looplm.plan.cache import kv_bytes_per_token


@pytest.mark.parametrize("design", ["ouro", "huginn", "plt", "lt2-hybrid"])
def test_an_int8_cache_is_close_to_float32_and_speculation_keeps_its_tokens(design):
    model, prompt = lively(design), random_ids(70).tolist()
    scoring = {"max_tokens": 0, "prompt_logprobs": 256, "seed": 0}
    rounded = looplm.LLM(model, cache_dtype="int8", speculate=False)
    exact, close = (
        logprob_table(llm.generate([prompt], **scoring)[0].prompt_logprobs[1:]) for llm in (looplm.LLM(model), rounded)
    )
    assert 0 < (exact.exp() * (exact - close)).sum(1).mean() < 1e-3
    options = {"max_tokens": 64, "seed": 0, "logprobs": 2}
    quick = with_costs(looplm.LLM(model, cache_dtype="int8"))
    assert quick.generate([prompt], **options) == rounded.generate([prompt], **options)


def test_it_takes_about_half_of_the_memory_and_as_much_as_planned():
    llm = looplm.LLM(folder("trained-ouro"), cache_dtype="int8", speculate=False, prefix_cache=False)
    stream = llm.stream([1] * 64, max_tokens=2, ignore_eos=True)
    next(stream)
    assert llm.engine.cache.bytes_in_use == 64 * kv_bytes_per_token(llm.spec, 1)
    assert kv_bytes_per_token(llm.spec, 1) < 0.52 * kv_bytes_per_token(llm.spec, 2)


def test_other_types_are_refused():
    with pytest.raises(looplm.LooplmError, match="cache_dtype must be int8"):
        looplm.LLM("demo", cache_dtype=torch.int8)
