"""Saves what a LoRA run has learned as a PEFT adapter, beside the merged model.

It names modules as transformers' model of the base does. We join some of a published family's maps, such as those of
queries, keys and values. Each of those gets the joined map's first factor, and its own rows of the second.
"""

import json
import os
import warnings
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from looplm.checkpoint.adapter import ADAPTER_WEIGHTS, PREFIX
from looplm.checkpoint.adapter_config import ADAPTER_CONFIG
from looplm.checkpoint.families.common import Piece, Translation
from looplm.checkpoint.folder import stored_translation
from looplm.model.network import Network
from looplm.spec import ModelSpec
from looplm.train import lora
from looplm.train.ranks import Ranks
from looplm.util.atomic import updating
from looplm.util.errors import LooplmError, LooplmWarning

ADAPTER = "adapter"  # the subfolder of a run
_OURS = {"format": "pt", "written_by": "looplm"}

type Factors = dict[str, tuple[Tensor, Tensor]]  # (down, up), by module


def save_adapter(network: Network, base: str | os.PathLike[str], run: Path, ranks: Ranks) -> None:
    """Every rank calls it. The run's model is saved already, so a failure is only a warning."""
    factors = lora.factors(network)
    if ranks.index:
        return
    folder = run / ADAPTER
    try:
        _refuse_another(folder)
        translation = stored_translation(base)
        _write(_as_in_transformers(factors, translation), base, folder)
    except (LooplmError, OSError, SafetensorError) as error:
        warnings.warn(f"the merged model is saved, but no PEFT adapter: {error}", LooplmWarning, stacklevel=1)
        return
    options = _options_to_give(network.spec, translation.spec)
    if options:
        message = f"{folder} runs with its base's defaults; give {' and '.join(options)} to run it as it was trained"
        warnings.warn(message, LooplmWarning, stacklevel=1)


def _options_to_give(trained: ModelSpec, base: ModelSpec) -> list[str]:
    """A run may change these, and an adapter cannot hold them."""
    changes = {
        "loops": (trained.loops, base.loops),
        "exit_threshold": (trained.halting.default_threshold, base.halting.default_threshold),
    }
    return [f"{name}={new}" for name, (new, old) in changes.items() if new != old]


def _refuse_another(folder: Path) -> None:
    if not folder.is_dir() or not any(folder.iterdir()):
        return
    if (folder / ADAPTER_WEIGHTS).is_file():
        with safe_open(folder / ADAPTER_WEIGHTS, "pt") as file:
            if file.metadata() == _OURS:
                return
    raise LooplmError(f"{folder} holds other files; move them, and run the same command again")


def _as_in_transformers(factors: Factors, translation: Translation) -> Factors:
    module_names = {stored: name for name, stored in translation.stored_as.items()}
    is_headless = any(piece.name == "embed_tokens.weight" for piece in translation.sources.get("embedding", ()))
    renamed = {}
    for name, (down, up) in factors.items():
        if name.rpartition(".")[0] in factors:
            raise LooplmError("each loop of this model has low-rank factors of its own, which PEFT cannot adapt")
        pieces = translation.sources[f"{name}.weight"] if translation.sources else [Piece(f"{name}.weight")]
        heights = [piece.shape[0] if piece.shape else len(up) for piece in pieces]
        for piece, rows in zip(pieces, up.split(heights), strict=True):
            weight = ("model." if is_headless else "") + module_names.get(piece.name, piece.name)
            if piece.arranged or piece.scale != 1 or not weight.endswith(".weight"):
                raise LooplmError(f"the base stores {piece.name} in a form that a LoRA cannot adapt")
            renamed[weight.removesuffix(".weight")] = down, rows
    return renamed


def _write(factors: Factors, base: str | os.PathLike[str], folder: Path) -> None:
    tensors = {}
    for module, (down, up) in factors.items():
        tensors[f"{PREFIX}{module}.lora_A.weight"] = down.to("cpu", copy=True)
        tensors[f"{PREFIX}{module}.lora_B.weight"] = up.to("cpu", copy=True)
    rank = len(down)
    path = Path(base).expanduser()
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(path.resolve() if path.exists() else base),
        "r": rank,
        "lora_alpha": rank,  # so that the update is not scaled
        "target_modules": list(factors),
        "inference_mode": True,
    }
    with updating(folder) as update:
        save_file(tensors, update.path(ADAPTER_WEIGHTS), _OURS)
        update.path(ADAPTER_CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")
