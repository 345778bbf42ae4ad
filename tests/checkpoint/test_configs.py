"""Configs as people have them, against transformers on the same folder."""

import json
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support import edited, expected, logprob_table, random_ids

import looplm

IDS = random_ids(1, 24, vocab=64)
SHAPE = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "head_dim": 8}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def saved(folder, family, saving=None, **changes):
    torch.manual_seed(0)
    changes = (EXPERTS if family == "qwen3_moe" else {}) | changes
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **SHAPE | changes))
    for parameter in model.requires_grad_(False).parameters():
        parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, **saving or {})
    return model


def rewrite(folder, drop=(), **changes):
    values = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: values[key] for key in values if key not in drop}))


def oracle_logits(folder, ids=IDS):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(ids).logits.detach()


def assert_as_transformers(folder, ids=IDS):
    torch.testing.assert_close(looplm.load(folder)(ids).logits, oracle_logits(folder, ids), atol=2e-4, rtol=0)


def scaling(rope_type, optional=None, **required):
    return st.fixed_dictionaries({"rope_type": st.just(rope_type), **required}, optional=optional)


FACTOR = st.sampled_from([1.5, 2, 8.0])
ORIGINAL = {"original_max_position_embeddings": st.sampled_from([24, 32])}
PER_PAIR = st.lists(FACTOR, min_size=4, max_size=4)
YARN = {"beta_fast": st.just(4.0), "beta_slow": st.just(0.5), "attention_factor": st.sampled_from([None, 1.3])}
YARN |= {"mscale": st.just(2.0), "mscale_all_dim": st.just(0.7), "truncate": st.sampled_from([None, False, True])}
SCALINGS = {
    "default": scaling("default"),
    "linear": scaling("linear", factor=FACTOR),
    "dynamic": scaling("dynamic", factor=FACTOR),
    "yarn": scaling("yarn", YARN | ORIGINAL, factor=FACTOR),
    "llama3": scaling("llama3", factor=FACTOR, low_freq_factor=st.just(1), high_freq_factor=st.just(4.0), **ORIGINAL),
    "longrope": scaling("longrope", {"factor": FACTOR}, short_factor=PER_PAIR, long_factor=PER_PAIR, **ORIGINAL),
    "proportional": scaling("proportional", {"factor": FACTOR}, partial_rotary_factor=st.sampled_from([0.3, 0.5])),
}
WINDOW = {"use_sliding_window": st.booleans(), "sliding_window": st.sampled_from([None, 3, 7])}
BY_LAYER = WINDOW | {"max_window_layers": st.integers(0, 3)}
DENSE_LAYERS = {"mlp_only_layers": st.sampled_from([None, [1]]), "decoder_sparse_step": st.integers(1, 2)}
FAMILIES = {
    "llama": {"attention_bias": st.booleans(), "mlp_bias": st.booleans()},
    "mistral": {"sliding_window": WINDOW["sliding_window"]},
    "ministral": {"sliding_window": st.sampled_from([3, 7])},
    "olmo2": {"attention_bias": st.booleans()},
    "smollm3": {"no_rope_layer_interval": st.integers(1, 4), "pad_token_id": st.just(0)},
    "qwen2": BY_LAYER,
    "qwen3": BY_LAYER | {"attention_bias": st.booleans()},
    "qwen3_moe": WINDOW | {"attention_bias": st.booleans(), "norm_topk_prob": st.booleans()} | DENSE_LAYERS,
}
ANY_FAMILY = {
    "tie_word_embeddings": st.booleans(),
    "num_key_value_heads": st.sampled_from([1, 2, 4]),
    "rms_norm_eps": st.sampled_from([1e-6, 0.01]),
    "hidden_act": st.sampled_from(["silu", "swish"]),
}


@pytest.mark.parametrize("rope_type", SCALINGS)
@settings(max_examples=8)
@given(data=st.data())
def test_a_drawn_config_gives_transformers_logits(rope_type, data):
    family = data.draw(st.sampled_from(list(FAMILIES)))
    rope = data.draw(SCALINGS[rope_type])
    theta = data.draw(st.sampled_from([100, 1e4]))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        saving = {"max_shard_size": data.draw(st.sampled_from(["30KB", "1GB"]))}
        saved(folder, family, saving, **data.draw(st.fixed_dictionaries(ANY_FAMILY | FAMILIES[family])))
        if data.draw(st.booleans(), label="as transformers 4 spells it"):
            rope[data.draw(st.sampled_from(["type", "rope_type"]))] = rope.pop("rope_type")
            rewrite(folder, ["rope_parameters", "layer_types"], rope_scaling=rope, rope_theta=theta)
        else:
            rewrite(folder, rope_parameters=rope | {"rope_theta": theta})
        with warnings.catch_warnings(action="error", category=looplm.LooplmWarning):
            assert_as_transformers(folder)


