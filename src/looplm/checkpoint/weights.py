"""A model whose parameters are read one at a time, so that converting or exporting it never holds two copies."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from looplm.checkpoint.model import Model, require_room
from looplm.checkpoint.reader import Checkpoint
from looplm.spec import ModelSpec

ModelLike = str | os.PathLike[str] | Model


@dataclass(frozen=True)
class Weights:
    spec: ModelSpec
    read: Callable[[str], Tensor]  # a parameter by its name; the result must not be changed in place
    dtype: torch.dtype
    companions: dict[str, bytes]

    @classmethod
    def of(cls, model: ModelLike) -> "Weights":
        if isinstance(model, Model):
            values = {name: value.detach() for name, value in model.named_parameters()}
            return cls(model.spec, lambda name: values[name].cpu(), model.embedding.dtype, dict(model.companions))
        checkpoint = Checkpoint(model)
        return cls(checkpoint.spec, checkpoint.read, checkpoint.dtype, checkpoint.companions())

    def model(self) -> Model:
        model = Model(self.spec, self.companions)
        require_room(model, self.dtype)
        model.assign(lambda name: self.read(name).to(self.dtype, copy=True))
        return model.eval()
