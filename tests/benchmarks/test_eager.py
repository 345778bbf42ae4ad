import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.peers.eager import Eager

FIXTURES = Path(__file__).parent.parent / "fixtures"


@pytest.mark.parametrize("name", ["ouro", "nanbeige", "nanbeige-skip-loop-norm"])
def test_logits_match_the_authors_code(name: str) -> None:
    expected = load_file(FIXTURES / f"expected/{name}.safetensors")
    model = Eager(FIXTURES / name, torch.float32)
    for ids, logits in zip(expected["input_ids"], expected["logits"], strict=True):
        torch.testing.assert_close(model.logits(ids.tolist()), logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["ouro", "nanbeige"])
def test_cached_decoding_gives_the_recorded_greedy_tokens(name: str) -> None:
    expected = load_file(FIXTURES / f"expected/{name}.safetensors")["greedy_ids"].tolist()
    model = Eager(FIXTURES / name, torch.float32)
    ids = expected[:8]
    cache = {}
    start = 0
    while len(ids) < len(expected):
        ids.append(int(model.next_logits(ids[start:], start, cache).argmax()))
        start = len(ids) - 1
    assert ids == expected


def test_run_is_one_prefill_and_then_single_tokens(monkeypatch: pytest.MonkeyPatch) -> None:
    model = Eager(FIXTURES / "ouro", torch.bfloat16)
    calls = []
    next_logits = model.next_logits

    def recorded(ids: list[int], start: int, cache: dict) -> torch.Tensor:
        calls.append((start, len(ids)))
        return next_logits(ids, start, cache)

    monkeypatch.setattr(model, "next_logits", recorded)
    model.run([5, 6, 7], new_tokens=3)
    assert calls == [(0, 3), (3, 1), (4, 1)]


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.mark.parametrize(
    ("model_type", "options"),
    [("llama", {"tie_word_embeddings": True, "rope_parameters": LLAMA3_ROPE}), ("qwen3", {"head_dim": 16})],
)
def test_plain_models_match_transformers(model_type: str, options: dict, tmp_path: Path) -> None:
    transformers = pytest.importorskip("transformers")
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=64, num_hidden_layers=2, initializer_range=0.2, **shape, **options
    )
    torch.manual_seed(0)
    reference = transformers.AutoModelForCausalLM.from_config(config).eval()
    reference.save_pretrained(tmp_path)
    ids = torch.randint(64, (1, 20))
    logits = Eager(tmp_path, torch.float32).logits(ids[0].tolist())
    torch.testing.assert_close(logits, reference(ids).logits[0], atol=1e-4, rtol=0)


def test_other_model_types_are_refused(tmp_path: Path) -> None:
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "huginn_raven"}))
    with pytest.raises(ValueError, match="huginn_raven"):
        Eager(tmp_path, torch.float32)
