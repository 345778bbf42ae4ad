"""Saves a model in our own format.

config.json holds the format's version and the spec, model.safetensors holds the parameters, and the companions lie
beside them under their usual names. All of them change in one atomic update.

The config also lists a hash of each companion that we wrote. That tells a later save which files are its own to replace
or remove, and which a user has added or edited.
"""

import hashlib
import json
import warnings
from itertools import count
from pathlib import Path, PurePosixPath, PureWindowsPath
from shutil import copyfile
from typing import Any

from safetensors import SafetensorError

from looplm.checkpoint.companions import read_companions
from looplm.checkpoint.folder import weights_file
from looplm.checkpoint.tensors import INDEX, WEIGHTS, write_tensors
from looplm.checkpoint.translation import CONFIG, FORMAT_VERSION, MODEL_TYPE
from looplm.model.network import Network
from looplm.util.atomic import Snapshot, Update, updating
from looplm.util.errors import LooplmError, LooplmWarning
from looplm.util.files import read_json


def save(network: Network, companions: dict[str, bytes], folder: Path) -> None:
    for name in companions:
        if name in (CONFIG, WEIGHTS) or PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
            raise LooplmError(f"{name!r} cannot be the name of a model's companion file")
    tensors = {name: parameter.detach().cpu().contiguous() for name, parameter in network.named_parameters()}
    try:
        with updating(folder) as update:
            files = Snapshot(folder)
            earlier = _earlier_save(files)
            hashes = _stage_companions(update, files, companions, earlier)
            if earlier and weights_file(earlier) != WEIGHTS:  # older releases took turns between two names
                update.remove(weights_file(earlier))
                _keep_a_copy(update, files, WEIGHTS)
            write_tensors(tensors, update.path(WEIGHTS))
            config = {
                "model_type": MODEL_TYPE,
                "format_version": FORMAT_VERSION,
                "weights": WEIGHTS,
                "spec": network.spec.model_dump(mode="json"),
                "companions": hashes,
            }
            if config != earlier:
                update.path(CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")
    except (OSError, SafetensorError) as error:
        raise LooplmError(f"cannot save to {folder}: {error}") from error


def _earlier_save(files: Snapshot) -> dict[str, Any] | None:
    """The config of the save that this one replaces."""
    if not any(map(files.has, (CONFIG, INDEX, WEIGHTS))):
        return None
    config = read_json(files.path(CONFIG)) if files.has(CONFIG) else {}
    if config.get("model_type") != MODEL_TYPE or config.get("format_version") != FORMAT_VERSION:
        raise LooplmError(f"{files.folder} holds another checkpoint, which saving would destroy; choose a new folder")
    return config


def _stage_companions(
    update: Update, files: Snapshot, companions: dict[str, bytes], earlier: dict[str, Any] | None
) -> dict[str, str]:
    """Returns the hashes of the companions that are ours from now on."""
    recorded = (earlier or {}).get("companions")
    hashes: dict[str, str] = recorded if isinstance(recorded, dict) else {}
    present = read_companions(files) | {name: files.path(name).read_bytes() for name in companions if files.has(name)}
    ours = {name for name, content in present.items() if hashes.get(name) == _hash(content)}
    is_unrecorded = earlier is not None and recorded is None  # an older release's save: any file may be the user's

    for name in present.keys() - companions.keys():
        if is_unrecorded:
            _keep_a_copy(update, files, name)
        if is_unrecorded or name in ours:
            update.remove(name)
    for name, content in companions.items():
        if present.get(name) == content:
            continue
        if name in present and earlier is None:
            raise LooplmError(f"saving would overwrite {files.path(name)}; move it, or choose a new folder")
        if name not in ours:
            _keep_a_copy(update, files, name)
        update.path(name).write_bytes(content)
        ours.add(name)
    return {name: _hash(content) for name, content in companions.items() if name in ours}


def _keep_a_copy(update: Update, files: Snapshot, name: str) -> None:
    """Of a file that is in the way and may be the user's. To refuse instead would end a training run."""
    if not files.has(name):
        return
    copies = (f"{name}.kept-{number}" for number in count(1))
    copy = next(each for each in copies if not files.has(each))
    copyfile(files.path(name), update.path(copy))
    message = f"{files.path(name)} is in the way of this save, and is kept as {PurePosixPath(copy).name}"
    warnings.warn(message, LooplmWarning, stacklevel=1)


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