SLIDING = {"use_sliding_window": True, "sliding_window": 5}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", SLIDING | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}),
        ("qwen2", SLIDING | {"max_window_layers": 1}),
        ("qwen3_moe", SLIDING | {"mlp_only_layers": [0]}),
        ("mistral", {"sliding_window": 5}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    ],
)
def test_the_engine_honours_windows_and_biases(tmp_path, family, changes):
    saved(tmp_path, family, **changes)
    (result,) = looplm.LLM(tmp_path).generate(IDS, max_tokens=0, prompt_logprobs=64)
    want = oracle_logits(tmp_path)[0, :-1].log_softmax(-1)
    torch.testing.assert_close(logprob_table(result.prompt_logprobs), want, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "rope", [{"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}, {"type": "linear", "factor": 2.0}]
)
def test_scaling_that_a_user_adds_lengthens_the_context(tmp_path, rope):
    saved(tmp_path, "qwen3")
    rewrite(tmp_path, ["rope_parameters"], rope_scaling=rope)
    assert looplm.load(tmp_path).spec.context == 128
    assert_as_transformers(tmp_path, random_ids(1, 128, vocab=64))


def test_a_retrofit_keeps_its_context_despite_the_block_size_that_it_inherits(tmp_path):
    assert looplm.load(edited(tmp_path, "retrofit-llama", block_size=1024)).spec.context == 2048


def test_floats_for_whole_numbers_and_nulls_for_defaults(tmp_path):
    saved(tmp_path, "llama")
    want = looplm.load(tmp_path).spec
    rewrite(tmp_path, max_position_embeddings=64.0, head_dim=None, rope_scaling=None, mlp_bias=0, eos_token_id=2.0)
    assert looplm.load(tmp_path).spec == want


def test_a_head_that_was_trained_apart_is_kept_although_the_config_ties_it(tmp_path, monkeypatch):
    monkeypatch.setattr("looplm.checkpoint.tensors._COMPARED_AT_ONCE", 100)
    saved(tmp_path, "llama")
    rewrite(tmp_path, tie_word_embeddings=True)
    assert_as_transformers(tmp_path)
    weights = {name: value.clone() for name, value in load_file(tmp_path / "model.safetensors").items()}
    for change in (0, 1):
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
        weights["lm_head.weight"][-1, -1] += change
        save_file(weights, tmp_path / "model.safetensors")
        assert looplm.load(tmp_path).spec.tied_head == (not change)


def test_a_tied_model_that_was_saved_without_its_head(tmp_path):
    saved(tmp_path, "qwen3", tie_word_embeddings=True).model.save_pretrained(tmp_path)
    assert_as_transformers(tmp_path)


def test_experts_in_one_tensor(tmp_path):
    saved(tmp_path, "qwen3_moe", {"save_original_format": False})
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert_as_transformers(tmp_path)


def test_a_single_file_wins_over_a_stale_index_and_its_shards(tmp_path):
    saved(tmp_path, "llama", {"max_shard_size": "30KB"})
    shards = [load_file(path) for path in tmp_path.glob("model-*")]
    save_file({name: 2 * value for shard in shards for name, value in shard.items()}, tmp_path / "model.safetensors")
    assert_as_transformers(tmp_path)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("huginn", {"test_time_noise": 0, "test_time_noise_type": "fixed", "tie_word_embeddings": True}),
        ("nanbeige", {"depth_attention_recent_window": 0, "ngram_mod_force_prime": False, "emb_tp_num": None}),
        ("loopie", {"use_qk_norm": True, "qkv_bias": False, "shared_expert_intermediate_size": 0}),
        ("ouro", {"keys_to_ignore_at_inference": ["past_key_values"], "loopedtf_kv_policy": "full"}),
    ],
)
@pytest.mark.filterwarnings("error::looplm.LooplmWarning")
def test_inert_keys_pass_in_silence(tmp_path, name, keys):
    model = looplm.load(edited(tmp_path, name, **keys), initial_state="zeros")
    torch.testing.assert_close(model(expected(name)["input_ids"]).logits, expected(name)["logits"], atol=1e-4, rtol=0)


def test_unknown_keys_are_named_once(tmp_path):
    saved(tmp_path, "qwen3")
    rope = {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4, "attn_factor": 0.9}
    rewrite(tmp_path, rope_parameters=rope, lab_notebook="page 3")
    with pytest.warns(looplm.LooplmWarning) as heard:
        assert_as_transformers(tmp_path)
        looplm.LLM(tmp_path)
    (message,) = [str(each.message) for each in heard if each.category is looplm.LooplmWarning]
    assert "lab_notebook, rope_parameters.attn_factor" in message


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("ministral", {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention", "full_attention"]}),
        ("olmo2", {}),
        ("smollm3", {"no_rope_layers": [1, 0, 1], "pad_token_id": 0}),
    ],
)
def test_llamas_relatives_give_transformers_logits_with_or_without_their_defaults(tmp_path, family, changes):
    saved(tmp_path, family, **changes)
    assert_as_transformers(tmp_path)
    rewrite(tmp_path, drop=["rope_parameters", "rms_norm_eps", "tie_word_embeddings", "max_position_embeddings"])
    assert_as_transformers(tmp_path)


def test_a_value_head_is_passed_over_and_an_adapter_is_named(tmp_path):
    saved(tmp_path, "llama")
    path = tmp_path / "model.safetensors"
    tensors = {name: value.clone() for name, value in load_file(path).items()}
    save_file(tensors | {"v_head.summary.weight": torch.ones(1, 32)}, path, {"format": "pt"})
    assert_as_transformers(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.warns(looplm.LooplmWarning, match="adapter"):
        looplm.load(tmp_path)
