"""The shape of a new block drafter for a model, and the values that it starts from."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from looplm.model.block_drafter import BlockDrafter, BlockDrafterSpec, DrafterLayer
from looplm.spec import ModelSpec
from looplm.spec.axes import Rope
from looplm.tune.blocks.objective import Drafting
from looplm.util.errors import LooplmError

BLOCK_SIZE = 5
_MOST_TAPS = 5
_FEWEST_LAYERS = 2
_MOST_LAYERS = 5
_VISITS_PER_LAYER = 16  # of the model, for each layer of the drafter
_MARKOV_RANK = 256
_HEAD_DIM = 64
_EMBEDDING_SIZE = 0.2


def taps_for(target: ModelSpec) -> tuple[int, ...]:
    """Spread over the loop, and ending as late as a tap can."""
    first = target.shape.prelude
    last = target.visits - 1 - max(1, target.shape.coda)
    if last < first:
        raise LooplmError("a block drafter reads the states between a model's blocks, and this one runs only one")
    count = min(_MOST_TAPS, -(-(last - first + 1) // 3))
    return tuple(sorted(int(tap) for tap in np.linspace(last, first, count).round()))


def drafter_for(target: ModelSpec, embedding: Tensor) -> BlockDrafterSpec:
    heads = max(1, target.width // _HEAD_DIM)
    return BlockDrafterSpec(
        vocab_size=target.vocab_size,
        width=target.width,
        target_visits=target.visits,
        taps=taps_for(target),
        layers=min(_MOST_LAYERS, max(_FEWEST_LAYERS, target.visits // _VISITS_PER_LAYER)),
        heads=heads,
        kv_heads=heads // 2 if heads % 2 == 0 else heads,
        head_dim=_HEAD_DIM,
        mlp_width=2 * target.width,
        norm_eps=1e-6,
        rope=Rope(),
        context=target.context,
        block_size=BLOCK_SIZE,
        mask_token=int(embedding.float().norm(dim=1).median(0).indices),  # any will do whose vector has a usual size
        markov_rank=min(_MARKOV_RANK, target.width),
        has_confidence=True,
    )


@torch.no_grad()
def new_drafter(spec: BlockDrafterSpec, embedding: Tensor) -> BlockDrafter:
    drafter = BlockDrafter(spec)
    drafter.initialize(seed=0)
    drafter.markov_head.precise = True  # so that it trains as a model's head does, by AdamW
    for weight in _branch_ends(drafter):  # random branches would drown the embedding
        weight.zero_()
    # Tokens that the model takes as alike start alike, so a rare one gains from what is learned of the others.
    centred = embedding.float() - embedding.float().mean(0)
    directions = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -spec.markov_rank :]
    drafter.markov_table.copy_(torch.rms_norm(centred @ directions, [spec.markov_rank]))
    return drafter


@contextmanager
def at_usual_scale(drafter: BlockDrafter, drafting: Drafting) -> Iterator[Drafting]:
    """Models' embeddings differ a hundredfold in size, and one rate would not suit them all.

    So it trains on a rescaled embedding. Only norms read its residual stream, so afterwards scaling each branch as
    much gives the same function on the true one.
    """
    scale = float(drafting.embedding.std()) / _EMBEDDING_SIZE
    yield replace(drafting, embedding=drafting.embedding / scale)
    for weight in _branch_ends(drafter):
        weight.detach().mul_(scale)


def _branch_ends(drafter: BlockDrafter) -> list[Tensor]:
    layers = [layer for layer in drafter.layers if isinstance(layer, DrafterLayer)]
    return [linear.weight for layer in layers for linear in (layer.out, layer.down)]
