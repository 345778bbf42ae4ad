"""A prefix LM: its prompt attends both ways, and its answer causally."""

import json
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from chat_templates import CHATML, tokenizer_files
from support import lively, logprob_table, random_ids, with_costs

import looplm
from looplm import testing
from looplm.cli import app
from looplm.data import NO_LOSS, Batch, open_data
from looplm.engine import MAX_CHUNK
from looplm.evaluate.depths import score_depths
from looplm.spec import design
from looplm.train import train
from looplm.train.methods import own_method
from looplm.train.objective import NextToken
from looplm.train.unroll import Unrolling

OPTIONS = {"max_tokens": 5, "temperature": 1, "seed": 0, "ignore_eos": True}
LONG = random_ids(2 * MAX_CHUNK + 9).tolist()


@pytest.fixture(scope="module")
def model():
    return lively("nanbeige", size=1, shape={"core": 2}, prefix_lm=True).requires_grad_(False)


def forward(model, tokens, prompt_length):
    mask = torch.arange(len(tokens))[None] < prompt_length
    return model(torch.tensor([tokens]), prompt_mask=mask, seed=0)


def test_a_prompt_token_sees_the_whole_prompt_and_none_of_the_answer(model):
    tokens = LONG[:12]
    logits = forward(model, tokens, 8).logits[0]
    for changed, unmoved in ((7, 0), (8, 8), (11, 11)):
        other = forward(model, [*tokens[:changed], tokens[changed] ^ 1, *tokens[changed + 1 :]], 8).logits[0]
        assert (other != logits).any(1).tolist() == [False] * unmoved + [True] * (12 - unmoved)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("nanbeige", {"shape": {"core": 2}}),
        ("huginn", {"loops": 3, "halting": {"kind": "latent", "threshold": 0.75}}),
        ("huginn", {"loops": 3, "halting": {"kind": "kl", "threshold": 0.1}}),
        ("mor-token", {}),
        ("loopie", {}),
    ],
    ids=str,
)
def test_a_prompt_longer_than_a_pass_equals_the_forward_pass_beside_any_batch_mates(name, changes):
    model = lively(name, size=1, prefix_lm=True, **changes).requires_grad_(False)
    llm = with_costs(looplm.LLM(model, prefill_chunk=7, prefix_cache=False))
    prompts = [LONG[:30], LONG, LONG[:1], LONG[:MAX_CHUNK]]
    results = llm.generate(prompts, logprobs=256, **OPTIONS)
    for prompt, result in zip(prompts, results, strict=True):
        output = forward(model, prompt + result.token_ids[:-1], len(prompt))
        want = output.logits[0, len(prompt) - 1 :].log_softmax(-1)
        torch.testing.assert_close(logprob_table(result.logprobs), want, atol=1e-4, rtol=1e-4)
        assert [result] == llm.generate([prompt], logprobs=256, **OPTIONS)
    assert len(output.loops.unique()) > 1 or not model.spec.halting.can_exit


def test_the_identities_hold(model):
    for identity in testing.ENGINE_IDENTITIES:
        identity(model, lambda *given, **options: with_costs(looplm.LLM(*given, **options)))


def test_a_cached_prompt_serves_only_the_same_prompt_and_only_its_client_where_blocks_are_set(model):
    llm = looplm.LLM(model)
    prompts = (LONG[:40], LONG[:41], LONG[:39], LONG[:40])
    assert [llm.generate([prompt], **OPTIONS)[0].stats.cached_tokens for prompt in prompts] == [0, 0, 0, 39]
    llm.engine.prefixes.block = 16
    assert llm.generate([LONG[:40]], **OPTIONS)[0].stats.cached_tokens == 0


