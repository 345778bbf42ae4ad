"""Small models and block drafters: they save passes, and never change a token."""

import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import random_oracle
from support import edited, expected, folder, lively, with_costs

import looplm
from looplm import convert
from looplm.checkpoint.drafters import write_block_drafter
from looplm.cli.settings import Loading
from looplm.engine.speculation.tree import MAX_ROWS
from looplm.model.block_drafter import BlockDrafter
from looplm.tune.blocks.design import drafter_for

BLOCK_DRAFTERS = ["nanbeige-dspark", "nanbeige-dflash"]
SAMPLED = {"max_tokens": 60, "seed": 0, "ignore_eos": True, "temperature": 0.7, "logprobs": 1}


def drafting(model, drafter, row=0.002, cost=0.01, **settings):
    llm = with_costs(looplm.LLM(model, drafter=drafter, **settings), row, drafter=cost)
    llm.engine.scheduler.speculator.ngrams.is_on = False
    return llm


def spy(owner, method):
    """The list of (arguments, result) of its calls."""
    calls = []
    original = getattr(owner, method)

    def recorded(*arguments):
        calls.append((arguments, original(*arguments)))
        return calls[-1][1]

    setattr(owner, method, recorded)
    return calls


@pytest.fixture(scope="module")
def pairs():
    """With a drafter and without, under a budget that three long requests overflow."""
    targets = {name: folder("nanbeige") for name in BLOCK_DRAFTERS}
    drafters = {name: folder(name) for name in BLOCK_DRAFTERS}
    targets["itself"] = drafters["itself"] = folder("nanbeige")
    return {
        name: (drafting(target, drafters[name], cache_bytes=1_600_000), looplm.LLM(target, speculate=False))
        for name, target in targets.items()
    }


@pytest.mark.parametrize("name", BLOCK_DRAFTERS)
def test_the_engines_first_block_is_the_oracles(name):
    oracle = expected(name)
    llm = drafting(folder("nanbeige"), folder(name), row=0.01, cost=1e-9)
    drafter = llm.engine.scheduler.speculator.second_model
    blocks = spy(drafter._programs, "run_blocks")
    levels = spy(drafter, "candidates")
    (result,) = llm.generate(oracle["input_ids"].tolist(), max_tokens=13, temperature=0, ignore_eos=True)
    assert result.token_ids == oracle["output_ids"].tolist()

    ((anchor,), _), rows = blocks[0]
    count, vocab = oracle["base_logits"].shape
    np.testing.assert_allclose(rows[0, -count:, :vocab], oracle["base_logits"], atol=1e-3)
    chain = [anchor.token]
    for (nodes,), found in levels[:3]:
        chain += [each.tokens[0] for node, each in zip(nodes, found, strict=True) if node.token == chain[-1]][:1]
    assert chain[1:] == oracle["draft_ids"][:3].tolist()


@pytest.mark.parametrize("name", BLOCK_DRAFTERS)
def test_later_blocks_see_what_a_prompt_would_have_left(name):
    """Whatever was guessed, dropped or written from an early loop meanwhile."""
    options = SAMPLED | {"max_tokens": 40}
    llm = drafting(folder("nanbeige"), folder(name), prefix_cache=False, cost=1e-9)
    llm.engine.scheduler.speculator.worth_reading = lambda *_: []
    blocks = spy(llm.engine.scheduler.speculator.second_model._programs, "run_blocks")
    (result,) = llm.generate([1, 2, 3], **options)
    text = [1, 2, 3, *result.token_ids]
    has_final_context = [(anchors[0], rows) for (anchors, _), rows in blocks if anchors[0].position < 40]
    blocks.clear()
    matches = 0
    for anchor, rows in has_final_context[-12:]:
        llm.generate(text[: anchor.position], **options | {"max_tokens": 3})
        ((again,), _), fresh_rows = blocks[0]
        matches += again.token == anchor.token and np.array_equal(rows, fresh_rows)
        blocks.clear()
    assert matches >= 3


@pytest.mark.filterwarnings("ignore:loops=")
@given(
    st.sampled_from([*BLOCK_DRAFTERS, "itself"]),
    st.lists(st.lists(st.integers(3, 9), min_size=1, max_size=200), min_size=1, max_size=4),
    st.fixed_dictionaries(
        {"max_tokens": st.integers(1, 70), "temperature": st.sampled_from([0, 1]), "loops": st.integers(1, 3)},
        optional={"repetition_penalty": st.just(1.3), "top_k": st.just(3)},
    ),
)
def test_no_drafter_changes_a_token_or_keeps_a_page(pairs, name, prompts, options):
    llm, plain = pairs[name]
    options = SAMPLED | options
    assert llm.generate(prompts, **options) == plain.generate(prompts, **options)
    assert llm.engine.cache.bytes_in_use == llm.engine.prefixes.bytes


