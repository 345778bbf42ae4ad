"""The tensors in a folder's safetensors files.

They are read, never mapped: a mapping would follow whatever is later written to the file, and would kill the process if
the file shrank. No file stays open either, since Windows could not then replace it.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from looplm.util.atomic import Snapshot
from looplm.util.errors import LooplmError
from looplm.util.files import is_file_name, read_json, reading

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class Stored:
    """A tensor in a file."""

    files: Snapshot
    file: str
    name: str
    shape: tuple[int, ...]
    number_type: str  # as safetensors spells it

    @property
    def dtype(self) -> torch.dtype:
        if self.number_type not in _DTYPES:
            raise LooplmError(f"tensor {self.name} is {self.number_type}; give the unquantised checkpoint")
        return _DTYPES[self.number_type]

    @property
    def numbers(self) -> int:
        return math.prod(self.shape)

    def read(self) -> Tensor:
        with self.files.unchanged(self.file), open_tensors(self.files.path(self.file)) as file:
            return file.get_tensor(self.name)

    def equals(self, other: Stored) -> bool:
        return self.shape == other.shape and self.read().equal(other.read())


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    with reading(path):
        try:
            file = safe_open(path, "pt", backend="pread")
        except SafetensorError as error:
            raise ValueError(f"it is truncated or is not a safetensors file ({error})") from error
        with file:
            yield file


def list_tensors(files: Snapshot, single: str = WEIGHTS) -> dict[str, Stored]:
    """As in transformers, a single file wins over an index, which an earlier save may have left."""
    if files.has(single):
        return {stored.name: stored for stored in _stored_in(files, single)}
    if not files.has(INDEX):
        raise LooplmError(f"{files.folder} has no {single} and no {INDEX}; pickled weights are never loaded")
    shard_of = read_index(files)
    tensors: dict[str, Stored] = {}
    for shard in sorted(set(shard_of.values())):
        for stored in _stored_in(files, shard):
            if stored.name not in tensors or shard_of.get(stored.name) == shard:
                tensors[stored.name] = stored
    return tensors


def read_index(files: Snapshot) -> dict[str, str]:
    """The file that holds each tensor."""
    shard_of = read_json(files.path(INDEX)).get("weight_map")
    if not isinstance(shard_of, dict) or not all(map(is_file_name, shard_of.values())):
        raise LooplmError(f"{files.path(INDEX)}: weight_map must map each tensor to a file in the same folder")
    return shard_of


def _stored_in(files: Snapshot, name: str) -> list[Stored]:
    with open_tensors(files.path(name)) as file:
        slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        return [Stored(files, name, key, tuple(each.get_shape()), each.get_dtype()) for key, each in slices.items()]


def write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """With the permissions of any new file. safetensors alone would let only the owner read it."""
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, {"format": "pt"})
    path.chmod(mode)
