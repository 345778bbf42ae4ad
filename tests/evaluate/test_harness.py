"""The back end against the harness's own Hugging Face one, on a Llama that both can load."""

import json
import shutil

import pytest
import torch
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from support import folder
from transformers import LlamaConfig, LlamaForCausalLM

from looplm import LooplmError
from looplm.evaluate import Harness, grid, sweep
from looplm.evaluate.harness_model import HarnessModel
from looplm.evaluate.report import table

OURO, CONTEXT = str(folder("trained-ouro")), 48
WORDS = ["king", "garden", "mother", "house", "little girl", "caf\u00e9"]
ASK = {"doc_to_text": "Q: {{text}}\nA:", "test_split": "train", "fewshot_split": "train"}
TASKS = {
    "choose": ASK
    | {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label", "num_fewshot": 1},
    "read": ASK | {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{text * 9}}"},
    "write": ASK
    | {
        "output_type": "generate_until",
        "doc_to_target": "text",
        "generation_kwargs": {"until": ["e"], "max_gen_toks": 8},
    },
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama")
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=4096, initializer_range=0.2, **shape)).save_pretrained(path)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(folder("trained-ouro") / name, path)
    return str(path)


@pytest.fixture(scope="module")
def backends(llama):
    return HarnessModel(llama, max_length=CONTEXT), HFLM(llama, device="cpu", max_length=CONTEXT, batch_size=1)


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    for name, value in [("HF_DATASETS_CACHE", tmp_path / "hub"), ("HF_HUB_OFFLINE", True)]:
        monkeypatch.setattr(f"datasets.config.{name}", value)
    rows = [{"text": f"The {word} said no. ", "choices": WORDS, "label": WORDS.index(word)} for word in WORDS]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": str(tmp_path / "rows.json")}}
    for name, config in TASKS.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps(config | source | {"task": name}))
    return {name: str(tmp_path / f"{name}.yaml") for name in TASKS}


def requests(*arguments):
    return [Instance("loglikelihood", {}, each, index) for index, each in enumerate(arguments)]


def test_log_likelihoods_are_equal(backends):
    prompt = "The king said"
    greedy = backends[0].llm.generate(prompt, max_tokens=1, temperature=0)[0].text
    pairs = [(prompt, greedy), (prompt, " no"), (prompt + " ", "no more"), ("", "Once"), ("long " * 99, "cut off")]
    ours, theirs = (backend.loglikelihood(requests(*pairs)) for backend in backends)
    assert [score for score, _ in ours] == pytest.approx([score for score, _ in theirs], abs=1e-3)
    assert [top for _, top in ours] == [top for _, top in theirs] == [True, False, False, False, False]


def test_rolling_log_likelihoods_are_equal(backends):
    texts = requests(("Short.",), (" ".join(WORDS * 20),))
    assert backends[0].loglikelihood_rolling(texts) == pytest.approx(backends[1].loglikelihood_rolling(texts), rel=1e-5)


def test_generations_are_equal(backends):
    settings = [
        {"until": ["e", "\n\n"], "max_gen_toks": 12},
        {"until": "never", "max_new_tokens": 9, "do_sample": False},
    ]
    asked = requests(*[(prompt, each) for prompt in ("The king", "A garden " * 50, "No") for each in settings])
    ours, theirs = (backend.generate_until(asked) for backend in backends)
    assert ours == theirs and len(set(ours)) > 4


def test_repeated_samples_differ_and_no_option_is_lost(backends):
    sampled = requests(*[("The", {"do_sample": True, "temperature": 1.0, "max_gen_toks": 4})] * 3)
    first = backends[0].generate_until(sampled)
    assert len(set(first)) == 3 and first == backends[0].generate_until(sampled)
    with pytest.raises(LooplmError, match="num_beams=4, which looplm does not apply"):
        backends[0].generate_until(requests(("The", {"num_beams": 4})))


@pytest.mark.parametrize("generation", [True, False])
def test_chat_prompts_are_equal(generation, backends):
    chat = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "The"}][: 2 - generation]
    assert len({backend.apply_chat_template(chat, generation) for backend in backends}) == 1


def test_tasks_get_equal_scores(llama, backends, tasks):
    (ours,) = sweep(Harness(",".join(tasks.values()), context=CONTEXT), grid(llama))
    manager = TaskManager(include_defaults=False)
    theirs = simple_evaluate(backends[1], tasks=list(tasks.values()), task_manager=manager)["results"]
    assert len(ours["metrics"]) == table([ours]).row_count == 6
    for name, metrics in ours["harness"].items():
        assert metrics == pytest.approx({key: theirs[name][key] for key in metrics}, rel=1e-4)
    assert ours["accuracy"] == theirs["choose"]["acc,none"]


def test_depth_and_exits_reach_the_engine(tasks):
    settings = grid(OURO, loops=1) + grid(OURO, exit_threshold=[0.0, None, 1.0])
    one, first, plain, never = sweep(Harness(tasks["read"], limit=1), settings, generated_tokens=0)
    assert one["harness"] == first["harness"] != plain["harness"] == never["harness"]
    assert [each["mean_depth"] for each in (one, first, plain, never)] == [1, 1, 4, 4]


def test_each_argument_of_the_harness_is_applied_or_refused(llama, backends):
    passed = {"batch_size": "auto", "max_batch_size": 8, "device": "cpu"}
    model = HarnessModel.create_from_arg_string(f"pretrained={llama},dtype=auto,trust_remote_code=True", passed)
    assert HarnessModel(model.llm, **passed).llm is model.llm
    for pretrained in (llama, model.llm):
        with pytest.raises(LooplmError, match="device must be"):
            HarnessModel.create_from_arg_obj({"pretrained": pretrained}, passed | {"device": "tpu"})
    with pytest.raises(LooplmError, match="no argument 'add_bos_token'"):
        HarnessModel(llama, add_bos_token=True)
    assert model.chat_template(True) == backends[1].chat_template(True)
    with pytest.raises(LooplmError, match="not 'rag'"):
        model.chat_template("rag")


def test_models_side_by_side_get_one_context(llama, tasks):
    reports = sweep(Harness(tasks["read"], limit=1), grid([llama, OURO], loops=1))
    assert [report["context"] for report in reports] == [2048, 2048]


def test_a_broken_task_gets_one_line(tasks, tmp_path):
    (tmp_path / "rows.json").unlink()
    with pytest.raises(LooplmError, match=r"could not run .*rows\.json"):
        list(sweep(Harness(tasks["read"]), grid(OURO)))
