"""The tensors in a folder's safetensors files.

They are read, never mapped: a mapping would follow whatever is later written to the file, and would kill the process if
the file shrank. No file stays open either, since Windows could not then replace it.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from looplm.ops.cpu.memory import allocate
from looplm.util.atomic import Snapshot
from looplm.util.errors import LooplmError
from looplm.util.files import is_file_name, read_json, reading
from looplm.util.jsons import parse_json

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_COMPARED_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class Stored:
    """A tensor in a file."""

    files: Snapshot
    file: str
    name: str
    shape: tuple[int, ...]
    number_type: str  # as safetensors spells it
    offset: int  # in the file

    @property
    def dtype(self) -> torch.dtype:
        if self.number_type not in _DTYPES:
            raise LooplmError(f"tensor {self.name} is {self.number_type}; give the unquantised checkpoint")
        return _DTYPES[self.number_type]

    @property
    def stored_dtype(self) -> torch.dtype:
        """The precision that it counts as, where it is read in a wider one."""
        return self.dtype

    @property
    def numbers(self) -> int:
        return math.prod(self.shape)

    def read(self, first: int = 0, count: int | None = None) -> Tensor:
        """The numbers in one row: all of them, or `count` from the `first` on."""
        numbers = _empty(self.numbers if count is None else count, self.dtype)
        self.read_into(numbers, first)
        return numbers

    def read_into(self, numbers: Tensor, first: int = 0) -> None:
        """Fill a row of this tensor's `dtype`."""
        self.read_bytes_into(numbers, first * self.dtype.itemsize)

    def read_bytes_into(self, numbers: Tensor, start: int) -> None:
        path = self.files.path(self.file)
        with self.files.unchanged(self.file), reading(path), path.open("rb") as file:
            file.seek(self.offset + start)
            if file.readinto(numbers.view(torch.uint8).numpy().data) != numbers.nbytes:
                raise ValueError("it is truncated")

    def equals(self, other: Stored) -> bool:
        if self.shape != other.shape:
            return False
        for first in range(0, self.numbers, _COMPARED_AT_ONCE):
            count = min(_COMPARED_AT_ONCE, self.numbers - first)
            if not self.read(first, count).equal(other.read(first, count)):
                return False
        return True


def read_joined(parts: list[Stored]) -> Tensor:
    """Their numbers in one row. Each is read into its place, since joining them afterwards costs as much as reading."""
    if len({part.dtype for part in parts}) > 1:
        return torch.cat([part.read() for part in parts])
    counts = [part.numbers for part in parts]
    joined = _empty(sum(counts), parts[0].dtype)
    for part, place in zip(parts, joined.split(counts), strict=True):
        part.read_into(place)
    return joined


def unfused(tensors: dict[str, Stored], fused: dict[str, list[str]]) -> dict[str, Stored]:
    """With its parts in place of each fused tensor. One whose parts are stored too stays, and so is left over."""
    result = dict(tensors)
    for name, parts in fused.items():
        if name not in tensors or any(part in tensors for part in parts):
            continue
        whole = result.pop(name)
        if not whole.shape or whole.shape[0] % len(parts):
            raise LooplmError(f"tensor {name} has shape {list(whole.shape)}, which is not {len(parts)} equal parts")
        shape = (whole.shape[0] // len(parts), *whole.shape[1:])
        size = math.prod(shape) * whole.dtype.itemsize
        for index, part in enumerate(parts):
            result[part] = replace(whole, shape=shape, offset=whole.offset + index * size)
    return result


def _empty(count: int, dtype: torch.dtype) -> Tensor:
    """On huge pages. safetensors' own unmapped read takes several times as long, since its memory is not."""
    return torch.from_numpy(allocate(count * dtype.itemsize)).view(dtype)


def list_tensors(files: Snapshot, single: str = WEIGHTS) -> dict[str, Stored]:
    """As in transformers, a single file wins over an index, which an earlier save may have left."""
    if files.has(single):
        return {stored.name: stored for stored in stored_in(files, single)}
    if not files.has(INDEX):
        raise LooplmError(f"{files.folder} has no {single} and no {INDEX}; pickled weights are never loaded")
    shard_of = read_index(files)
    tensors: dict[str, Stored] = {}
    for shard in sorted(set(shard_of.values())):
        for stored in stored_in(files, shard):
            if stored.name not in tensors or shard_of.get(stored.name) == shard:
                tensors[stored.name] = stored
    return tensors


def read_index(files: Snapshot) -> dict[str, str]:
    """The file that holds each tensor."""
    shard_of = read_json(files.path(INDEX)).get("weight_map")
    if not isinstance(shard_of, dict) or not all(map(is_file_name, shard_of.values())):
        raise LooplmError(f"{files.path(INDEX)}: weight_map must map each tensor to a file in the same folder")
    return shard_of


def stored_in(files: Snapshot, name: str) -> list[Stored]:
    """A file is the length of its header in 8 bytes, the header as JSON, and the tensors' bytes."""
    path = files.path(name)
    with reading(path), path.open("rb") as file:
        try:
            safe_open(path, "pt", backend="pread")  # which checks the header, but does not tell the offsets
        except SafetensorError as error:
            raise ValueError(f"it is truncated or is not a safetensors file ({error})") from error
        header = parse_json(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        start = file.tell()
        return [
            Stored(files, name, key, tuple(entry["shape"]), entry["dtype"], start + entry["data_offsets"][0])
            for key, entry in header.items()
        ]


def write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """With the permissions of any new file. safetensors alone would let only the owner read it."""
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, {"format": "pt"})
    path.chmod(mode)