@pytest.mark.parametrize("name", [*BLOCK_DRAFTERS, "itself"])
def test_a_drafters_cache_is_within_the_budget_and_is_pre_empted_with_the_rest(pairs, name):
    llm, plain = pairs[name]
    prompts = [[token] * 30 for token in range(3, 8)]
    options = SAMPLED | {"max_tokens": 250}
    engine = llm.engine
    run = engine.runner.run
    in_use = []
    engine.runner.run = lambda batch: run(batch) or in_use.append(engine.cache.bytes_in_use)
    results = llm.generate(prompts, **options)
    assert results == plain.generate(prompts, **options)
    assert max(in_use) <= engine.budget
    assert sum(result.stats.preemptions for result in results) > 0


@pytest.mark.parametrize("design", ["ouro", "huginn", "loopie", "lt2-sparse", "relaxed"])
def test_a_model_that_drafts_for_itself_is_always_right(design):
    """So the small model's cache, noise and tree are what the target's are."""
    model = lively(design)
    settings = {"initial_state": "zeros"} if design == "huginn" else {}
    llm = drafting(model, model, row=0.02, **settings)
    levels = spy(llm.engine.scheduler.speculator.second_model, "candidates")
    prompt = list(range(3, 203))
    (result,) = llm.generate(prompt, **SAMPLED)
    assert [result] == looplm.LLM(model, speculate=False, **settings).generate(prompt, **SAMPLED)
    drafted = [pair for (nodes,), found in levels for pair in zip(nodes, found, strict=True) if pair[0].next]
    assert len(drafted) > 30
    assert all(found.tokens[0] == node.next.id for node, found in drafted)
    assert result.passes_per_token < 0.6 * model.spec.loops


@pytest.mark.parametrize("design", ["lt2-hybrid", "mor-expert", "universal"])
def test_a_small_model_drafts_for_recurrent_states_and_early_exits(design):
    model = lively(design)
    prompts = [[1, 2, 3], [4] * 20]
    llm = drafting(model, lively("ouro"), cost=1e-9)
    levels = spy(llm.engine.scheduler.speculator.second_model, "candidates")
    assert llm.generate(prompts, **SAMPLED) == looplm.LLM(model, speculate=False).generate(prompts, **SAMPLED)
    assert levels


@pytest.mark.parametrize(("family", "changes"), [("qwen2", {}), ("mistral", {"sliding_window": 5})])
def test_qwen2_and_mistral_draft_for_a_model_made_from_them(family, changes, tmp_path):
    random_oracle(family, **changes).save_pretrained(tmp_path)
    target = convert.retrofit(tmp_path, loops=1, prelude=1, coda=1)  # which has no early loop to draft from
    (result,) = drafting(target, tmp_path).generate([[1, 2, 3]], **SAMPLED)
    assert [result] == looplm.LLM(target, speculate=False).generate([[1, 2, 3]], **SAMPLED)
    assert result.passes_per_token < 0.4


def test_a_drafter_follows_a_grammar_and_gives_several_tokens_a_pass():
    model = folder("trained-ouro")
    schema = {"type": "object", "properties": {"names": {"type": "array", "items": {"enum": ["Alice", "the Queen"]}}}}
    schema["properties"]["names"]["minItems"] = 12
    schema["required"] = ["names"]
    options = {"response_format": {"type": "json_schema", "json_schema": {"name": "names", "schema": schema}}}
    options |= {"max_tokens": 60, "seed": 0, "temperature": 1}
    question = [{"role": "user", "content": "Who came?"}]
    result = drafting(model, model, row=0.01).chat(question, **options)
    assert result == looplm.LLM(model, speculate=False).chat(question, **options)
    assert result.passes_per_token < 0.7


def test_a_second_turn_finds_the_drafters_entries_in_the_prefix_cache():
    llm = drafting(folder("nanbeige"), folder("nanbeige"))
    prompt = list(range(3, 103))
    (first,) = llm.generate(prompt, **SAMPLED)
    rows = spy(llm.engine.scheduler.speculator.second_model._runner, "run_through")
    (second,) = llm.generate([*prompt, *first.token_ids, 5], **SAMPLED)
    assert second.stats.cached_tokens > 150
    assert min(node.position for (nodes,), _ in rows for node in nodes) > 140


def test_a_useless_drafter_is_all_but_given_up():
    model = folder("trained-nanbeige")
    useless = looplm.load(model)
    useless.initialize(seed=0)
    llm = drafting(model, useless, row=0.05, cost=0.1)
    drafter = llm.engine.scheduler.speculator.second_model
    drafter.candidates = Mock(wraps=drafter.candidates)
    (result,) = llm.generate("It was late", **SAMPLED | {"max_tokens": 300})
    assert 0 < 0.1 * drafter.candidates.call_count < 0.03 * result.stats.passes  # its trial runs, then 1% for probes