def test_a_preempted_request_resumes_to_the_same_bits(model, monkeypatch):
    monkeypatch.setattr("looplm.engine.admission.GROWTH", 4)
    monkeypatch.setattr("looplm.engine.admission._SHORTEST_LOOKAHEAD", 0)
    options = OPTIONS | {"max_tokens": 70, "logprobs": 2}
    prompts = [LONG[:3], LONG[:20], LONG[:35], LONG[:9]]
    roomy = looplm.LLM(model, speculate=False)
    needed = roomy.engine.bytes_needed(roomy.prepare(prompts[2], **options).sequence.request)
    results = with_costs(looplm.LLM(model, cache_bytes=needed * 3 // 2)).generate(prompts, **options)
    assert results == roomy.generate(prompts, **options)
    assert any(result.stats.preemptions for result in results)


def test_scoring_and_training_read_both_ways_up_to_the_first_target(model):
    """Texts scored by the engine, by eval's forward pass, and packed in one row as in training."""
    texts = [(LONG[:200], 170), (LONG[200:220], 1), (LONG[220:240], 6)]
    llm = looplm.LLM(model, prefill_chunk=9)
    packed = []
    total = 0
    for tokens, first in texts:
        want = F.cross_entropy(
            forward(model, tokens, first).logits[0, first - 1 : -1], torch.tensor(tokens[first:]), reduction="none"
        )
        (result,) = llm.generate([tokens], max_tokens=0, prompt_logprobs=0, score_from=first)
        scored = [-row[token] for row, token in zip(result.prompt_logprobs, tokens[first:], strict=True)]
        torch.testing.assert_close(torch.tensor(scored), want, atol=1e-4, rtol=1e-4)
        ids = torch.tensor([tokens[:-1]])
        targets = torch.tensor([[NO_LOSS] * (first - 1) + tokens[first:]])
        torch.testing.assert_close(score_depths(model, ids, targets, [2], 0)[0].losses, want, atol=1e-4, rtol=1e-4)
        packed.append((ids, targets, torch.arange(ids.shape[1])[None]))
        total += want.sum()
    ids, targets, positions = (torch.cat(parts, 1) for parts in zip(*packed, strict=True))
    batch = Batch(ids=ids, targets=targets, positions=positions, real=None)
    torch.testing.assert_close(NextToken(own_method(model.spec), Unrolling(2))(model, (0, batch)).total, total)
    with pytest.raises(looplm.LooplmError, match="score and generate in two requests"):
        llm.generate([LONG[:9]], max_tokens=2, prompt_logprobs=0)


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    model = lively("nanbeige", size=1, shape={"core": 2}, prefix_lm=True, vocab_size=300)
    model.companions = tokenizer_files(CHATML)
    folder = tmp_path_factory.mktemp("prefix-lm") / "model"
    model.save(folder)
    return str(folder)


def test_each_response_is_trained_and_scored_after_the_prompt_that_chat_reads(chat_model, tmp_path, capsys):
    texts = ("High water?", "At noon.", "And low?", "At six.")
    chat = [{"role": role, "content": text} for role, text in zip(("user", "assistant") * 2, texts, strict=True)]
    data = tmp_path / "chat.jsonl"
    data.write_text(json.dumps({"messages": chat}))
    llm = looplm.LLM(chat_model)
    losses = []
    for turn in (1, 3):
        prompt = llm.prepare(chat[:turn]).sequence.request.prompt
        answer = llm.tokenizer.encode(texts[turn] + "<|im_end|>")
        (result,) = llm.generate([prompt + answer], max_tokens=0, prompt_logprobs=0, score_from=len(prompt))
        losses += [-row[token] for row, token in zip(result.prompt_logprobs, answer, strict=True)]
    want = pytest.approx(sum(losses) / len(losses), abs=1e-4)

    open_data(data, looplm.load(chat_model).companions, 128)  # a causal model's tokens are now in the cache
    app(["eval", chat_model, "--data", str(data), "--json"], standalone_mode=False)
    assert json.loads(capsys.readouterr().out)["loss"] == want
    with patch("looplm.train.logs.Logs.plot"):
        train(chat_model, tmp_path / "run", data=data, steps=1, batch=1, context=128, dtype="float32", sample=False)
    assert json.loads((tmp_path / "run" / "log.jsonl").read_text().splitlines()[0])["loss"] == want


def test_inspect_says_that_a_token_has_seen_the_next(chat_model, capsys):
    app(["inspect", chat_model, "High water?", "--json"], standalone_mode=False)
    assert "has seen the one that it predicts" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "reason"), [("lt2-linear", "mixer 'deltanet'"), ("lt2-sparse", "a window"), ("plt", "shared-window")]
)
def test_parts_that_look_one_way_are_refused(name, reason):
    with pytest.raises(looplm.LooplmError, match=f"both ways cannot go with .*{reason}"):
        design(name, prefix_lm=True)
