"""Our checkpoints under transformers' Auto classes, against the stored outputs and against our own forward pass."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import FIXTURES, expected, folder, lively, random_ids
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, DynamicCache

import looplm
import looplm.hf
from looplm import LooplmError

SAVED_BY_AN_EARLIER_RELEASE = FIXTURES / "formats" / "v1"
IDS = random_ids(2, 9)
MASK = torch.arange(9) >= torch.tensor([[0], [4]])
DESIGNS = {
    "ouro": ("ouro", {"halting": {"kind": "gate", "threshold": 0.6}}),
    "huginn": ("huginn", {"loops": 2}),
    "a rule that reads logits": ("huginn", {"loops": 3, "halting": {"kind": "argmax", "threshold": 1}}),
    "mor": ("mor-token", {}),
    "plt": ("plt", {"kv": "shared-window:3"}),
    "a recurrence with exits": ("lt2-linear", {"halting": "expert-choice"}),
    "tmlt": ("tmlt", {"loops": 2}),
    "loopie": ("loopie", {}),
    "dory": ("dory", {}),
    "inkling": ("inkling", {"loops": 2}),
    "a prompt both ways": ("nanbeige", {"prefix_lm": True}),
}


def close(got, want):
    torch.testing.assert_close(got, want, atol=2e-4, rtol=1e-4)


def pair(name, **changes):
    model = lively(name, size=1, **changes)
    return model, looplm.hf.wrap(model)


@pytest.mark.parametrize("path", sorted(SAVED_BY_AN_EARLIER_RELEASE.iterdir()), ids=lambda path: path.name)
@torch.no_grad()
def test_an_earlier_release_s_checkpoint_loads_and_what_is_saved_is_ours(path, tmp_path):
    stored = load_file(path / "expected.safetensors")
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    close(model(stored["input_ids"]).logits, stored["logits"])
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(looplm.load(tmp_path).state_dict(), looplm.load(path).state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("design", DESIGNS)
@torch.no_grad()
def test_generating_from_a_padded_batch_with_a_cache_gives_each_row_s_own_logits(design):
    name, changes = DESIGNS[design]
    ours, model = pair(name, **changes)
    result = model.generate(
        IDS, attention_mask=MASK, max_new_tokens=4, output_logits=True, return_dict_in_generate=True
    )
    assert result.cache.get_seq_length() == 12
    for row, padding in enumerate((0, 4)):
        ids = result.sequences[row : row + 1, padding:-1]
        want = ours(ids, prompt_mask=torch.arange(ids.shape[1])[None] < 9 - padding).logits[0, -4:]
        close(torch.stack(result.logits)[:, row], want)


def test_a_published_model_generates_what_its_authors_code_does():
    greedy = expected("ouro")["greedy_ids"].view(-1, 32)[:, :16]
    model = looplm.hf.wrap(looplm.load(folder("ouro")))
    assert model.generate(greedy[:, :8], max_new_tokens=8, do_sample=False, eos_token_id=None).equal(greedy)


@pytest.mark.parametrize("name", ["mor-token", "lt2-linear"])
def test_beam_search_and_assisted_decoding_reorder_and_crop_the_cache(name):
    _, model = pair(name)
    beams = {"attention_mask": MASK, "num_beams": 3, "max_new_tokens": 4}
    assert model.generate(IDS, **beams).equal(model.generate(IDS, use_cache=False, **beams))
    repeating = IDS[:1, :4].repeat(1, 3)
    plain = model.generate(repeating, max_new_tokens=5)
    assert model.generate(repeating, max_new_tokens=5, prompt_lookup_num_tokens=3).equal(plain)


@torch.no_grad()
def test_a_cache_can_be_continued_but_not_at_another_depth():
    ours, model = pair("ouro")
    cache = DynamicCache()
    model(IDS[:, :5], cache=cache, loops=2)
    close(model(IDS[:, 5:], cache=cache, loops=2).logits, ours(IDS, 2).logits[:, 5:])
    with pytest.raises(LooplmError, match="other loops"):
        model(IDS[:, :1], cache=cache)


def test_packed_texts_and_checkpointing_give_our_loss_and_gradients():
    ours, model = pair("mor-expert")
    ours.train()
    model.train().activation_checkpointing_enable()
    positions = torch.tensor([0, 1, 2, 3, 0, 1, 2, 3, 4]).expand(2, 9)
    logits = ours(IDS, positions=positions).logits
    want = torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), IDS[:, 1:])
    visits = []
    model.stages[0].blocks[0].register_forward_pre_hook(lambda *_: visits.append(None))
    got = model(IDS, position_ids=positions, labels=IDS).loss
    close(got, want)
    close(torch.autograd.grad(got, list(model.parameters())), torch.autograd.grad(want, list(ours.parameters())))
    assert len(visits) == 2


@torch.no_grad()
def test_options_reach_the_model_and_are_not_saved(tmp_path):
    ours, _ = pair("ouro")
    ours.save(tmp_path / "ours")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "ours", loops=3, exit_threshold=0.4)
    close(model(IDS).logits, ours(IDS, 3, exit_threshold=0.4).logits)
    close(model(inputs_embeds=model.get_input_embeddings()(IDS)).logits, model(IDS).logits)
    model.save_pretrained(tmp_path / "again", max_shard_size="100KB")
    assert "loops" not in json.loads((tmp_path / "again" / "config.json").read_text())
    close(looplm.load(tmp_path / "again")(IDS).logits, ours(IDS).logits)

    states = AutoModel.from_pretrained(tmp_path / "again")(IDS, output_hidden_states=True)
    close(states.last_hidden_state @ ours.head.weight.T, ours(IDS).logits)
    close(states.hidden_states[1:-1], tuple(state["hidden"] for state in ours(IDS, keep_states=True).states))
    halved = AutoModelForCausalLM.from_pretrained(tmp_path / "ours", dtype=torch.bfloat16)
    close(halved(IDS).logits.float(), looplm.load(tmp_path / "ours", "bfloat16")(IDS).logits)
    fresh = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path / "ours"))
    assert fresh(IDS, labels=IDS).loss.item() == pytest.approx(5.7, abs=0.5)


@pytest.mark.parametrize("name", ["huginn", "dory"])
@torch.no_grad()
def test_added_tokens_change_no_other_logit(name, tmp_path):
    ours, model = pair(name, loops=2)
    model.resize_token_embeddings(259, pad_to_multiple_of=8)
    model.save_pretrained(tmp_path)
    logits = looplm.load(tmp_path)(IDS).logits
    assert logits.shape[-1] == 264
    close(logits[..., :256], ours(IDS).logits)


@torch.no_grad()
def test_a_model_of_grids_gives_logits_and_does_not_generate():
    ours, model = pair("trm", loops=3)
    close(model(IDS).logits, ours(IDS).logits)
    with pytest.raises(LooplmError, match="looplm solve"):
        model.generate(IDS, max_new_tokens=1)


def test_a_damaged_or_newer_checkpoint_is_refused(tmp_path):
    path = shutil.copytree(SAVED_BY_AN_EARLIER_RELEASE / "ouro", tmp_path / "ouro")
    weights = {name: value.clone() for name, value in load_file(path / "model.safetensors").items()}
    del weights["head.weight"]
    save_file(weights, path / "model.safetensors")
    with pytest.raises(LooplmError, match=r"missing tensor head\.weight"):
        AutoModelForCausalLM.from_pretrained(path)
    config = json.loads((path / "config.json").read_text())
    (path / "config.json").write_text(json.dumps(config | {"format_version": 2}))
    with pytest.raises(LooplmError, match="upgrade looplm"):
        AutoModelForCausalLM.from_pretrained(path)
