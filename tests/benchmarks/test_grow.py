import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.peers.eager import Eager
from benchmarks.standins import grow

OURO, NANBEIGE = grow.SOURCES


def read_config(folder: Path) -> dict:
    return json.loads((folder / "config.json").read_text())


def grow_a_little(name: str, out: Path, **changes: int) -> tuple[Path, list[int]]:
    small, recorded = grow.SOURCES[name]
    config = read_config(small)
    expected = load_file(recorded)
    # Three query heads to a KV head is more than either small model has, so Ouro's second head must move.
    shape = {"hidden_size": 384, "intermediate_size": 800, "num_attention_heads": 6, "num_key_value_heads": 2}
    config |= shape | {"num_hidden_layers": config["num_hidden_layers"] + 1, "vocab_size": 4200} | changes
    grow.grow(small, config, expected["never_row"], out)
    return small, expected["greedy_ids"].tolist()


@pytest.mark.parametrize("name", grow.SOURCES)
def test_the_grown_model_passes_its_check(name: str, tmp_path: Path) -> None:
    small, ids = grow_a_little(name, tmp_path / "grown")
    assert grow.check(small, tmp_path / "grown", ids)["logit_error"] < 0.1


@pytest.mark.parametrize("name", grow.SOURCES)
def test_growing_is_exact_when_the_gains_need_no_rounding(name: str, tmp_path: Path) -> None:
    small, ids = grow_a_little(name, tmp_path / "grown", hidden_size=1024)  # four times as wide: gains are halved
    logits = Eager(tmp_path / "grown", torch.float32).logits(ids[:32])
    torch.testing.assert_close(logits[:, :4096], Eager(small, torch.float32).logits(ids[:32]), atol=1e-3, rtol=0)


def test_the_check_notices_another_model() -> None:
    with pytest.raises(AssertionError, match="logit_error"):
        grow.check(grow.SOURCES[OURO][0], grow.SOURCES[NANBEIGE][0], list(range(16)))


def test_the_folder_is_an_ordinary_checkpoint_padded_with_noise(tmp_path: Path) -> None:
    out = tmp_path / "grown"
    small, _ = grow_a_little(OURO, out, eos_token_id=4199)
    assert list(tmp_path.iterdir()) == [out]
    assert (out / "tokenizer.json").read_bytes() == (small / "tokenizer.json").read_bytes()
    assert read_config(out)["eos_token_id"] == read_config(small)["eos_token_id"]

    weight_map = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    weights = {name: load_file(out / file)[name] for name, file in weight_map.items()}
    assert len(weights) == 3 * 11 + 5
    assert weights["model.layers.2.self_attn.o_proj.weight"].shape == (384, 768)
    for name, tensor in weights.items():
        assert tensor.dtype == torch.bfloat16
        if tensor.ndim == 2 and name.split(".")[-2] not in grow.WRITES_RESIDUAL:
            assert (tensor == 0).float().mean() < 0.001, name


@pytest.mark.parametrize("change", [{"head_dim": 64}, {"num_hidden_layers": 1}])
def test_a_shape_that_would_change_the_logits_is_refused(change: dict, tmp_path: Path) -> None:
    with pytest.raises(ValueError, match="growing cannot"):
        grow_a_little(OURO, tmp_path / "grown", **change)
    assert not list(tmp_path.iterdir())
