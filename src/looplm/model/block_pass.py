"""A block drafter's pass over whole sequences, with a block at each of many anchors. Training runs it."""

from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from looplm.model.block_drafter import BlockDrafter
from looplm.model.rows import Memory, Rows
from looplm.ops import reference


@dataclass
class _BlockMemory:
    entries: list[tuple[Tensor, Tensor]]  # each layer's keys and values for the context
    visible: Tensor  # [batch, the blocks' rows, the context and then those rows]
    head_dim: int

    def attend(self, visit: int, q: Tensor, k: Tensor, v: Tensor, local: bool = False) -> Tensor:
        context_keys, context_values = self.entries[visit]
        keys = torch.cat([context_keys, k], 1).to(q.dtype)
        values = torch.cat([context_values, v], 1).to(q.dtype)
        return reference.attend(q, keys, values, self.head_dim, self.visible)


def eager_rows(position: Tensor) -> Rows:
    """Rows on PyTorch's operations, with no memory yet."""
    return Rows(reference, cast(Memory, None), position, position.new_zeros(()), 1, 0.0)


def run_blocks(
    drafter: BlockDrafter, target_embedding: Tensor, tapped: Tensor, anchors: Tensor, positions: Tensor
) -> Tensor:
    """What the head sees at the predicting rows, [batch, block, draft, width].

    `tapped` is [batch, position, taps * width]. The anchor tokens and their `positions` are [batch, block].
    """
    spec = drafter.spec
    context_rows = eager_rows(torch.arange(tapped.shape[1], device=tapped.device))
    context = drafter.context(tapped, context_rows)
    entries = [drafter.entries(layer, context, context_rows) for layer in range(spec.layers)]

    row = torch.arange(anchors.shape[1] * spec.block_size, device=tapped.device)
    block = row // spec.block_size
    place = row % spec.block_size
    sees_context = context_rows.position < positions[:, block, None]
    sees_block = (block == block[:, None]).expand(len(anchors), -1, -1)
    memory = _BlockMemory(entries, torch.cat([sees_context, sees_block], -1), spec.head_dim)
    rows = replace(eager_rows(positions[:, block] + place), memory=cast(Memory, memory))

    tokens = anchors[:, block].where(place == 0, spec.mask_token)
    hidden = drafter.block(drafter.embed(tokens, place, target_embedding, rows), rows)
    return hidden.unflatten(1, (-1, spec.block_size))[:, :, spec.first_row :]
