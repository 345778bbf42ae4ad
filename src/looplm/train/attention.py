"""Attention for short rows on a CPU, where PyTorch's flash kernel is not the fastest way."""

from typing import Any

import torch
from torch import Tensor

from looplm.ops import reference

WIDENED_CONTEXT = 128
_TILES = 2  # of queries; each skips the keys that come after it
_HIDDEN = -1e30
_FLOOR = -60.0  # below it, exp takes a slow path and gives denormals


class _Tile(torch.autograd.Function):
    """The weights are never normalised, only the much smaller result, and the backward pass needs no sum over them."""

    @staticmethod
    def forward(context: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        scores = ((q @ k.mT).unflatten(2, (-1, bias.shape[-2])).float() + bias).flatten(2, 3)
        scores = scores - scores.amax(-1, keepdim=True)
        weights = scores.clamp(min=_FLOOR).exp().where(scores > _FLOOR, 0)
        total = weights.sum(-1, keepdim=True)
        weights = weights.to(v.dtype)
        mixed = ((weights @ v) / total).to(v.dtype)
        context.save_for_backward(q, k, v, weights, total, mixed)
        return mixed

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> Any:
        q, k, v, weights, total, mixed = context.saved_tensors
        slope = (outer[0] / total).to(v.dtype)
        mean = (slope.float() * mixed).sum(-1, keepdim=True)
        scores = (weights * ((slope @ v.mT) - mean)).to(v.dtype)
        return scores @ k, scores.mT @ q, weights.mT @ slope, None


def widened_attention(
    q: Tensor, k: Tensor, v: Tensor, head_dim: int, visible: Tensor | None, causal: bool = True
) -> Tensor:
    """In bfloat16 the flash kernel's backward pass has a cost for each head that short rows do not repay."""
    return reference.attend(q.float(), k.float(), v.float(), head_dim, visible, causal).to(q.dtype)


def short_attention(
    q: Tensor, k: Tensor, v: Tensor, head_dim: int, visible: Tensor | None, causal: bool = True
) -> Tensor:
    """As `reference.attend`, in plain products, to be compiled. If `causal`, `visible` must hide the later tokens."""
    length = q.shape[1]
    keys = k.shape[1]
    causal = causal and keys == length  # where only some tokens ask, a tile does not know which keys come after it
    groups = k.shape[-1] // head_dim
    if visible is None:
        visible = torch.ones(length, length, dtype=torch.bool, device=q.device).tril(0 if causal else length)
    bias = torch.where(visible, 0.0, _HIDDEN).view(-1, 1, 1, length, keys)
    k, v = (x.unflatten(-1, (groups, head_dim)).transpose(1, 2) for x in (k, v))
    q = (q * head_dim**-0.5).unflatten(-1, (groups, -1, head_dim)).permute(0, 2, 3, 1, 4)  # [batch, group, head, ...]
    parts = []
    start = 0
    for tile in q.chunk(_TILES if causal else 1, 3):
        end = start + tile.shape[3]
        seen = end if causal else keys
        mixed = _Tile.apply(tile.flatten(2, 3), k[:, :, :seen], v[:, :, :seen], bias[..., start:end, :seen])
        parts.append(mixed.view_as(tile).permute(0, 3, 1, 2, 4))
        start = end
    return torch.cat(parts, 1).flatten(2)
