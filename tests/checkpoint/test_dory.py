"""Dory, against transformers."""

import json
import re
import tempfile
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import greedy, random_oracle
from safetensors.torch import load_file, save_file
from support import FIXTURES, logprob_table, random_ids, with_costs

import looplm
from looplm import plan
from looplm.checkpoint.translation import read_spec, translate
from looplm.train.head_loss import head_loss

IDS = random_ids(2, 20, vocab=64)
PROMPT = IDS[0].tolist()
GREEDY = {"max_tokens": 24, "temperature": 0, "seed": 0, "ignore_eos": True, "logprobs": 64}
RELEASED = FIXTURES / "released-configs" / "Dory1.0-4B"
pytestmark = pytest.mark.filterwarnings("error::looplm.LooplmWarning")


def close(got, want):
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)


def from_folder(folder, **changes):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **changes)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dory")
    random_oracle("dory").save_pretrained(folder)
    return folder


def as_released(name):
    """The release stores a block's attention and its MLP as two layers."""
    found = re.fullmatch(r"backbone\.layers\.(\d+)\.(\w+)(.*)", name)
    if not found:
        return name
    parts = {
        "self_attn": (0, "mixer"),
        "lambda_1": (0, "attn_alpha"),
        "mlp": (1, "mixer"),
        "lambda_2": (1, "mlp_alpha"),
    }
    half, part = parts[found[2]]
    return f"backbone.layers.{2 * int(found[1]) + half}.{part}{found[3]}"


@pytest.mark.parametrize("layout", ["released", "saved", "in memory"])
def test_each_layout_on_disk(layout, tmp_path):
    random_oracle("dory").save_pretrained(tmp_path, save_original_format=layout != "in memory")
    if layout == "released":
        tensors = {as_released(name): value for name, value in load_file(tmp_path / "model.safetensors").items()}
        assert {"backbone.layers.9.mlp_alpha", "backbone.layers.8.mixer.g_proj.weight"} < tensors.keys()
        save_file({name: value.clone() for name, value in tensors.items()}, tmp_path / "model.safetensors")
    close(looplm.load(tmp_path)(IDS).logits, from_folder(tmp_path)(IDS).logits)


YARN = {"rope_type": "yarn", "rope_theta": 5e4, "factor": 4.0, "original_max_position_embeddings": 32}


@settings(max_examples=10)
@given(
    st.fixed_dictionaries(
        {"n_input_layers": st.integers(0, 2), "n_output_layers": st.integers(0, 2)},
        optional={
            "n_recurrent_loops": st.integers(1, 5),
            "initializer_range": st.just(0.04),
            "ngpt_alpha_init": st.just(0.1),
            "attention_bias": st.booleans(),
            "mlp_bias": st.booleans(),
            "tie_word_embeddings": st.booleans(),
            "rope_parameters": st.builds(
                lambda: {
                    "full_attention": dict(YARN),
                    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
                }
            ),
        },
    )
)
def test_any_config(changes):
    oracle = random_oracle("dory", **changes)
    with tempfile.TemporaryDirectory() as folder:
        oracle.save_pretrained(folder)
        close(looplm.load(Path(folder))(IDS).logits, oracle(IDS).logits)


@pytest.mark.parametrize("loops", [1, 2, 4])
def test_the_engine_speculates_to_transformers_tokens_at_any_depth(saved, loops):
    tokens, logprobs = greedy(from_folder(saved, n_recurrent_loops=loops), PROMPT, 24)
    (result,) = with_costs(looplm.LLM(saved)).generate([PROMPT], loops=loops, **GREEDY)
    assert result.token_ids == tokens
    close(logprob_table(result.logprobs), logprobs)
    assert loops == 1 or result.passes_per_token < 0.9 * loops


def test_a_draft_is_what_the_model_gives_at_that_depth(saved):
    """So it has passed the coda. The first generated token's draft reads a prompt that ran the full depth."""
    llm = with_costs(looplm.LLM(saved))
    drafts = []
    logits_of = llm.engine.predictor.head.logits

    def recording(nodes, x):
        logits = logits_of(nodes, x)
        drafts.extend(torch.tensor(row) for node, row in zip(nodes, logits, strict=True) if node.only_drafts)
        return logits

    llm.engine.predictor.head.logits = recording
    (result,) = llm.generate([PROMPT], **GREEDY)

    oracle = from_folder(saved)
    cache = oracle(torch.tensor([PROMPT]), use_cache=True).cache
    oracle.config.n_recurrent_loops = 1
    close(drafts[0], oracle(torch.tensor([result.token_ids[:1]]), cache=cache).logits[0, 0].detach())


