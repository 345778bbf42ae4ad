"""A moving average of the weights, which is what a run with `average` validates and saves as its model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class Average:
    def __init__(self, parameters: Mapping[str, nn.Parameter]) -> None:
        """With no parameters it does nothing."""
        self._parameters = list(parameters.values())
        self.state: dict[str, Tensor] = {f"average/{name}": each.detach().clone() for name, each in parameters.items()}

    @torch.no_grad()
    def update(self, decay: float) -> None:
        for average, parameter in zip(self.state.values(), self._parameters, strict=True):
            average.lerp_(parameter, 1 - decay)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """The model has the averages for its weights. Nothing is copied."""
        trained = [parameter.data for parameter in self._parameters]
        for parameter, average in zip(self._parameters, self.state.values(), strict=True):
            parameter.data = average
        try:
            yield
        finally:
            for parameter, value in zip(self._parameters, trained, strict=True):
                parameter.data = value
