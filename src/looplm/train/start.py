"""A start from which a new model learns fast: tokens that stand out in the state, and loops that hardly change it."""

import torch

from looplm.model.block import Block
from looplm.model.network import Network
from looplm.plan import block_applications

_BRANCHES = 0.5  # the size of all that the blocks add to the state, against the embedding's
_HEAD = 0.1
_TABLE_RATE = 20.0  # times the rate
_GRID_TABLE_RATE = 3.0  # a grid's few ids and positions all get a gradient in every step
_TIED_TABLE_RATE = 2.0  # a table that is also the head must stay small


@torch.no_grad()
def ease_start(network: Network) -> float:
    """Rescale random weights. It returns the factor on the embedding's rate, which follows the embedding's size."""
    spec = network.spec
    share = _BRANCHES * (2 * block_applications(spec)) ** -0.5
    for block in network.modules():
        if isinstance(block, Block) and block.scale is None:  # or it scales itself
            if block.modulation:  # behind gates near 0, the block's matrices would learn slowly
                block.modulation.open_gates()
            for parameter in block.branch_ends():
                parameter.mul_(share)
    if spec.tied_head:
        return _TIED_TABLE_RATE
    network.head.weight.mul_(_HEAD)
    factor = (5 * spec.width / 2) ** 0.5 / spec.embed_scale  # from the size of `layers.fan_in` to 1
    for table in network.parameters(recurse=False):
        table.mul_(factor)
    return (_GRID_TABLE_RATE if spec.in_place else _TABLE_RATE) / spec.embed_scale
