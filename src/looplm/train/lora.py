"""LoRA: freeze a model, and learn a low-rank update of each linear map in its stages."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from looplm.model.layers import Linear
from looplm.model.network import Network
from looplm.model.rows import Rows
from looplm.train.ranks import whole

_FACTORS = ("update_down", "update_up")


def _adapted(network: Network) -> Iterator[tuple[str, Linear]]:
    return ((name, part) for name, part in network.stages.named_modules(prefix="stages") if isinstance(part, Linear))


def factor_count(network: Network, rank: int) -> int:
    return sum(rank * sum(part.weight.shape) for _, part in _adapted(network))


def add_factors(network: Network, rank: int, seed: int) -> None:
    """The update starts at zero, and all loops share it as they share the map."""
    network.requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for _, part in _adapted(network):
        outputs, inputs = part.weight.shape
        part.update_down = nn.Parameter(torch.randn(rank, inputs, generator=generator) * inputs**-0.5)
        part.update_up = nn.Parameter(torch.zeros(outputs, rank))
        part.matrices = (*part.matrices, *_FACTORS)
        part.register_forward_hook(_add_update)


def _add_update(part: nn.Module, arguments: tuple[Tensor, Rows], output: Tensor) -> Tensor:
    x, rows = arguments
    for name in _FACTORS:
        x = rows.ops.linear(x, getattr(part, name))
    return output + x


@torch.no_grad()
def merged(network: Network, name: str) -> Tensor:
    """A parameter of the plain model, with its update if it has one."""
    value = whole(network.get_parameter(name).detach())
    owner, _, attribute = name.rpartition(".")
    part = network.get_submodule(owner)
    if attribute != "weight" or not hasattr(part, _FACTORS[0]):
        return value
    down, up = _factors_of(part)
    return torch.addmm(value.float(), up, down)


@torch.no_grad()
def factors(network: Network) -> dict[str, tuple[Tensor, Tensor]]:
    """(down, up) for each adapted map. Every rank helps to gather them."""
    return {name: _factors_of(part) for name, part in _adapted(network)}


def _factors_of(part: nn.Module) -> tuple[Tensor, Tensor]:
    down, up = (whole(part.get_parameter(factor).detach()) for factor in _FACTORS)
    return down, up
