"""`ModelSource`: a model's spec, tokenizer and defaults, and its parameters one at a time.

Loading, the engine, converting and exporting all read a model through it, and so never hold two copies. Each kind of
storage is one function that returns a source, and `opening.py` picks among them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from looplm.checkpoint.generation import generation_settings, stop_ids
from looplm.model.network import Network
from looplm.spec import ModelSpec
from looplm.text import Tokenizer
from looplm.util.errors import LooplmError
from looplm.util.progress import showing_progress


class Origin(NamedTuple):
    """Where a model is stored. What is cached about it is found by this."""

    folder: Path  # or a GGUF file: whatever opens the model again
    fingerprint: str  # differs once the config or a weights file does
    changed_at: int  # when one of those last changed, in nanoseconds


@dataclass(frozen=True)
class ModelSource:
    spec: ModelSpec
    read: Callable[[str], Tensor]  # a parameter by its name: on the CPU, in its stored precision, and the caller's own
    dtype: torch.dtype  # that of most of the weights
    companions: dict[str, bytes]  # the tokenizer's files and the generation config, by name
    origin: Origin | None = None  # None for a model that is not stored

    @property
    def folder(self) -> Path:
        return self._stored().folder

    @property
    def fingerprint(self) -> str:
        return self._stored().fingerprint

    def _stored(self) -> Origin:
        if self.origin is None:
            raise LooplmError("this needs a stored model, so save the model first, and give its folder")
        return self.origin

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        try:
            return Tokenizer.from_files(self.companions)
        except LooplmError as error:
            raise LooplmError(f"{self.folder}: {error}" if self.origin else str(error)) from error

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return generation_settings(self.companions)

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        return stop_ids(self.tokenizer, self.generation_config)

    def with_options(self, **options: Any) -> ModelSource:
        """The same weights, run another way. `options` are those of `ModelSpec.with_options`."""
        spec = self.spec.with_options(**options)
        if spec == self.spec:
            return self
        stored = parameter_shapes(self.spec)
        lacking = [name for name, shape in parameter_shapes(spec).items() if stored.get(name) != shape]
        if lacking:
            raise LooplmError(f"these options need weights that the model does not have: {first_few(lacking)}")
        return replace(self, spec=spec)

    @contextmanager
    def shown(self, what: str) -> Iterator[ModelSource]:
        """The same source. On a terminal, reading from it moves a progress bar."""
        total = sum(shape.numel() for shape in parameter_shapes(self.spec).values())
        done = 0

        def read(name: str) -> Tensor:
            nonlocal done
            value = self.read(name)
            done += value.numel()
            return value

        with showing_progress(what, lambda: (done, total)):
            yield replace(self, read=read)


def parameter_shapes(spec: ModelSpec) -> dict[str, torch.Size]:
    return {name: value.shape for name, value in Network(spec).named_parameters()}


def first_few(names: list[str]) -> str:
    shown = ", ".join(names[:3])
    return f"{shown} and {len(names) - 3} more" if len(names) > 3 else shown