@pytest.mark.parametrize("padding", [-8, 8])
def test_a_vocabulary_may_be_padded_to_another_size(padding, tmp_path):
    def resize(weights):
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            weights[name] = torch.nn.functional.pad(weights[name], (0, 0, 0, 8))

    plain = folder("trained-ouro")
    padded = edited(tmp_path, "trained-ouro", resize, vocab_size=looplm.load(plain).spec.vocab_size + 8)
    model, drafter = (plain, padded) if padding > 0 else (padded, plain)
    (result,) = drafting(model, drafter, row=0.01).generate("It was late", **SAMPLED)
    assert [result] == looplm.LLM(model, speculate=False).generate("It was late", **SAMPLED)
    assert result.passes_per_token < 0.7


def test_a_models_own_drafter_is_used_unasked_and_outlasts_new_weights(tmp_path):
    model = shutil.copytree(folder("nanbeige"), tmp_path / "model")
    shutil.copytree(folder("nanbeige-dspark"), model / "drafter")
    assert not looplm.LLM(model, drafter=False).engine.scheduler.speculator.second_model
    by_command = Loading(drafter="none").open(str(model)).engine.scheduler.speculator
    assert by_command and not by_command.second_model
    llm = looplm.LLM(model)
    before = llm.generate([1, 2, 3], **SAMPLED)
    llm.update(looplm.load(model).get_parameter)
    levels = spy(with_costs(llm).engine.scheduler.speculator.second_model, "candidates")
    assert llm.generate([1, 2, 3], **SAMPLED) == before
    assert levels
    with pytest.warns(looplm.LooplmWarning, match="own drafter is not used.*does not speculate"):
        looplm.LLM(model, kv="last-loop")


@pytest.mark.parametrize(
    ("model", "drafter", "cause"),
    [
        (lambda: folder("trained-ouro"), lambda: "demo", "another vocabulary.*missing from it"),
        (lambda: folder("trained-ouro"), lambda: folder("ouro"), "another vocabulary.*it has 256 tokens"),
        (lambda: folder("trained-ouro"), lambda: folder("nanbeige-dspark"), "nanbeige-dspark is for another model"),
        (lambda: lively("plt"), lambda: lively("ouro"), "does not speculate"),
        (lambda: lively("ouro"), lambda: lively("lt2-hybrid"), "attention in every block"),
        (lambda: folder("nanbeige-dspark"), lambda: folder("nanbeige"), "dspark is a block drafter, not a model"),
        (lambda: folder("ouro"), lambda: 5, "drafter must be"),
    ],
)
def test_a_drafter_that_cannot_serve_is_refused_by_name_before_any_weight_is_read(model, drafter, cause, monkeypatch):
    monkeypatch.setattr("looplm.engine.weights.install", Mock(side_effect=AssertionError))
    with pytest.raises(looplm.LooplmError, match=cause):
        looplm.LLM(model(), drafter=drafter())


@pytest.mark.parametrize("ending", ["stop token", "whole block"])
def test_a_prefix_has_a_block_drafters_context_for_every_token(ending, tmp_path):
    model = lively("ouro" if ending == "stop token" else "lt2-hybrid")
    drafter = BlockDrafter(drafter_for(model.spec, model.embedding))
    drafter.initialize(seed=0)
    write_block_drafter(drafter, tmp_path / "drafter")
    llm = drafting(model, tmp_path / "drafter", cost=1e9)
    llm.engine.prefixes.block = 32
    prompt = list(range(3, 43))
    (whole,) = looplm.LLM(model).generate(prompt, **SAMPLED)
    llm.generate(prompt, **SAMPLED, stop_token_ids=[whole.token_ids[9]])
    (prefix,) = llm.engine.prefixes._kept
    (pages,) = llm.engine.cache.drafter_stores
    (slots,) = prefix.slots[pages].values()
    assert len(slots) == 32 if ending == "whole block" else len(slots) > len(prompt)
    assert slots.all()


def test_tokens_that_wait_to_become_context_hold_only_their_own_taps():
    llm = drafting(folder("nanbeige"), folder("nanbeige-dspark"), cost=1e9)
    drafter = llm.engine.scheduler.speculator.second_model
    held = []
    on_commit = drafter.on_commit
    drafter.on_commit = lambda node: on_commit(node) or held.append(node.visits)
    llm.generate([[1, 2, 3]] * 4, **SAMPLED | {"max_tokens": 5})
    assert held
    for (taps,) in held:
        owner = taps if taps.base is None else taps.base
        assert owner.size == len(drafter._spec.taps) * llm.spec.width


def test_a_long_copy_is_followed_no_further_than_a_pass_has_room():
    llm = with_costs(looplm.LLM(folder("nanbeige"), drafter=folder("nanbeige-dspark")))
    tree = llm.engine.scheduler.speculator.tree
    tree.rates.estimate = lambda kind, prior: 0.999 if kind[0] == "copy" else 0
    offers = spy(tree, "offer")
    starts = spy(tree, "starting")
    llm.engine.add(llm.prepare([7] * 20, max_tokens=400, logit_bias={7: 100}, temperature=0).sequence)
    while not any(nodes for _, nodes in starts):
        llm.engine.step()
    assert MAX_ROWS // 2 < max(node.position for (node, *_), _ in offers) - 20 <= MAX_ROWS
