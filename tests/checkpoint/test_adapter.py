"""Adapters that PEFT wrote, against PEFT's own forward pass."""

import json
import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import greedy, random_oracle
from support import folder, random_ids

import looplm
from looplm.checkpoint.adapter import _Updated
from looplm.checkpoint.opening import open_source
from looplm.checkpoint.translation import read_spec

IDS = random_ids(1, 20, vocab=64)
pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:peft", "ignore::RuntimeWarning:peft", "error::looplm.LooplmWarning"
)


def adapted(root, family="llama", base=None, tokens=None, **options):
    """Saves a base and a trained-looking adapter under `root`, and returns PEFT's model as it loads them."""
    random_oracle(family, **base or {}).save_pretrained(root / "base")

    def opened():
        model = transformers.AutoModelForCausalLM.from_pretrained(root / "base")
        if tokens:
            model.resize_token_embeddings(tokens, mean_resizing=False)
        return model

    config = peft.LoraConfig(**{"task_type": "CAUSAL_LM", "r": 4, "target_modules": ["q_proj", "v_proj"]} | options)
    model = peft.get_peft_model(opened(), config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(root / "adapter")
    return peft.PeftModel.from_pretrained(opened(), root / "adapter").requires_grad_(False)


def assert_as_peft(root, oracle):
    logits = looplm.load(root / "adapter")(IDS).logits
    torch.testing.assert_close(logits, oracle(IDS).logits, atol=2e-4, rtol=0)
    assert not logits[..., :64].allclose(looplm.load(root / "base")(IDS).logits, atol=0.01)


def rewrite(adapter, **changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@settings(max_examples=15)
@given(
    family=st.sampled_from(["llama", "qwen2", "mistral", "qwen3", "dory", "hrm_text"]),
    tied=st.booleans(),
    options=st.fixed_dictionaries(
        {
            "target_modules": st.sampled_from(
                ["all-linear", ["k_proj", "gate_proj"], r".*\.1\..*_proj", ["o_proj", "embed_tokens"]]
            ),
            "lora_alpha": st.sampled_from([2, 16]),
            "use_rslora": st.booleans(),
            "use_dora": st.booleans(),
        },
        optional={
            "rank_pattern": st.just({"k_proj": 2, r"layers\.1\..*": 6}),
            "alpha_pattern": st.just({"^model.layers.1.mlp.gate_proj": 3, "gate_proj": 30, "o_proj": 5}),
            "modules_to_save": st.just(["lm_head"]),
        },
    ),
)
def test_any_lora(family, tied, options):
    with tempfile.TemporaryDirectory() as name:
        assert_as_peft(Path(name), adapted(Path(name), family, {"tie_word_embeddings": tied}, **options))


TIED = {"base": {"tie_word_embeddings": True}}
CASES = {
    "trained biases": {"family": "qwen2", "bias": "all"},
    "a bias in the LoRA": {"family": "qwen2", "lora_bias": True},
    "some layers": {"layers_to_transform": [1]},
    "whole norms": {"modules_to_save": ["input_layernorm", "norm"]},
    "the head alone of a tied pair": TIED | {"target_modules": ["lm_head"]},
    "the embedding alone of a tied pair": TIED | {"modules_to_save": ["embed_tokens"]},
    "a tie kept in whole tensors": TIED | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "a tie kept in factors": TIED | {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "added tokens": {"tokens": 70, "modules_to_save": ["embed_tokens", "lm_head"]},
    "added tokens, tied and untrained": TIED | {"tokens": 70},
}


@pytest.mark.parametrize("case", CASES)
def test_what_else_an_adapter_may_hold(case, tmp_path):
    assert_as_peft(tmp_path, adapted(tmp_path, **CASES[case]))


def test_a_kept_tie_is_found_with_one_merge_of_each_side(tmp_path, monkeypatch):
    adapted(tmp_path, **CASES["a tie kept in factors"])
    monkeypatch.setattr("looplm.checkpoint.tensors._COMPARED_AT_ONCE", 64)
    with patch.object(_Updated, "_merged", autospec=True, side_effect=_Updated._merged) as merge:
        assert open_source(tmp_path / "adapter").spec.tied_head
    assert merge.call_count == 2


def test_the_engine_gives_pefts_tokens_and_notices_a_new_adapter(tmp_path):
    prompt = IDS[0].tolist()
    options = {"max_tokens": 16, "temperature": 0, "ignore_eos": True}
    tokens, _ = greedy(adapted(tmp_path), prompt, 16)
    adapter = tmp_path / "adapter"
    assert looplm.LLM(adapter).generate([prompt], **options)[0].token_ids == tokens
    assert looplm.LLM(tmp_path / "base", drafter=adapter).generate([prompt], **options)[0].token_ids != tokens
    assert read_spec(adapter) == read_spec(tmp_path / "base")

    def quantized():
        return looplm.LLM(adapter, quantize="int8").generate([prompt], logprobs=0, **options)[0].logprobs

    before = quantized()
    rewrite(adapter, lora_alpha=32)
    assert quantized() != before


def test_the_precision_is_the_bases_and_merging_rounds_nothing(tmp_path):
    adapted(tmp_path)
    random_oracle("llama").bfloat16().save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32)
    assert open_source(tmp_path / "adapter").dtype == torch.bfloat16
    assert_as_peft(tmp_path, peft.PeftModel.from_pretrained(base, tmp_path / "adapter"))


def test_the_adapters_own_files_win_and_the_base_gives_the_rest(tmp_path):
    oracle = adapted(tmp_path)
    adapter = tmp_path / "adapter"
    shutil.copy(folder("trained-ouro") / "tokenizer.json", tmp_path / "base")
    (tmp_path / "base" / "chat_template.jinja").write_text("base")
    (adapter / "chat_template.jinja").write_text("tuned")
    shutil.copy(tmp_path / "base" / "config.json", adapter)  # as some trainers do
    rewrite(adapter, base_model_name_or_path="../base")
    companions = open_source(adapter).companions
    assert companions["chat_template.jinja"] == b"tuned"
    assert companions["tokenizer.json"] == (tmp_path / "base" / "tokenizer.json").read_bytes()
    assert_as_peft(tmp_path, oracle)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"hidden_size": 48}, r"q_proj.lora_A.weight has shape \[4, 32\], not \[4, 48\]"),
        ({"num_hidden_layers": 2}, "the base has no model.layers.2.self_attn.q_proj.weight"),
        ({"num_hidden_layers": 4}, "it has nothing for model.layers.3.self_attn.q_proj"),
    ],
)
def test_an_adapter_for_another_base_gets_one_line(other, cause, tmp_path):
    adapted(tmp_path)
    random_oracle("llama", **other).save_pretrained(tmp_path / "base")
    with pytest.raises(looplm.LooplmError, match=f"^the adapter .* is for another base than .*{cause}$"):
        looplm.load(tmp_path / "adapter")


