"""Quantised weights: what they cost in accuracy, and their copy on disk."""

from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import edited, folder

import looplm
from looplm.ops.cpu.packing import PackedMatrix
from looplm.util.files import cache_root
from looplm.util.machine import in_words


def output(model):
    return looplm.LLM(model, quantize="int8").generate([[1, 2, 3]], max_tokens=8, seed=0, logprobs=2)


@pytest.mark.parametrize(("settings", "most"), [({}, 2e-4), ({"quantize": "int8"}, 2e-3), ({"quantize": "int4"}, 0.1)])
def test_kl_from_float32_over_generated_text(settings, most):
    llm = looplm.LLM(folder("trained-ouro"), **settings)
    (result,) = llm.generate([[300]], max_tokens=64, seed=0, ignore_eos=True, logprobs=1000)
    want = looplm.load(folder("trained-ouro"))(torch.tensor([[300, *result.token_ids[:-1]]])).logits[0].log_softmax(-1)
    divergences = []
    for got, exact in zip(result.logprobs, want.detach(), strict=True):
        ours, theirs = torch.tensor(list(got.values())).log_softmax(0), exact[list(got)].log_softmax(0)
        divergences.append((theirs.exp() * (theirs - ours)).sum())
    assert 0 < torch.stack(divergences).mean() < most


def test_the_default_is_the_checkpoints_own_precision_and_a_shared_matrix_is_stored_once():
    blocks = 2 * (4 * 256 * 256 + 3 * 256 * 768)
    head = 4096 * 256
    assert looplm.LLM(folder("trained-ouro")).weight_bytes == 2 * (blocks + head)
    assert looplm.LLM(folder("trained-ouro"), quantize="int4").weight_bytes == (blocks * 4.5 + head * 8.5) / 8
    assert len(list(cache_root().glob("*.weights"))) == 1


def test_the_copy_is_reused_unless_it_is_damaged_or_stale(tmp_path, monkeypatch):
    model = edited(tmp_path, "ouro")
    first = output(model)
    with monkeypatch.context() as patch:
        patch.setattr(PackedMatrix, "fill", Mock(side_effect=AssertionError("quantised again")))
        assert output(model) == first
    (copy,) = cache_root().glob("*.weights")
    copy.write_bytes(bytes(5000) + copy.read_bytes()[5000:])
    assert output(model) == first
    weights = {name: 2 * value for name, value in load_file(model / "model.safetensors").items()}
    save_file(weights, model / "model.safetensors")
    assert output(model) == output(looplm.load(model)) != first
    assert len(list(cache_root().glob("*.weights"))) == 1


def test_a_cache_that_cannot_be_written_costs_only_a_warning(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LOOPLM_CACHE", str(tmp_path / "file"))
    with pytest.warns(looplm.LooplmWarning, match="not cached"):
        assert output(folder("ouro")) == output(looplm.load(folder("ouro")))


@pytest.mark.parametrize("options", [{"halting": "kl"}, {"kv": "last-loop"}, {"dtype": "bfloat16"}])
def test_other_options_leave_the_copy_in_place(options, monkeypatch):
    first = output(folder("ouro"))
    looplm.LLM(folder("ouro"), quantize="int8", **options)
    monkeypatch.setattr(PackedMatrix, "fill", Mock(side_effect=AssertionError("quantised again")))
    assert output(folder("ouro")) == first


def test_a_folder_in_the_copys_place_costs_only_a_warning():
    first = output(folder("ouro"))
    (copy,) = cache_root().glob("*.weights")
    copy.unlink()
    copy.mkdir()
    with pytest.warns(looplm.LooplmWarning, match="not cached"):
        assert output(folder("ouro")) == first


@pytest.mark.parametrize("option", [{"dtype": "bfloat16"}, {"quantize": "int8"}, {"quantize": "int4"}])
def test_a_model_that_will_not_fit_names_the_mildest_option_that_would(option, monkeypatch):
    size = looplm.LLM(folder("ouro"), **option).weight_bytes
    monkeypatch.setattr("looplm.engine.weights.free_memory", lambda _: size * 1.2)
    ((name, value),) = option.items()
    with pytest.raises(looplm.LooplmError, match=f"is free; with {name} {value} it needs {in_words(size)}"):
        looplm.LLM(folder("ouro"), dtype="float32")
    monkeypatch.setattr("looplm.engine.weights.free_memory", lambda _: 1)
    with pytest.raises(looplm.LooplmError, match="even with quantize int4"):
        looplm.LLM(folder("ouro"))
