"""A model whose parameters are read one at a time, so that converting or exporting it never holds two copies."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor

from looplm.checkpoint.model import Model, require_room
from looplm.checkpoint.reader import Checkpoint
from looplm.plan import parameters
from looplm.spec import ModelSpec

type ModelLike = str | os.PathLike[str] | Model


@dataclass(frozen=True)
class Weights:
    spec: ModelSpec
    read: Callable[[str], Tensor]  # a parameter by its name; the result must not be changed in place
    dtype: torch.dtype
    companions: dict[str, bytes]

    @classmethod
    def of(cls, model: ModelLike) -> Weights:
        if isinstance(model, Model):
            values = {name: value.detach() for name, value in model.named_parameters()}
            return cls(model.spec, lambda name: values[name].cpu(), model.embedding.dtype, dict(model.companions))
        checkpoint = Checkpoint(model)
        return cls(checkpoint.spec, checkpoint.read, checkpoint.dtype, checkpoint.companions())

    def model(self) -> Model:
        model = Model(self.spec, self.companions)
        require_room(model, self.dtype)
        with self.shown("converting") as source:
            model.assign(lambda name: source.read(name).to(self.dtype, copy=True))
        return model.eval()

    @contextmanager
    def shown(self, what: str) -> Iterator[Weights]:
        """The same weights. On a terminal, reading them moves a progress bar."""
        console = Console(stderr=True)
        with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task(what, total=parameters(self.spec).total)

            def read(name: str) -> Tensor:
                value = self.read(name)
                bar.advance(task, value.numel())
                return value

            yield replace(self, read=read)
