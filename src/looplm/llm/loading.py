"""Puts a model's weights on a device, in the form that the engine's kernels read."""

import hashlib
import inspect
import os
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from looplm.checkpoint.model import checked_dtype
from looplm.checkpoint.opening import ModelLike, read_source
from looplm.checkpoint.source import ModelSource
from looplm.engine import SecondModel, weights
from looplm.engine.calibration_file import calibration_file
from looplm.engine.drafter_file import drafter_file
from looplm.engine.quantized_file import Pieces, pieces_of
from looplm.engine.stored import remember_folder
from looplm.engine.weights import QUANTIZED_BITS
from looplm.llm.drafters import DrafterLike, OpenDrafter, open_drafter
from looplm.model.head import head_matrix
from looplm.model.network import Network
from looplm.ops.backend import Backend
from looplm.ops.cpu.backend import CpuBackend
from looplm.ops.cpu.kernel import BUILD
from looplm.ops.devices import describe, explaining_memory, open_backend
from looplm.ops.records import lossy_number_bytes
from looplm.util.atomic import FilesChangedError, FileState
from looplm.util.errors import LooplmError, LooplmWarning


class LoadedModel:
    def __init__(
        self,
        model: ModelLike,
        choices: dict[str, Any],
        *,
        dtype: torch.dtype | str | None,
        quantize: str | None,
        cache_dtype: str | None,
        device: str | torch.device | Backend,
        threads: int,
        store_quantized: bool,
        drafter: DrafterLike,
        in_place: bool = False,
    ) -> None:
        """`choices` are those of `ModelSpec.with_options`. `in_place` is the kind of model that the caller runs."""
        if quantize not in (None, *QUANTIZED_BITS):
            raise LooplmError(f"quantize must be one of {', '.join(QUANTIZED_BITS)}, not {quantize!r:.40}")
        lossy_bytes = None if cache_dtype is None else lossy_number_bytes(cache_dtype)

        def load_from(as_stored: ModelSource) -> None:
            as_stored.spec.require_kind(in_place)
            source = as_stored.with_options(**choices)
            self.spec = source.spec
            self.tokenizer = source.tokenizer
            self.generation_config = source.generation_config
            self.drafter_file = _drafter_file(source, has_options=source.spec != as_stored.spec)
            self._stored = source if source.origin else None  # a model in memory must not be kept alive

            keeps_quantized = pieces_of(source.read) is not None and (dtype is None or bool(quantize))
            # A GPU has no kernels for a file's own types, so there they become bfloat16.
            stored_dtype = torch.bfloat16 if keeps_quantized else source.dtype
            precise_bits = 8 * checked_dtype(dtype, stored_dtype).itemsize
            self.bits = QUANTIZED_BITS[quantize] if quantize else precise_bits
            if lossy_bytes:
                self.cache_number_bytes = lossy_bytes
            elif quantize and dtype is None:
                self.cache_number_bytes = 2
            else:
                self.cache_number_bytes = precise_bits // 8

            opened = open_drafter(drafter, source)
            self.network = Network(self.spec).eval()
            calibration = _calibration_for(quantize, source)
            chosen = "cpu" if calibration and str(device).lower() == "auto" else device
            numbers = sum(parameter.numel() for parameter in self.network.parameters())
            self.backend = open_backend(chosen, threads, bool(quantize), numbers, self.bits, cache_dtype)
            if cache_dtype and not self.backend.keeps_rows_apart:
                raise LooplmError(f"cache_dtype {cache_dtype} needs our own kernels: use device cpu or cuda")
            pieces = self._pieces_for_backend(source.read) if keeps_quantized else None
            self.keeps_file_types = pieces is not None
            most_bits = self.bits
            if pieces and not quantize:
                most_bits = 32  # a matrix that the file has not quantised stays exact
                self.bits = 8
            self._install(source, most_bits, precise_bits, calibration, pieces, store_quantized)
            calibrated_by = FileState.of(calibration) if calibration else None
            self._precision = most_bits, precise_bits, self.cache_number_bytes, self.keeps_file_types, calibrated_by
            self.second_model = self._with_weights(opened, store_quantized) if opened else None

        read_source(model, load_from)

    @property
    def running_on(self) -> str:
        return f"{describe(self.backend.device)}, with {self.backend.kernels}"

    def identity(self) -> str:
        """It differs wherever a token could leave other bits in the cache, in this process or another."""
        if not self._stored:
            raise LooplmError("prefix_store needs a stored model, so save the model first, and give its folder")
        code = {inspect.getmodule(type(part)) for part in self.network.modules()}  # which may be a user's own
        files = {Path(file) for module in code if (file := getattr(module, "__file__", None))}
        contents = sorted(hashlib.sha256(file.read_bytes()).hexdigest() for file in files if file.is_file())
        kernels = BUILD if isinstance(self.backend, CpuBackend) else self.backend.kernels
        releases = version("looplm"), torch.__version__
        weights = self._stored.fingerprint, self.spec.model_dump_json(), self._precision
        return repr((weights, contents, describe(self.backend.device), kernels, releases))

    def _pieces_for_backend(self, read: weights.Read) -> Pieces | None:
        return pieces_of(read) if isinstance(self.backend, CpuBackend) else None

    def _install(
        self,
        source: ModelSource,
        bits: int,
        precise_bits: int,
        calibration: Path | None,
        pieces: Pieces | None,
        keep_copy: bool,
    ) -> None:
        copy = None
        if keep_copy and source.origin:
            copy = weights.cache_file(self.network, source.folder, source.fingerprint, bits, precise_bits, calibration)
        with explaining_memory("try quantize int4, or device cpu"):
            self.weight_bytes = weights.install(
                self.network, source.read, bits, precise_bits, self.backend, copy, calibration, pieces
            )
        if copy and os.path.isfile(copy):
            remember_folder(source.folder)

    def _with_weights(self, drafter: OpenDrafter, keep_copy: bool) -> SecondModel | None:
        if not self.backend.keeps_rows_apart:
            message = f"the drafter is not used, since {self.backend.kernels} do not speculate"
            warnings.warn(message, LooplmWarning, stacklevel=1)
            return None
        bits = drafter.bits(self.bits)
        precise_bits = max(16, bits)
        copy = None
        if keep_copy and drafter.origin and bits < precise_bits:
            folder, fingerprint, _ = drafter.origin
            remember_folder(folder)
            shaped = f"{fingerprint} for {self.spec.vocab_size} tokens" if drafter.is_resized else fingerprint
            copy = weights.cache_file(drafter.model, folder, shaped, bits, precise_bits, None)
        pieces = self._pieces_for_backend(drafter.read)
        with explaining_memory("try without the drafter"):
            self.weight_bytes += weights.install(
                drafter.model, drafter.read, bits, precise_bits, self.backend, copy, pieces=pieces
            )
        return drafter.model

    def head_rows(self, tokens: torch.Tensor) -> torch.Tensor | None:
        """The head's rows for these tokens, unrounded. None where no file holds these weights."""
        if not self._stored:
            return None
        try:
            return head_matrix(self.spec, self._stored.read)[tokens]
        except FilesChangedError:
            return None

    def refill(self, read: weights.Read) -> None:
        """Take new weights in place. If this fails, the network may hold a mix, and must not be run."""
        # These belong to the old weights.
        self._stored = None
        self.drafter_file = None
        weights.refill(self.network, read, self.backend)


def _drafter_file(source: ModelSource, has_options: bool) -> Path | None:
    return drafter_file(*source.origin, source.spec if has_options else None) if source.origin else None


def _calibration_for(quantize: str | None, source: ModelSource) -> Path | None:
    """Only a name that asks for it gets it, so running `tune` changes nobody's output."""
    if not quantize or not quantize.endswith("-calibrated"):
        return None
    if not source.origin:
        raise LooplmError(f"quantize {quantize} needs a model that has been saved, and then tuned with `looplm tune`")
    path = calibration_file(source.folder, source.fingerprint)
    if not os.path.isfile(path):
        raise LooplmError(f"quantize {quantize} needs a calibration of these very weights; run `looplm tune` on them")
    return path
