"""The embedding, the head and the linear maps, in the forms that other libraries look for in a model."""

import math
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from looplm.model.head import Head
from looplm.model.layers import Linear, RelaxedLinear
from looplm.model.network import Network
from looplm.model.rows import Memory, Rows
from looplm.ops import reference


class TorchLinear(Linear, nn.Linear):  # type: ignore[misc]
    pass


class TorchRelaxedLinear(RelaxedLinear, nn.Linear):  # type: ignore[misc]
    pass


class TorchHead(Head, nn.Linear):  # type: ignore[misc]
    pass


_AS_TORCH = {Linear: TorchLinear, RelaxedLinear: TorchRelaxedLinear, Head: TorchHead}


def mark_linear_maps(module: nn.Module) -> None:
    """PEFT adapts what is an `nn.Linear`. Ours become that too, and compute as before.

    It cannot merge an adapter within an adapter, so a relaxed map's own factors stay as they are. So does a head with
    gains, since PEFT would put them on its product and not on the update.
    """
    for part in module.children():
        if not isinstance(part, Linear):
            mark_linear_maps(part)
        elif type(part) in _AS_TORCH and not (isinstance(part, Head) and part.has_gain):
            part.__class__ = _AS_TORCH[type(part)]
            vars(part).update(zip(("out_features", "in_features"), part.weight.shape, strict=True))
            if not hasattr(part, "bias"):
                part.register_parameter("bias", None)


class InputTable(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self._network = (network,)  # in a tuple, or it would become a child

    @property
    def weight(self) -> Tensor:
        return self._network[0].embedding

    @property
    def num_embeddings(self) -> int:
        return self.weight.shape[0]

    @property
    def embedding_dim(self) -> int:
        return self.weight.shape[1]

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight)


class HeadWithGain(nn.Module):
    """TRL multiplies by the head's `weight` itself, so that must include each logit's gain."""

    bias = None

    def __init__(self, network: Network) -> None:
        super().__init__()
        self._network = (network,)  # in a tuple, or it would become a child

    @property
    def weight(self) -> Tensor:
        return self._network[0].head.matrix()

    def forward(self, hidden: Tensor) -> Tensor:
        return logits_of(self._network[0], hidden)


def logits_of(network: Network, hidden: Tensor) -> Tensor:
    """The head reads nothing of its rows but their operations."""
    nowhere = torch.zeros((), dtype=torch.long)
    return network.head(hidden, Rows(reference, cast(Memory, None), nowhere, nowhere, 1, math.inf))


@torch.no_grad()
def resized(table: Tensor, tokens: int) -> nn.Parameter:
    """New rows start at the mean of the others, which leaves the model's predictions nearly as they were."""
    added = table.mean(0).expand(max(0, tokens - len(table)), *table.shape[1:])
    return nn.Parameter(torch.cat([table[:tokens], added]), table.requires_grad)