@pytest.mark.parametrize("chunk", [3, 64])
def test_the_shared_cache_reads_the_prompt_exactly_and_answers_token_by_token(tmp_path, chunk):
    oracle = random_oracle("dory", recurrent_kv_cache_mode="last_loop", n_recurrent_loops=3)
    oracle.save_pretrained(tmp_path)
    tokens, logprobs = greedy(oracle, PROMPT, 24)
    llm = looplm.LLM(tmp_path, prefill_chunk=chunk)
    for _ in range(2):  # the second time, on a cached prefix
        (result,) = llm.generate([PROMPT], **GREEDY)
        assert result.token_ids == tokens
        close(logprob_table(result.logprobs), logprobs)
    (other,) = looplm.LLM(tmp_path, kv="last-loop").generate([PROMPT], **GREEDY)
    assert not logprob_table(other.logprobs).allclose(logprobs, atol=1e-3)


@pytest.mark.parametrize("precision", [{"dtype": "bfloat16"}, {"quantize": "int8"}, {"quantize": "int4"}], ids=str)
def test_every_precision_stays_near_and_speculation_changes_no_bit(saved, precision):
    llm = with_costs(looplm.LLM(saved, **precision))
    assert llm.generate([PROMPT], **GREEDY) == looplm.LLM(saved, speculate=False, **precision).generate(
        [PROMPT], **GREEDY
    )
    (scored,) = llm.generate([PROMPT], max_tokens=0, prompt_logprobs=64)
    want = from_folder(saved)(IDS[:1]).logits[0, :-1].log_softmax(-1)
    error = (logprob_table(scored.prompt_logprobs) - want).std() / want.std()
    assert error < (0.3 if precision.get("quantize") == "int4" else 0.05)


def test_the_training_loss_has_transformers_gradients(saved):
    oracle = from_folder(saved)
    want = oracle(IDS, labels=IDS).loss
    want.backward()
    model = looplm.load(saved)
    (readout,) = model.readouts(IDS[:, :-1], [2])
    targets = IDS[:, 1:].flatten()
    loss, _ = head_loss(
        readout.hidden.flatten(0, 1), model.head.matrix(), targets, torch.ones(len(targets)) / len(targets)
    )
    loss.backward()
    close(loss, want)
    close(model.head.weight.grad, oracle.lm_head.weight.grad)
    close(model.head.gain.grad, oracle.lm_head.logit_scale.grad * oracle.config.initializer_range)
    close(model.stages[1].blocks[0].mixer.out.weight.grad, oracle.model.layers[1].self_attn.o_proj.weight.grad)


def test_the_release_plans_from_its_config():
    spec = read_spec(RELEASED)
    assert plan.parameters(spec).total == 3_975_229_440
    assert [plan.block_applications(spec, loops) for loops in (2, 4)] == [56, 96]
    assert plan.kv_bytes_per_token(spec) == 14 * 4096  # a quarter of the visits have no window
    assert [block.positions.theta for block in spec.block_specs[:4]] == [1e4, 1e4, 1e4, 1e7]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"attention_output_gate_logit_scale_init": 2.0}, "attention_output_gate_logit_scale_init"),
        ({"recurrent_kv_cache_mode": "first_loop"}, "recurrent_kv_cache_mode"),
        ({"n_input_layers": 15, "n_output_layers": 17}, "whole blocks"),
        ({"n_recurrent_layers": 38}, "n_recurrent_layers"),
        ({"layer_types": ["mlp", "full_attention"] * 36}, "layer_types"),
        ({"num_hidden_layers": 36}, "layer_types lists 72"),
        ({"rope_parameters": {"rope_theta": 1e4}}, "rope_parameters.sliding_attention.rope_theta is missing"),
        ({"hidden_act": "relu2"}, "hidden_act"),
        ({"initializer_range": 0}, "initializer_range"),
    ],
)
def test_what_would_be_another_function_is_refused_by_name(changes, named):
    with pytest.raises(looplm.LooplmError, match=named):
        translate(json.loads((RELEASED / "config.json").read_text()) | changes)