def test_what_is_not_implemented_or_not_there_is_named(tmp_path):
    adapted(tmp_path)
    adapter = tmp_path / "adapter"
    original = (adapter / "adapter_config.json").read_text()
    refused = [
        ({"peft_type": "IA3"}, "peft_type"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
        ({"layer_replication": [[0, 2], [1, 3]]}, "layer_replication"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"use_dora": True}, "not those of one DoRA"),
        ({"alpha_pattern": {"q_proj(": 2}}, "no regular expression"),
        ({"lora_alpha": "16"}, "lora_alpha must be"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path is missing"),
        ({"base_model_name_or_path": str(tmp_path / "moved")}, "base_model_name_or_path in .*no such folder"),
        ({"base_model_name_or_path": str(adapter)}, "is an adapter too"),
        ({"base_model_name_or_path": "base.gguf"}, "not into a GGUF file"),
        ({"base_model_name_or_path": "demo"}, "the base has no model.layers"),
        ({"base_model_name_or_path": "owner/name", "revision": "v2"}, "revision"),
    ]
    for changes, named in refused:
        rewrite(adapter, **changes)
        with pytest.raises(looplm.LooplmError, match=named):
            looplm.load(adapter)
        (adapter / "adapter_config.json").write_text(original)

    rewrite(adapter, use_future=True, use_other=False)
    with pytest.warns(looplm.LooplmWarning, match="ignoring use_future, which"):
        looplm.load(adapter)
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(looplm.LooplmError, match="pickled"):
        looplm.load(adapter)
