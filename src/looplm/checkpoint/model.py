"""The model as users hold it: a network, with the files that go with it."""

import logging
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from looplm.checkpoint import native
from looplm.checkpoint.memory import require_unaltered
from looplm.checkpoint.opening import read_source
from looplm.checkpoint.source import ModelSource
from looplm.model.forward import Output
from looplm.model.network import Network
from looplm.ops.devices import describe, explaining_memory, place_model
from looplm.spec import ModelSpec, design
from looplm.util.errors import LooplmError
from looplm.util.machine import require_memory
lazy from looplm.engine.quantized_file import pieces_of

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "bf16": torch.bfloat16, "fp32": torch.float32}


class Model(Network):
    def __init__(self, spec: ModelSpec, companions: dict[str, bytes] | None = None) -> None:
        super().__init__(spec)
        self.companions = companions or {}  # the tokenizer's files and the generation config, by name

    def forward(self, input_ids: Tensor, *arguments: Any, **options: Any) -> Output:
        """As `Network.forward`. Tensors may be on any device, and the output is on that of `input_ids`."""
        home = self.embedding.device
        output = super().forward(*_moved((input_ids, *arguments), home), **_moved(options, home))
        if input_ids.device == home:
            return output
        return Output(*_moved([getattr(output, field.name) for field in fields(output)], input_ids.device))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a folder that `load` and `LLM` open. It replaces an earlier save, but nothing else."""
        require_unaltered(self)
        native.save(self, self.companions, Path(os.path.expanduser(folder)))


def _moved(values: Any, device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), values)


def checked_dtype(dtype: torch.dtype | str | None, stored: torch.dtype) -> torch.dtype:
    """None is the checkpoint's own precision. float16 is widened, since bfloat16 would lose digits."""
    if dtype is None:
        return torch.bfloat16 if stored == torch.bfloat16 else torch.float32
    found = DTYPES.get(str(dtype).removeprefix("torch.").lower())
    if found is None:
        raise LooplmError(f"dtype must be float32 or bfloat16, not {dtype!s:.40}")
    return found


def precision_name(dtype: torch.dtype | str | None, source: ModelSource) -> str:
    """That in which the engine runs it, for reports."""
    if dtype is None and pieces_of(source.read):
        return "as stored"
    return str(checked_dtype(dtype, source.dtype)).removeprefix("torch.")


def load(
    model: str | os.PathLike[str],
    dtype: torch.dtype | str | None = torch.float32,
    *,
    device: str | torch.device = "auto",
    initial_state: str | None = None,
    halting: str | dict[str, Any] | None = None,
    kv: str | dict[str, Any] | None = None,
) -> Model:
    """A folder, a GGUF file, a Hugging Face id or "demo", as a `torch.nn.Module` in eval mode."""

    def load_from(source: ModelSource) -> Model:
        precision = checked_dtype(dtype, source.dtype)
        loaded = Model(source.spec, dict(source.companions))
        numbers = sum(parameter.numel() for parameter in loaded.parameters())
        chosen = place_model(device, numbers * precision.itemsize, {"dtype bfloat16": 2 * numbers})
        with explaining_memory("use device cpu"):
            loaded.assign(lambda name: source.read(name).to(chosen, precision, copy=True))
        logging.getLogger("looplm").info("Loaded on %s, for PyTorch's operations.", describe(chosen))
        return loaded.eval()

    return read_source(model, load_from, initial_state=initial_state, halting=halting, kv=kv)


def build(source: str | Path | ModelSpec, seed: int = 0, **changes: Any) -> Model:
    """A random model of a preset, a TOML file or a spec, in eval mode. For `changes`, see `spec.design`."""
    if isinstance(seed, bool) or not isinstance(seed, int) or not 0 <= seed < 1 << 64:
        raise LooplmError(f"seed must be a whole number from 0 to 2**64 - 1, not {seed!r:.40}")
    model = Model(design(source, **changes))
    _require_room(model, torch.float32)
    model.initialize(seed)
    return model.eval()


def materialize(source: ModelSource) -> Model:
    """The source as a model on the CPU, in the source's `dtype`."""
    model = Model(source.spec, dict(source.companions))
    _require_room(model, source.dtype)
    with source.shown("converting") as shown:
        model.assign(lambda name: shown.read(name).to(source.dtype, copy=True))
    return model.eval()


def _require_room(model: Model, dtype: torch.dtype) -> None:
    size = sum(parameter.numel() for parameter in model.parameters()) * dtype.itemsize
    require_memory(size, f"the model in {str(dtype).removeprefix('torch.')}")
