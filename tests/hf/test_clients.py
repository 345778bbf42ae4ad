"""PEFT, TRL and lm-eval, as their users call them."""

import shutil

import peft
import pytest
import torch
from datasets import Dataset
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from oracles import random_oracle
from support import FIXTURES, lively, random_ids
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

import looplm
import looplm.hf
from looplm.evaluate.harness_model import HarnessModel
from looplm.train import train

RUN = FIXTURES / "training-state-1" / "run"  # saved by an earlier release, with a tokenizer and a chat template
VOCAB = looplm.load(RUN).spec.vocab_size
IDS = random_ids(2, 9, vocab=64)
CHATS = [
    {"messages": [{"role": "user", "content": "Who" + "?" * number}, {"role": "assistant", "content": "A frog."}]}
    for number in range(4)
]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def close(got, want):
    torch.testing.assert_close(got, want, atol=3e-4, rtol=1e-4)


def with_tokenizer(path):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(RUN / name, path)
    return str(path)


def saved(path, name, **changes):
    lively(name, size=1, vocab_size=VOCAB, loops=2, **changes).save(path)
    return with_tokenizer(path)


def sft(model, out, peft_config=None, **settings):
    small = {"max_steps": 3, "per_device_train_batch_size": 4, "learning_rate": 3e-3, "logging_steps": 1}
    plain = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True}
    config = SFTConfig(str(out), **small | plain | settings)
    trainer = SFTTrainer(model, config, train_dataset=Dataset.from_list(CHATS), peft_config=peft_config)
    trainer.train()
    return trainer, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@torch.no_grad()
def chat_loss(model, tokenizer):
    """Each chat alone, through our own forward pass."""
    losses = []
    for chat in CHATS:
        ids = tokenizer.apply_chat_template(chat["messages"], return_tensors="pt")["input_ids"]
        losses.append(torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:], reduction="none"))
    return torch.cat(losses).mean().item()


@pytest.mark.parametrize(("name", "lora"), [("ouro", False), ("dory", True), ("inkling", False)])
def test_sft_starts_from_our_loss_and_saves_a_model_of_ours(name, lora, tmp_path):
    base = saved(tmp_path / "base", name)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear") if lora else None
    trainer, losses = sft(base, tmp_path / "out", config)
    tokenizer = AutoTokenizer.from_pretrained(base)
    assert losses[0] == pytest.approx(chat_loss(looplm.load(base), tokenizer), abs=1e-3)
    trainer.save_model(tmp_path / "tuned")
    tuned = looplm.load(tmp_path / "tuned")
    assert chat_loss(tuned, tokenizer) < losses[-1] < losses[0]
    close(tuned(IDS).logits, trainer.model.eval()(input_ids=IDS).logits)


@pytest.mark.parametrize("name", ["huginn", "relaxed"])
@torch.no_grad()
def test_an_adapter_from_peft_is_the_same_merged_reloaded_and_in_looplm(name, tmp_path):
    base = saved(tmp_path / "base", name)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).eval()
    want = model(input_ids=IDS).logits
    assert not want.allclose(looplm.load(base)(IDS).logits, atol=0.1)
    assert model.generate(IDS, max_new_tokens=1, do_sample=False)[:, -1].equal(want[:, -1].argmax(-1))
    model.save_pretrained(tmp_path / "adapter")
    close(looplm.load(tmp_path / "adapter")(IDS).logits, want)
    close(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")(input_ids=IDS).logits, want)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    close(looplm.load(tmp_path / "merged")(IDS).logits, want)


def tuned_with_lora(base, out):
    data = out.parent / "text.txt"
    data.write_text("The frog sat on a log. " * 40)
    train(base, out, data=str(data), lora=2, lr=0.03, steps=2, batch=2, context=16, dtype="float32", sample=False)
    return looplm.load(out)(IDS).logits


@pytest.fixture
def without_plots(monkeypatch):
    monkeypatch.setattr("looplm.train.logs.Logs.plot", lambda self: None)


@pytest.mark.parametrize("family", ["ouro", "llama"])
@pytest.mark.usefixtures("without_plots")
def test_peft_loads_the_adapter_of_a_lora_run(family, tmp_path):
    if family == "llama":
        random_oracle(family, vocab_size=VOCAB, num_hidden_layers=2).save_pretrained(tmp_path / "base")
        base = with_tokenizer(tmp_path / "base")
    else:
        base = saved(tmp_path / "base", family)
    merged = tuned_with_lora(base, tmp_path / "run")
    assert not merged.allclose(looplm.load(base)(IDS).logits, atol=0.05)
    adapter = tmp_path / "run" / "adapter"
    close(peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)(IDS).logits, merged)
    close(looplm.load(adapter)(IDS).logits, merged)


@pytest.mark.usefixtures("without_plots")
def test_a_lora_run_leaves_a_users_adapter_alone(tmp_path):
    theirs = tmp_path / "run" / "adapter" / "adapter_config.json"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("{}")
    with pytest.warns(looplm.LooplmWarning, match="holds other files"):
        tuned_with_lora(str(RUN), tmp_path / "run")
    assert theirs.read_text() == "{}"


def test_lm_eval_s_own_back_end_scores_and_writes_as_our_engine_does():
    backends = HFLM(str(RUN), device="cpu", batch_size=2, dtype="float32"), HarnessModel(str(RUN))
    pairs = [("The king said", " no"), ("A", " long answer")]
    scored = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]
    theirs, ours = ([score for score, _ in backend.loglikelihood(scored)] for backend in backends)
    assert theirs == pytest.approx(ours, abs=1e-3)
    options = {"until": ["zzz"], "max_gen_toks": 4, "do_sample": False}
    asked = [Instance("generate_until", {}, (prompt, options), index) for index, (prompt, _) in enumerate(pairs)]
    assert backends[0].generate_until(asked) == backends[1].generate_until(asked)
