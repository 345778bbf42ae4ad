"""Checkpoints with a shared cache, against the rule written out token by token."""

import json

import pytest
import torch
from stepwise import stepwise
from support import FIXTURES, backend, edited, folder, lively, logprob_table, random_ids, with_costs

import looplm
from looplm import plan
from looplm.checkpoint.translation import read_spec, translate
from looplm.export import export

SAMPLED = {"temperature": 0.6, "seed": 3, "ignore_eos": True}
PROMPT = random_ids(5).tolist() * 4
SHARED = {"loopedtf_kv_policy": "shared_last", "loopedtf_kd_policy": {"train_window": 64}}


def check(llm, model, tokens=24):
    (result,) = llm.generate([PROMPT], max_tokens=tokens, logprobs=model.spec.vocab_size, **SAMPLED)
    ids = PROMPT + result.token_ids[:-1]
    got = logprob_table(result.logprobs)
    logits, _ = stepwise(model, ids, len(PROMPT), seed=3)
    torch.testing.assert_close(got, logits[len(PROMPT) - 1 :].log_softmax(-1), atol=3e-4, rtol=1e-4)
    with torch.no_grad():
        per_loop = model(torch.tensor([ids])).logits[0, len(PROMPT) - 1 :].log_softmax(-1)
    torch.testing.assert_close(got[0], per_loop[0], atol=3e-4, rtol=1e-4)
    assert not torch.allclose(got[1], per_loop[1], atol=1e-3)
    return result


@pytest.mark.filterwarnings("error::looplm.LooplmWarning")
@pytest.mark.parametrize(("name", "window"), [("ouro", 1), ("ouro", 3), ("nanbeige", 8)])
def test_a_checkpoint_runs_by_its_rule_with_or_without_guesses(name, window, tmp_path):
    saved = edited(tmp_path, name, **SHARED, loopedtf_kv_window=window)
    model = looplm.load(saved)
    guessed = check(with_costs(looplm.LLM(saved)), model)
    assert [guessed] == looplm.LLM(saved, speculate=False).generate([PROMPT], max_tokens=24, logprobs=256, **SAMPLED)
    assert (guessed.stats.rows > guessed.stats.passes) == (window > 1)


def test_on_tensors(tmp_path):
    saved = edited(tmp_path, "nanbeige", **SHARED, loopedtf_kv_window=2)
    check(looplm.LLM(saved, device=backend("reference")), looplm.load(saved), tokens=5)


@pytest.mark.parametrize("except_windows", [False, True])
def test_beside_sliding_windows(except_windows):
    rule = {"kind": "shared-last-window", "window": 2, "except_first_visit": False, "except_windows": except_windows}
    attention = {"kind": "attention", "heads": 2, "kv_heads": 1, "head_dim": 32}
    model = lively("ouro", size=1, shape={"core": 2}, mixers=[attention | {"window": 6}, attention], kv=rule)
    check(with_costs(looplm.LLM(model)), model)


def test_with_early_exits_memory_stays_within_its_promise_and_a_pause_changes_no_bit():
    rule = {"kind": "shared-last-window", "window": 4}
    model = lively("ouro", size=1, shape={"core": 2}, kv=rule, halting={"kind": "gate", "threshold": 0.75})
    llm = with_costs(looplm.LLM(model))
    assert len(set(check(llm, model).loops)) > 1
    options = {"max_tokens": 150, "logprobs": 1, **SAMPLED}
    transcript = llm.prepare(PROMPT, **options)
    llm.engine.prefixes.clear()
    llm.engine.add(transcript.sequence)
    while len(transcript.sequence.output) < 120:
        llm.engine.step()
        assert llm.engine.cache.bytes_in_use <= llm.engine.statistics().reserved_bytes
    llm.engine.pause(transcript.sequence)
    assert llm.complete([transcript]) == looplm.LLM(model, speculate=False).generate([PROMPT], **options)


def test_a_long_answer_keeps_one_loop_and_the_first_visit(tmp_path):
    spec = read_spec(edited(tmp_path, "ouro", **SHARED, loopedtf_kv_window=4))
    whole = plan.kv_bytes_per_token(read_spec(folder("ouro")))
    assert plan.kv_bytes_per_token(spec) * spec.visits == whole * (spec.blocks + 1)
    llm = looplm.LLM(tmp_path / "ouro", speculate=False, prefix_cache=False)
    peak = max(llm.engine.cache.bytes_in_use for _ in llm.stream(PROMPT, max_tokens=200, **SAMPLED))
    assert (
        peak <= plan.cache_bytes(spec, 4, len(PROMPT), 200) < 0.6 * plan.cache_bytes(read_spec(folder("ouro")), 4, 220)
    )


@pytest.mark.parametrize("kind", ["shared-window", "shared-last-window"])
def test_the_short_form_gives_the_window(kind):
    assert read_spec(folder("ouro")).replace(kv=f"{kind}:4").kv.window == 4


def test_dorys_keys():
    config = json.loads((FIXTURES / "released-configs/Dory1.0-4B/config.json").read_text())
    config |= SHARED | {"loopedtf_kv_window": 64, "loopedtf_kv_share_layers": "full_attention"}
    rule = translate(config | {"recurrent_kv_cache_mode": "per_loop"}).spec.kv
    assert (rule.window, rule.except_first_visit, rule.except_windows) == (64, False, True)
    with pytest.raises(looplm.LooplmError, match="a cache for each loop"):
        translate(config | {"recurrent_kv_cache_mode": "last_loop"})


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({}, "loopedtf_kv_window is missing"),
        ({"loopedtf_kv_window": 0}, "must be positive"),
        ({"loopedtf_kv_window": 4, "loopedtf_kv_share_layers": "full_attention"}, "loopedtf_kv_share_layers"),
    ],
)
def test_refusals(keys, complaint, tmp_path):
    with pytest.raises(looplm.LooplmError, match=complaint):
        read_spec(edited(tmp_path, "ouro", **SHARED, **keys))


def test_saving_keeps_the_rule_and_no_export_drops_it(tmp_path):
    saved = edited(tmp_path, "nanbeige", **SHARED, loopedtf_kv_window=4)
    looplm.load(saved).save(tmp_path / "ours")
    assert read_spec(tmp_path / "ours") == read_spec(saved)
    for kind in ("hf", "gguf"):
        with pytest.raises(looplm.LooplmError, match="shared-last-window"):
            export(saved, kind, tmp_path / kind)
