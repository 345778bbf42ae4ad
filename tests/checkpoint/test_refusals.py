"""A checkpoint that we cannot run exactly is refused, in one line that names the cause."""

from unittest.mock import Mock

import pytest
import torch
from support import edited, folder

import looplm

NORM = "model.layers.1.input_layernorm.weight"


def refusal(model, **options):
    messages = set()
    for opener in (looplm.load, looplm.LLM):
        with pytest.raises(looplm.LooplmError) as caught:
            opener(model, **options)
        messages.add(str(caught.value))
    (message,) = messages
    assert "\n" not in message
    return message


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("nanbeige", "enable_double_loop_split", True),
        ("nanbeige", "loop_share_kv", True),
        ("nanbeige", "enable_depth_attention", True),
        ("nanbeige", "enable_hyper_connection", True),
        ("nanbeige", "rope_scaling", {"type": "yarn", "factor": 2}),
        ("nanbeige", "hidden_act", "gelu"),
        ("nanbeige", "num_loops", "2"),
        ("nanbeige", "num_loops", 0),
        ("nanbeige", "hidden_size", None),
        ("nanbeige", "num_loops", 2.5),
        ("huginn", "loopedtf_kv_policy", "shared_last"),
        ("nanbeige", "loopedtf_kv_policy", "shared_first"),
        ("nanbeige", "loopedtf_kv_sinks", 4),
        ("ouro", "layer_types", ["linear_attention"] * 3),
        ("ouro", "is_causal", False),
        ("ouro", "partial_rotary_factor", 0.5),
        ("ouro", "rope_parameters", {"full_attention": {"rope_theta": 10}}),
        ("huginn", "test_time_noise", 0.5),
        ("ouro", "early_exit_threshold", 0.5),
        ("ouro", "quantization_config", {"bits": 4}),
        ("ouro", "layer_loop_times", 2),
        ("huginn", "injection_type", "add"),
        ("loopie", "model_loop_times", 2),
        ("loopie", "rope_scaling", {"rope_type": "axial"}),
        ("loopie", "rope_scaling", {"rope_type": "linear", "factor": 2, "rope_theta": 5}),
    ],
)
def test_config_key(tmp_path, name, key, value):
    assert key in refusal(edited(tmp_path, name, **{key: value})).replace(str(tmp_path), "")


def test_a_bias_that_the_config_promises(tmp_path):
    assert "missing tensor model.layers.0.self_attn.q_proj.bias" in refusal(
        edited(tmp_path, "nanbeige", attention_bias=True)
    )


def test_an_unknown_model_type_lists_those_that_work(tmp_path):
    message = refusal(edited(tmp_path, "ouro", model_type="mamba"))
    assert all(word in message for word in ("mamba", "nanbeige", "huginn_raven", "qwen3"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda weights: weights.pop(NORM), f"missing tensor {NORM}"),
        (lambda weights: weights.update({"model.extra": torch.ones(2)}), "left-over tensor model.extra"),
        (lambda weights: weights.update({NORM: torch.ones(63)}), f"{NORM} has shape [63], not [64]"),
        (lambda weights: weights.update({NORM: torch.ones(64, dtype=torch.int8)}), f"{NORM} is I8"),
    ],
)
def test_tensor(tmp_path, change, cause):
    assert cause in refusal(edited(tmp_path, "nanbeige", change))


@pytest.mark.parametrize("file", ["model.safetensors", "config.json"])
@pytest.mark.parametrize("damage", ["truncated", "empty", "pointer", "absent"])
def test_damaged_file(tmp_path, file, damage):
    path = edited(tmp_path, "nanbeige") / file
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
    path.write_bytes({"truncated": path.read_bytes()[:-50], "pointer": pointer}.get(damage, b""))
    if damage == "absent":
        path.unlink()
    message = refusal(path.parent)
    assert file in message
    assert ("Git LFS" in message) == (damage == "pointer")


def test_a_path_that_is_no_folder(tmp_path):
    assert "no such folder" in refusal(tmp_path / "absent")
    assert "is a file" in refusal(folder("ouro") / "config.json")


def test_an_option_that_needs_weights_that_are_not_there():
    assert "share_weight" in refusal(folder("ouro"), kv="shared-window")


def test_a_model_larger_than_the_memory(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: Mock(available=1000))
    for opener in (looplm.load, looplm.LLM):
        with pytest.raises(looplm.LooplmError, match="of memory"):
            opener(folder("ouro"))
