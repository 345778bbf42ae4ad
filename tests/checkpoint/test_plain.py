"""Unlooped families, against transformers."""

import pytest
import torch
import transformers
from support import logprob_table, random_ids

import looplm
from looplm.checkpoint.locate import locate

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = {"vocab_size": 96, "hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "head_dim": 16}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
STRETCHED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}),
        (
            "llama",
            {"rope_parameters": STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
        ),
        ("qwen3", {}),
        ("qwen3", {"rope_parameters": STRETCHED | {"rope_type": "yarn"}}),
        ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
        ("qwen3_moe", EXPERTS | {"norm_topk_prob": False}),
    ],
)
def test_logits(family, settings, tmp_path):
    torch.manual_seed(0)
    oracle = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **SHAPE, **settings)
    )
    for parameter in oracle.eval().requires_grad_(False).parameters():
        parameter += 0.15 * torch.randn_like(parameter)
    oracle.save_pretrained(tmp_path)
    ids = random_ids(1, 40, vocab=96)
    want = oracle(ids).logits
    torch.testing.assert_close(looplm.load(tmp_path)(ids).logits, want, atol=1e-4, rtol=0)
    (result,) = looplm.LLM(tmp_path).generate(ids, max_tokens=0, prompt_logprobs=96)
    torch.testing.assert_close(logprob_table(result.prompt_logprobs), want[0, :-1].log_softmax(-1), atol=1e-4, rtol=0)


@pytest.mark.hub
def test_a_hub_model_continues_and_chats_as_transformers_does():
    oracle = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(SMOL)  # reads tokenizer.json as it stands
    llm, options = looplm.LLM(SMOL, torch.float32), {"max_tokens": 24, "temperature": 0}
    text, chat = "In 1969, three astronauts", [{"role": "user", "content": "What is the capital of France?"}]
    prompts = tokenizer(text), tokenizer.apply_chat_template(chat, add_generation_prompt=True)
    results = llm.generate([text], **options)[0], llm.chat(chat, **options)
    for prompt, result in zip(prompts, results, strict=True):
        ids = torch.tensor([prompt["input_ids"]])
        want = oracle.generate(ids, max_new_tokens=24, do_sample=False)[0, ids.shape[1] :]
        assert result.token_ids == want.tolist()
        assert result.text == tokenizer.decode(want, skip_special_tokens=True)
    assert "Paris" in result.text


@pytest.mark.hub
def test_a_cached_hub_model_opens_without_a_progress_bar(capfd):
    for _ in range(2):
        capfd.readouterr()
        locate(SMOL, ["config.json", "tokenizer_config.json"])
    assert capfd.readouterr() == ("", "")
