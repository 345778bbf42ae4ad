"""A checkpoint's fitted drafter, in the cache."""

import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from looplm.engine.speculation.ridge import StateMap
from looplm.engine.stored import digest, stored_file, storing
from looplm.spec import ModelSpec
from looplm.util.errors import LooplmError, LooplmWarning
from looplm.util.files import cache_root, reading

_VERSION = "1"


class Fitted(NamedTuple):
    maps: dict[int, StateMap]  # by loop
    shortlist: Tensor  # token ids; empty for the whole head


def drafter_file(folder: Path, fingerprint: str, changed_at: int, changed_spec: ModelSpec | None = None) -> Path:
    """`changed_spec` is given where options have changed the checkpoint's own."""
    variant = changed_spec.model_dump_json() if changed_spec else "own spec"
    path = stored_file("maps.drafter", str(folder.resolve()), fingerprint, variant)
    if changed_spec or os.path.exists(path):
        return path
    return _from_older_release(folder, changed_at) or path


def _from_older_release(folder: Path, changed_at: int) -> Path | None:
    """Up to 0.2.1 the name hashed how that release printed a spec, so such a file is known for current by its date."""
    for path in cache_root().glob(f"maps-{digest(str(folder.resolve()))}-{'?' * 16}.drafter"):
        with suppress(OSError):
            if path.stat().st_mtime_ns > changed_at:
                return path
    return None


def write_drafter(path: Path, fitted: Fitted) -> None:
    tensors = {f"{loop}.{name}": x for loop, each in fitted.maps.items() for name, x in each._asdict().items()}
    try:
        with storing(path) as partial:
            save_file(tensors | {"shortlist": fitted.shortlist}, partial, {"version": _VERSION})
    except (OSError, SafetensorError) as error:
        raise LooplmError(f"cannot write the drafter to {path.parent}: {error}") from error


def read_drafter(path: Path, spec: ModelSpec) -> Fitted | None:
    """A damaged drafter costs only speed, so it is no reason to stop."""
    if not os.path.isfile(path):
        return None
    try:
        with reading(path), safe_open(path, "pt", backend="pread") as file:
            version = file.metadata()["version"]
            if version != _VERSION:
                raise ValueError(f"it has format {version}, and this release reads {_VERSION}")
            loops = {int(name.partition(".")[0]) for name in set(file.keys()) - {"shortlist"}}
            maps = {n: StateMap(*(file.get_tensor(f"{n}.{name}") for name in StateMap._fields)) for n in loops}
            fitted = Fitted(maps, file.get_tensor("shortlist"))
            if not _fits(fitted, spec):
                raise ValueError("it does not fit the model")
            return fitted
    except LooplmError as error:
        warnings.warn(f"{error}; run `looplm tune` again", LooplmWarning, stacklevel=4)
        return None


def _fits(fitted: Fitted, spec: ModelSpec) -> bool:
    row = (spec.width,)
    shapes = [(spec.width, spec.width), row, row, (1,), row]
    if any([x.shape for x in each] != shapes for each in fitted.maps.values()):
        return False
    return bool(torch.isin(fitted.shortlist, torch.arange(spec.vocab_size)).all())
