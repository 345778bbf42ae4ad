"""The tensors in a folder, and how they make up our parameters."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from looplm.util.errors import LooplmError
from looplm.util.files import read_json, reading

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_COMPARED_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class Stored:
    path: Path
    name: str
    shape: tuple[int, ...]
    kind: str

    @property
    def dtype(self) -> torch.dtype:
        if self.kind not in _DTYPES:
            raise LooplmError(f"tensor {self.name} is {self.kind}; give the unquantised checkpoint")
        return _DTYPES[self.kind]

    def read(self) -> Tensor:
        """A view of the file. Each has a mapping of its own, so its pages leave memory when it is dropped."""
        with reading(self.path), safe_open(self.path, "pt") as file:
            return file.get_tensor(self.name)

    def equals(self, other: Stored) -> bool:
        parts = (
            slice(at, at + _COMPARED_AT_ONCE) for at in range(0, torch.Size(self.shape).numel(), _COMPARED_AT_ONCE)
        )
        return self.shape == other.shape and all(self.read().view(-1)[p].equal(other.read().view(-1)[p]) for p in parts)


def list_tensors(folder: Path, single: str = WEIGHTS) -> dict[str, Stored]:
    files = [single]
    if not (folder / single).exists():
        if not (folder / INDEX).exists():
            raise LooplmError(f"{folder} has no {single} and no {INDEX}; pickled weights are never loaded")
        shards = read_json(folder / INDEX).get("weight_map")
        if not isinstance(shards, dict) or not all(is_file_name(name) for name in shards.values()):
            raise LooplmError(f"{folder / INDEX}: weight_map must map each tensor to a file in the same folder")
        files = sorted(set(shards.values()))
    tensors: dict[str, Stored] = {}
    for path in (folder / name for name in files):
        with reading(path):
            try:
                file = safe_open(path, "pt")
            except Exception as error:
                raise ValueError(f"it is truncated or is not a safetensors file ({error})") from error
            for name in file.keys():  # noqa: SIM118
                if name in tensors:
                    raise ValueError(f"tensor {name} is in {tensors[name].path.name} too")
                view = file.get_slice(name)
                tensors[name] = Stored(path, name, tuple(view.get_shape()), view.get_dtype())
    return tensors


def write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """With the permissions of any new file. safetensors alone would let only the owner read it."""
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, {"format": "pt"})
    path.chmod(mode)


def is_file_name(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name
