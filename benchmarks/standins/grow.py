"""Grow a small trained model to a released model's shape, keeping its logits.

The result costs what the released model costs per pass, while drafts are accepted at the small model's rate.
"""

import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from benchmarks.peers.eager import Eager

FIXTURES = Path(__file__).parents[2] / "tests/fixtures"
SOURCES = {  # released name -> small model, its recorded outputs
    "Ouro-1.4B": (FIXTURES / "trained-ouro", FIXTURES / "expected/trained-ouro.safetensors"),
    "Nanbeige4.2-3B": (FIXTURES / "trained-nanbeige", FIXTURES / "expected/trained-nanbeige.safetensors"),
}

LOGIT_TOLERANCE = 0.15  # the only error is that the rescaled norm gains are rounded to bf16
SAME_ARGMAX_SHARE = 0.97
SPARE_LOGIT_GAP = 20.0  # even 160,000 spare words then hold under 0.04% of the best word's probability

WRITES_RESIDUAL = ("embed_tokens", "o_proj", "down_proj")


def grown(name: str, work: Path) -> Path:
    """The grown stand-in for a released model, made and checked on first use."""
    if name not in SOURCES:
        raise ValueError(f"cannot grow {name!r}: choose from {', '.join(SOURCES)}")
    out = work / name
    if not out.exists():
        small, recorded = SOURCES[name]
        expected = load_file(recorded)
        config = json.loads((FIXTURES / "released-configs" / name / "config.json").read_text())
        work.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=work) as staging:  # a model that fails its check must never be found later
            unchecked = Path(staging) / name
            grow(small, config, expected["never_row"], unchecked)
            check(small, unchecked, expected["greedy_ids"].tolist())
            unchecked.rename(out)
    return out


def check(small: Path, large: Path, ids: list[int]) -> dict[str, float]:
    """Assert that `large` predicts as `small` does, and return how closely."""
    wanted = Eager(small, torch.float32).logits(ids)
    logits = Eager(large, torch.float32, cast_on_use=True).logits(ids)
    real, spare = logits.tensor_split([wanted.shape[1]], dim=1)
    found = {
        "logit_error": float((real - wanted).abs().max()),
        "same_argmax": float((logits.argmax(1) == wanted.argmax(1)).float().mean()),
        "spare_gap": float((real.amax(1) - spare.amax(1)).min()) if spare.numel() else math.inf,
    }
    assert found["logit_error"] < LOGIT_TOLERANCE, found
    assert found["same_argmax"] >= SAME_ARGMAX_SHARE, found
    assert found["spare_gap"] > SPARE_LOGIT_GAP, found
    return found


def grow(small: Path, config: dict, never_row: Tensor, out: Path) -> None:
    """Write `small` at the shape of `config`, as a bf16 checkpoint folder that appears whole or not at all."""
    small_config = json.loads((small / "config.json").read_text())
    for key in ("model_type", "head_dim", "rope_theta", "total_ut_steps", "num_loops"):
        if config.get(key) != small_config.get(key):
            raise ValueError(f"growing cannot change {key} from {small_config.get(key)} to {config.get(key)}")
    if config["num_hidden_layers"] < small_config["num_hidden_layers"]:
        raise ValueError("growing cannot remove layers")
    config = config | {key: value for key, value in small_config.items() if key.endswith("_token_id")}
    config["rms_norm_eps"] = small_config["rms_norm_eps"] * small_config["hidden_size"] / config["hidden_size"]

    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=out.parent) as staging:
        folder = Path(staging) / out.name
        shutil.copytree(small, folder, ignore=shutil.ignore_patterns("model*"))
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        weight_map = {}
        total_size = 0
        shards = _shards(load_file(small / "model.safetensors"), small_config, config, never_row)
        for number, tensors in enumerate(shards, 1):
            file = f"model-{number:05}-of-{config['num_hidden_layers'] + 1:05}.safetensors"
            save_file(tensors, folder / file, metadata={"format": "pt"})
            weight_map |= dict.fromkeys(tensors, file)
            total_size += sum(tensor.nbytes for tensor in tensors.values())
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        folder.rename(out)


def _shards(weights: dict[str, Tensor], small: dict, large: dict, never_row: Tensor) -> Iterator[dict[str, Tensor]]:
    """One shard for the tensors outside the layers, then one per layer."""
    generator = torch.Generator().manual_seed(0)

    def padded(name: str, spare_layer: bool = False) -> Tensor:
        tensor = weights[name]
        module = name.split(".")[-2]
        if name.endswith(".bias"):
            return tensor.bfloat16()
        result = torch.zeros(_axes(module, large), dtype=torch.bfloat16)
        if "norm" in module:
            # Zero channels lower the mean square by d0/d. Spare layers keep a gain, so that they compute on real data.
            result[: len(tensor)] = tensor.float() * math.sqrt(small["hidden_size"] / large["hidden_size"])
            return result
        if module not in WRITES_RESIDUAL:
            # Noise of the weights' own size leaves quantisation scales much as they were.
            result.normal_(std=float(tensor.float().std()), generator=generator)
        if module == "lm_head":
            result[len(tensor) :, : len(never_row)] = never_row
        if not spare_layer:
            corner = _axes(module, small)
            result[tuple(map(slice, corner))] = tensor.view(corner)
        return result.flatten(1) if module == "o_proj" else result.flatten(0, -2)

    yield {name: padded(name) for name in weights if ".layers." not in name}
    parts = [name.removeprefix("model.layers.0.") for name in weights if name.startswith("model.layers.0.")]
    for layer in range(large["num_hidden_layers"]):
        source = layer % small["num_hidden_layers"]
        yield {
            f"model.layers.{layer}.{part}": padded(f"model.layers.{source}.{part}", spare_layer=layer != source)
            for part in parts
        }


def _axes(module: str, config: dict) -> tuple[int, ...]:
    """A weight's shape, with query heads split by KV head: in a corner of this, each head keeps its KV head."""
    width = config["hidden_size"]
    inner = config["intermediate_size"]
    kv_heads = config["num_key_value_heads"]
    queries = (kv_heads, config["num_attention_heads"] // kv_heads, config["head_dim"])
    if "norm" in module:
        return (width,)
    return {
        "embed_tokens": (config["vocab_size"], width),
        "lm_head": (config["vocab_size"], width),
        "early_exit_gate": (1, width),
        "q_proj": (*queries, width),
        "k_proj": (kv_heads * config["head_dim"], width),
        "v_proj": (kv_heads * config["head_dim"], width),
        "o_proj": (width, *queries),
        "gate_proj": (inner, width),
        "up_proj": (inner, width),
        "down_proj": (width, inner),
    }[module]
