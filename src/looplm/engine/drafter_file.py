"""A checkpoint's fitted drafter, in the cache."""

import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from looplm.engine.ridge import StateMap
from looplm.engine.stored import stored_file, storing
from looplm.spec import ModelSpec
from looplm.util.errors import LooplmError, LooplmWarning
from looplm.util.files import reading

_VERSION = "1"


class Fitted(NamedTuple):
    maps: dict[int, StateMap]  # by loop
    shortlist: Tensor  # token ids; empty for the whole head


def drafter_file(folder: Path, fingerprint: str) -> Path:
    return stored_file("maps.drafter", str(folder.resolve()), fingerprint)


def write_drafter(path: Path, fitted: Fitted) -> None:
    tensors = {f"{loop}.{name}": x for loop, each in fitted.maps.items() for name, x in each._asdict().items()}
    try:
        with storing(path) as partial:
            save_file(tensors | {"shortlist": fitted.shortlist}, partial, {"version": _VERSION})
    except OSError as error:
        raise LooplmError(f"cannot write the drafter to {path.parent}: {error.strerror}") from error


def read_drafter(path: Path, spec: ModelSpec) -> Fitted | None:
    """A damaged drafter costs only speed, so it is no reason to stop."""
    if not path.is_file():
        return None
    try:
        with reading(path), safe_open(path, "pt") as file:
            if (version := file.metadata()["version"]) != _VERSION:
                raise ValueError(f"it has format {version}, and this release reads {_VERSION}")
            loops = {int(name.partition(".")[0]) for name in set(file.keys()) - {"shortlist"}}
            maps = {n: StateMap(*(file.get_tensor(f"{n}.{name}") for name in StateMap._fields)) for n in loops}
            fitted, row = Fitted(maps, file.get_tensor("shortlist")), (spec.width,)
            fits = all([x.shape for x in each] == [row * 2, row, row, (1,), row] for each in maps.values())
            if not fits or not torch.isin(fitted.shortlist, torch.arange(spec.vocab_size)).all():
                raise ValueError("it does not fit the model")
            return fitted
    except LooplmError as error:
        warnings.warn(f"{error}; run `looplm tune` again", LooplmWarning, 4)
        return None
