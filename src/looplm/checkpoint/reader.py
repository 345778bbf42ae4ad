"""Opens a checkpoint: its spec, and each parameter on demand. Every name and shape is checked before any is read."""

import json
import math
import os
from typing import Any

import torch
from torch import Tensor

from looplm.checkpoint import native
from looplm.checkpoint.families.common import Piece, Translation
from looplm.checkpoint.generation import GENERATION_CONFIG, generation_config
from looplm.checkpoint.locate import locate
from looplm.checkpoint.tensors import INDEX, WEIGHTS, list_tensors
from looplm.checkpoint.translation import CONFIG, MODEL_TYPE, translate
from looplm.model.network import Network
from looplm.text import TOKENIZER_FILES
from looplm.util.errors import LooplmError
from looplm.util.files import read_json, reading

COMPANION_FILES = (*TOKENIZER_FILES, GENERATION_CONFIG)


class Checkpoint:
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        """`options` are those of `ModelSpec.with_options`."""
        folder = locate(model, [CONFIG])  # a config that we refuse should cost no download of weights
        self.config = read_json(folder / CONFIG)
        translate(self.config, folder=folder)
        self.folder = locate(model, [CONFIG, INDEX, "model*.safetensors", *COMPANION_FILES])
        is_native = self.config["model_type"] == MODEL_TYPE
        self._tensors = list_tensors(self.folder, native.weights_file(self.config) if is_native else WEIGHTS)
        translation = translate(self.config, self._tensors, self.folder)
        self._shapes = {name: value.shape for name, value in Network(translation.spec).named_parameters()}
        self._sources = translation.sources or {name: [Piece(name)] for name in self._shapes}
        self._check(translation)
        self.spec = translation.spec.with_options(**options)
        if self.spec != translation.spec:
            check_fits(Network(self.spec), self._shapes)

    def _check(self, translation: Translation) -> None:
        tensors = self._tensors
        for copy, original in translation.copies.items():
            if copy in tensors and original in tensors and not tensors[copy].equals(tensors[original]):
                raise LooplmError(f"{self.folder}: the config ties {copy} to {original}, but they differ")
            if copy in tensors:
                tensors.setdefault(original, tensors.pop(copy))
        expected = {piece.name: (piece, name) for name, pieces in self._sources.items() for piece in pieces}
        if missing := [name for name in expected if name not in tensors]:
            raise LooplmError(f"{self.folder}: missing tensor {_listed(missing)}")
        if extra := [name for name in tensors if name not in expected and not name.endswith(translation.derived)]:
            raise LooplmError(f"{self.folder}: left-over tensor {_listed(extra)}, which the config does not explain")
        for piece, name in expected.values():
            want, got = tuple(piece.shape or self._shapes[name]), tensors[piece.name].shape
            if got != want and not (piece.padded and got[1:] == want[1:] and got > want):
                raise LooplmError(f"{self.folder}: tensor {piece.name} has shape {list(got)}, not {list(want)}")
        sizes: dict[torch.dtype, int] = {}
        for stored in (tensors[name] for name in expected):
            sizes[stored.dtype] = sizes.get(stored.dtype, 0) + math.prod(stored.shape)
        self.dtype = max(sizes, key=lambda dtype: sizes[dtype])

    def read(self, name: str) -> Tensor:
        """One of our parameters, in its stored precision. It may be a view of the file."""
        parts, shape = [self._tensors[piece.name].read().view(-1) for piece in self._sources[name]], self._shapes[name]
        return (torch.cat(parts) if len(parts) > 1 else parts[0][: shape.numel()]).view(shape)

    def companions(self) -> dict[str, bytes]:
        """The tokenizer's files and the generation config."""
        files = {GENERATION_CONFIG: json.dumps(generation_config(self.folder, self.config), indent=2).encode()}
        for path in (self.folder / name for name in TOKENIZER_FILES):
            if path.exists():
                with reading(path):
                    files[path.name] = path.read_bytes()
        return files

    def fingerprint(self) -> str:
        """Changes whenever the config or a weights file does, even if the file keeps its size and date."""
        files = [path.stat() for path in sorted({stored.path for stored in self._tensors.values()})]
        return repr((self.config, [(file.st_size, file.st_mtime_ns, file.st_ctime_ns, file.st_ino) for file in files]))


def check_fits(network: Network, shapes: dict[str, torch.Size]) -> None:
    if lacking := [name for name, value in network.named_parameters() if shapes.get(name) != value.shape]:
        raise LooplmError(f"these options need weights that the model does not have: {_listed(lacking)}")


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
