"""The embedding and the head, in the forms that other libraries ask a model for. Neither holds a parameter."""

import math
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from looplm.model.network import Network
from looplm.model.rows import Memory, Rows
from looplm.ops import reference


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
    """TRL multiplies by the head's `weight` itself, so that must include each logit's gain, and any adapter."""

    bias = None

    def __init__(self, network: Network) -> None:
        super().__init__()
        self._network = (network,)  # in a tuple, or it would become a child

    @property
    def weight(self) -> Tensor:
        (network,) = self._network
        columns = self(torch.eye(network.spec.width, device=network.embedding.device))
        cap = network.spec.logit_cap
        matrix = (columns / cap).atanh() * cap if cap else columns
        return matrix.T.to(network.embedding.dtype)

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
