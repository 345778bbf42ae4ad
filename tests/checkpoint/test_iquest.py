"""IQuest-Coder Loop. transformers lacks it, so the oracle is its Llama, run twice with the second loop's attention."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from oracles import random_oracle
from safetensors.torch import load_file, save_file
from support import FIXTURES, logprob_table, random_ids, with_costs

import looplm
from looplm import plan
from looplm.checkpoint.translation import read_spec

WINDOW = 5


@pytest.fixture
def oracle(tmp_path):
    llama = random_oracle("llama")
    llama.save_pretrained(tmp_path)
    gates = {f"model.gate_projections.{layer}.weight": torch.randn(4, 8) for layer in range(3)}
    gates |= {f"model.gate_projections.{layer}.bias": torch.randn(4) for layer in range(3)}
    tensors = {name: value.clone() for name, value in load_file(tmp_path / "model.safetensors").items()}
    save_file(tensors | gates, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"model_type": "iquestloopcoder", "loop_num": 2, "loop_window_size": WINDOW}
    (tmp_path / "config.json").write_text(json.dumps(config))
    first_loop = {}

    def attention(module, q, k, v, _mask, **_):
        def attend(keys, values, window):
            back = torch.arange(q.shape[2])[:, None] - torch.arange(q.shape[2])
            return F.scaled_dot_product_attention(q, keys, values, (back >= 0) & (back < window), enable_gqa=True)

        is_first = module not in first_loop
        mixed = attend(*first_loop.setdefault(module, (k, v)), q.shape[2])
        if not is_first:
            weight, bias = (gates[f"model.gate_projections.{module.layer_idx}.{name}"] for name in ("weight", "bias"))
            gate = (q @ weight[:, :, None] + bias[:, None, None]).sigmoid()
            mixed = gate * mixed + (1 - gate) * attend(k, v, WINDOW)
        return mixed.transpose(1, 2), None

    transformers.AttentionInterface.register("two_loops", attention)
    llama.config._attn_implementation = "two_loops"
    llama.model.layers.extend(list(llama.model.layers))
    llama.config.num_hidden_layers = 6

    def logits(ids):
        first_loop.clear()
        return llama(ids, use_cache=False).logits

    return logits


def test_logits_and_greedy_tokens(oracle, tmp_path):
    ids = random_ids(1, 20, vocab=64)
    torch.testing.assert_close(looplm.load(tmp_path)(ids).logits, oracle(ids), atol=1e-4, rtol=0)
    llm = with_costs(looplm.LLM(tmp_path))
    (result,) = llm.generate(ids, max_tokens=24, temperature=0, ignore_eos=True, logprobs=64)
    want = oracle(torch.tensor([ids[0].tolist() + result.token_ids[:-1]]))[0, 19:]
    assert result.token_ids == want.argmax(-1).tolist()
    torch.testing.assert_close(logprob_table(result.logprobs), want.log_softmax(-1), atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("error::looplm.LooplmWarning")
def test_the_release_plans_from_its_config():
    spec = read_spec(FIXTURES / "released-configs" / "IQuest-Coder-V1-40B-Loop-Instruct")
    assert round(plan.parameters(spec).total / 1e9, 1) == 39.8
    assert plan.block_applications(spec) == 160
    assert plan.kv_bytes_per_token(spec) == 320 * 1024
