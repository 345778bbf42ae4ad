"""Our own format: config.json holds the format version and the spec, and one safetensors file holds the parameters."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from looplm.checkpoint.tensors import INDEX, WEIGHTS, is_file_name, write_tensors
from looplm.checkpoint.translation import CONFIG, FORMAT_VERSION, MODEL_TYPE
from looplm.model.network import Network
from looplm.util.errors import LooplmError
from looplm.util.files import read_json, replacing

_SPARE_WEIGHTS = "model-b.safetensors"


def weights_file(config: dict[str, Any]) -> str:
    name = config.get("weights", WEIGHTS)
    if not is_file_name(name):
        raise LooplmError(f"{CONFIG}: weights must name a file in the same folder")
    return str(name)


def save(network: Network, companions: dict[str, bytes | None], folder: Path) -> None:
    """Write `network`, and write or remove each companion file. At every moment the folder holds a whole model."""
    old = read_json(folder / CONFIG) if (folder / CONFIG).exists() else None
    ours = old is not None and old.get("model_type") == MODEL_TYPE
    if not ours and (old is not None or (folder / INDEX).exists() or (folder / WEIGHTS).exists()):
        raise LooplmError(f"{folder} holds another checkpoint, which saving would destroy; choose a new folder")
    spec, current = network.spec.model_dump(mode="json"), weights_file(old) if old else WEIGHTS
    # Weights for another spec go under another name, so that replacing the config switches both at once.
    name = current if old is None or old.get("spec") == spec else _SPARE_WEIGHTS if current == WEIGHTS else WEIGHTS
    config = {"model_type": MODEL_TYPE, "format_version": FORMAT_VERSION, "weights": name, "spec": spec}
    tensors = {key: parameter.detach().cpu().contiguous() for key, parameter in network.named_parameters()}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / name) as weights:
            write_tensors(tensors, weights)
            for file, content in companions.items():
                if content is not None:
                    _write(folder / file, content)
                elif ours:
                    (folder / file).unlink(missing_ok=True)
            if old is None:  # first, so that an interrupted save is known for ours and can be repeated
                _write(folder / CONFIG, json.dumps(config, indent=2).encode())
        if name != current:
            _write(folder / CONFIG, json.dumps(config, indent=2).encode())
            (folder / current).unlink(missing_ok=True)
    except (OSError, SafetensorError) as error:
        raise LooplmError(f"cannot save to {folder}: {error}") from error


def _write(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)
