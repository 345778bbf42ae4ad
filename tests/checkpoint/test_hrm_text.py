"""HRM-Text, against transformers."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
import tokenizers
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
from looplm.data import NO_LOSS, Batch
from looplm.train.methods import own_method
from looplm.train.objective import NextToken
from looplm.train.unroll import Unrolling

IDS = random_ids(2, 20, vocab=64)
IN_PROMPT = (torch.arange(20) < torch.tensor([[13], [4]])).long()
PROMPT = IDS[0].tolist()
GREEDY = {"max_tokens": 16, "temperature": 0, "seed": 0, "ignore_eos": True, "logprobs": 64}
RELEASED = FIXTURES / "released-configs" / "HRM-Text-1B"
SMALL = {"num_hidden_layers": 2, "embedding_scale": 3.0, "max_position_embeddings": 256}
TAGS = [f"<|{tag}|>" for tag in ("im_start", "im_end", "object_ref_start", "object_ref_end", "box_end", "quad_end")]
pytestmark = pytest.mark.filterwarnings("error::looplm.LooplmWarning")


def close(got, want):
    torch.testing.assert_close(got, want, atol=1e-3, rtol=0)


def assert_loads_as(folder, oracle):
    close(looplm.load(folder)(IDS, prompt_mask=IN_PROMPT).logits, oracle(IDS, token_type_ids=IN_PROMPT).logits)


@pytest.fixture(scope="module")
def oracle():
    return random_oracle("hrm_text", **SMALL)


@pytest.fixture(scope="module")
def saved(oracle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hrm-text")
    oracle.save_pretrained(folder)
    return folder


def test_the_released_layout(saved, tmp_path):
    """Fused tensors, and a config that counts the layers of one stack."""
    shutil.copy(saved / "model.safetensors", tmp_path)
    assert "model.H_module.layers.1.attn.gqkv_proj.weight" in load_file(tmp_path / "model.safetensors")
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "head_dim": 8}
    config = json.loads((RELEASED / "config.json").read_text()) | sizes | {"num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_loads_as(tmp_path, transformers.HrmTextForCausalLM.from_pretrained(tmp_path, dtype=torch.float32))


@settings(max_examples=8)
@given(
    st.booleans(),
    st.fixed_dictionaries(
        {"num_hidden_layers": st.integers(1, 2), "H_cycles": st.integers(1, 3), "L_cycles": st.integers(1, 3)},
        optional={
            "initializer_range": st.just(0.1),
            "prefix_lm": st.booleans(),
            "mlp_bias": st.booleans(),
            "tie_word_embeddings": st.booleans(),
            "rms_norm_eps": st.just(0.01),
            "rope_parameters": st.builds(lambda: {"rope_type": "linear", "rope_theta": 50.0, "factor": 2.0}),
        },
    ),
)
def test_any_config_as_transformers_saves_it(fused, changes):
    oracle = random_oracle("hrm_text", **changes)
    with tempfile.TemporaryDirectory() as folder:
        oracle.save_pretrained(folder, save_original_format=fused)
        assert_loads_as(Path(folder), oracle)


@pytest.mark.parametrize("length", [20, 200])
def test_the_engine_speculates_to_transformers_tokens(saved, oracle, length):
    prompt = random_ids(length, vocab=64).tolist()
    tokens, logprobs = greedy(oracle, prompt, 16, token_type_ids=torch.ones(1, length, dtype=torch.long))
    (result,) = with_costs(looplm.LLM(saved, prefill_chunk=7)).generate([prompt], **GREEDY)
    assert result.token_ids == tokens
    close(logprob_table(result.logprobs), logprobs)
    assert result.stats.rows > result.stats.passes
    assert not greedy(oracle, prompt, 1)[1].allclose(logprobs[:1], atol=1e-2)  # a causal prompt would not pass


@pytest.mark.parametrize("precision", [{"dtype": "bfloat16"}, {"quantize": "int8"}, {"quantize": "int4"}], ids=str)
def test_every_precision_stays_near_and_speculation_changes_no_bit(tmp_path, precision):
    oracle = random_oracle("hrm_text", **SMALL)
    for name, parameter in oracle.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            parameter *= 0.1  # sixteen visits of full-sized noise would amplify any rounding
    oracle.save_pretrained(tmp_path)
    llm = with_costs(looplm.LLM(tmp_path, **precision))
    plain = looplm.LLM(tmp_path, speculate=False, **precision)
    assert llm.generate([PROMPT], **GREEDY) == plain.generate([PROMPT], **GREEDY)
    (scored,) = llm.generate([PROMPT], max_tokens=0, prompt_logprobs=64, score_from=13)
    want = oracle(IDS[:1], token_type_ids=IN_PROMPT[:1]).logits[0, 12:-1].log_softmax(-1)
    error = (logprob_table(scored.prompt_logprobs) - want).std() / want.std()
    assert error < (0.3 if precision.get("quantize") == "int4" else 0.05)


def test_the_training_loss_has_transformers_gradients(saved):
    oracle = transformers.HrmTextForCausalLM.from_pretrained(saved, dtype=torch.float32, L_bp_cycles=[3, 3])
    labels = IDS.masked_fill(IN_PROMPT.bool(), NO_LOSS)
    want = oracle(IDS, token_type_ids=IN_PROMPT, labels=labels).loss
    want.backward()
    model = looplm.load(saved).train()
    score = NextToken(own_method(model.spec), Unrolling(2))(model, (0, Batch(IDS[:, :-1], labels[:, 1:], None, None)))
    loss = score.total / (labels != NO_LOSS).sum()
    loss.backward()
    close(loss, want)
    close(model.embedding.grad, oracle.model.embed_tokens.weight.grad)
    for block, stack in ((0, oracle.model.L_module), (2, oracle.model.H_module)):
        close(model.stages[0].blocks[block].mixer.gate.weight.grad, stack.layers[0].self_attn.gate_proj.weight.grad)


def with_tokenizer(saved, folder, tags, **config):
    shutil.copytree(saved, folder)
    letters = {letter: index for index, letter in enumerate("abcdefgh \n")}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens(tags)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return looplm.LLM(folder)


def test_it_chats_in_its_prompt_format_unless_the_tokenizer_has_another(saved, tmp_path):
    llm = with_tokenizer(saved, tmp_path / "released", TAGS)
    chat = [
        {"role": role, "content": text}
        for role, text in (("system", "a"), ("user", "b"), ("assistant", "c"), ("user", "d"))
    ]
    direct = "<|im_start|><|object_ref_start|>"
    rendered = llm.tokenizer.render_chat(chat, enable_thinking=False)
    assert rendered == f"{direct}a\n\nb<|im_end|>c<|box_end|>{direct}d<|im_end|>"
    (raw,) = llm.generate("<|im_start|><|quad_end|><|object_ref_end|>d<|im_end|>", **GREEDY)
    (answer,) = llm.chat([chat[-1:]], **GREEDY)
    assert answer.token_ids == raw.token_ids
    assert llm.tokenizer.end_of_turn_ids == {llm.tokenizer.backend.token_to_id("<|box_end|>")}

    own = with_tokenizer(saved, tmp_path / "own", TAGS, chat_template="{{ messages[-1].content }}h")
    assert own.tokenizer.render_chat(chat) == "dh"
    assert not with_tokenizer(saved, tmp_path / "other", TAGS[:2]).tokenizer.has_chat_template


def test_the_release_plans_from_its_config():
    spec = read_spec(RELEASED)
    assert spec.prefix_lm
    assert plan.parameters(spec).total == 1_182_795_264
    assert plan.block_applications(spec) == 128
    assert plan.kv_bytes_per_token(spec) == 768 * 1024


@pytest.mark.parametrize("changes", [{"attention_bias": True}, {"hidden_act": "gelu"}, {"L_cycles": 0}], ids=str)
def test_what_would_be_another_function_is_refused_by_name(changes):
    with pytest.raises(looplm.LooplmError, match=next(iter(changes))):
        translate(json.loads((RELEASED / "config.json").read_text()) | changes)


def test_a_fused_tensor_of_the_wrong_size_is_refused(saved, tmp_path):
    shutil.copy(saved / "config.json", tmp_path)
    tensors = load_file(saved / "model.safetensors")
    name = "model.L_module.layers.0.attn.gqkv_proj.weight"
    save_file(tensors | {name: tensors[name][1:].clone()}, tmp_path / "model.safetensors")
    with pytest.raises(looplm.LooplmError, match=r"gqkv_proj.weight has shape \[127, 32\]"):
        looplm.load(tmp_path)
