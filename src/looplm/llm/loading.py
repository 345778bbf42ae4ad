"""Puts a model's weights on a device, in the form that the engine's kernels read."""

import json
import os
from collections.abc import Callable
from typing import Any

import torch

from looplm.checkpoint.generation import GENERATION_CONFIG, generation_config
from looplm.checkpoint.model import Model, checked_dtype
from looplm.checkpoint.reader import Checkpoint, check_fits
from looplm.engine import weights
from looplm.engine.drafter_file import drafter_file
from looplm.engine.weights import QUANTIZED_BITS
from looplm.model.network import Network
from looplm.ops.backend import Backend
from looplm.ops.cpu.backend import CpuBackend
from looplm.ops.devices import explaining_memory, open_backend
from looplm.text import Tokenizer
from looplm.util.errors import LooplmError


class LoadedModel:
    def __init__(
        self,
        model: str | os.PathLike[str] | Model,
        choices: dict[str, Any],
        *,
        dtype: torch.dtype | str | None,
        quantize: str | None,
        cache_dtype: str | None,
        device: str | torch.device | Backend,
        threads: int,
        store_quantized: bool,
    ) -> None:
        """`choices` are those of `ModelSpec.with_options`."""
        if quantize not in (None, *QUANTIZED_BITS):
            raise LooplmError(f"quantize must be one of {', '.join(QUANTIZED_BITS)}, not {quantize!r:.40}")
        if cache_dtype not in (None, "int8"):
            raise LooplmError(f"cache_dtype must be int8, not {cache_dtype!r:.40}")
        source = _InMemory(model, **choices) if isinstance(model, Model) else Checkpoint(model, **choices)
        self.spec = source.spec
        if isinstance(source, _InMemory):
            self.tokenizer = Tokenizer.from_files(source.companions)
            self.generation_config = source.settings
        else:
            self.tokenizer = Tokenizer.from_folder(source.folder)
            self.generation_config = generation_config(source.folder, source.config)

        self._checkpoint = checkpoint = source if isinstance(source, Checkpoint) else None
        precise_bits = 8 * checked_dtype(dtype, source.dtype).itemsize
        self.bits = bits = QUANTIZED_BITS[quantize] if quantize else precise_bits
        self.cache_number_bytes = 1 if cache_dtype else 2 if quantize and dtype is None else precise_bits // 8
        calibration = weights.calibration_for(quantize, checkpoint)
        stored = self.drafter_file = None
        if checkpoint:
            state = checkpoint.fingerprint() + repr(self.spec)
            self.drafter_file = drafter_file(checkpoint.folder, state)
            if quantize and store_quantized:
                stored = weights.cache_file(checkpoint.folder, state, bits, precise_bits, calibration)

        self.network = network = Network(self.spec).eval()
        device = "cpu" if (cache_dtype or calibration) and device == "auto" else device
        numbers = sum(parameter.numel() for parameter in network.parameters())
        self.backend = backend = open_backend(device, threads, bool(quantize), numbers, bits)
        if cache_dtype and not isinstance(backend, CpuBackend):
            raise LooplmError("an int8 cache needs device cpu")
        with explaining_memory("try quantize int4, or device cpu"):
            self.weight_bytes = weights.install(network, source.read, bits, precise_bits, backend, stored, calibration)

    def head_rows(self, tokens: torch.Tensor) -> torch.Tensor | None:
        """The head's rows for these tokens, unrounded. None where the weights have no file to read them from."""
        if not self._checkpoint:
            return None
        return self._checkpoint.read("embedding" if self.spec.tied_head else "head.weight")[tokens]

    def refill(self, read: Callable[[str], torch.Tensor]) -> None:
        """Take new weights in place. If this fails, the network may hold a mix, and must not be run."""
        self._checkpoint = self.drafter_file = None  # these weights are no longer those
        weights.refill(self.network, read, self.backend)


class _InMemory:
    """A model from `load` or `build`, read like a checkpoint."""

    def __init__(self, model: Model, **options: Any) -> None:
        self._parameters, self.companions = dict(model.named_parameters()), model.companions
        self.spec, self.dtype = model.spec.with_options(**options), model.embedding.dtype
        check_fits(Network(self.spec), {name: value.shape for name, value in self._parameters.items()})
        self.settings = json.loads(model.companions.get(GENERATION_CONFIG, "{}"))

    def read(self, name: str) -> torch.Tensor:
        return self._parameters[name].detach().to("cpu", copy=True)  # training on must not change this LLM
