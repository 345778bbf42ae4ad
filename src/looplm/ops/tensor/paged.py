"""The operations on the paged cache, in plain PyTorch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from looplm.ops import reference
from looplm.ops.interface import ScoreBias
from looplm.ops.paging import SLOT, Views, host_words
from looplm.ops.records import PAGE_SLOTS

if TYPE_CHECKING:
    from looplm.ops.tensor.backend import TensorBackend


@dataclass(frozen=True)
class Place:
    """One visit's part of the cache, and the rows' views of it."""

    backend: TensorBackend
    views: Views
    heads: int
    dim: int
    offset: int
    size: int  # of a number, in bytes

    @property
    def numbers(self) -> Tensor:
        return self.backend.arena.view(torch.float32 if self.size == 4 else torch.bfloat16)

    def starts(self, slots: np.ndarray) -> Tensor:
        """Of each slot's records, [slot, head], in numbers."""
        heads = np.arange(self.heads) * PAGE_SLOTS * 2 * self.dim
        return self.backend.upload((slots[:, None] + self.offset) // self.size + heads)


def write(place: Place, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Returns `q`, so that the attention depends on this call."""
    slots = place.views.rows[: len(q), SLOT]
    writers = np.flatnonzero(slots)
    fresh = torch.cat([x.unflatten(1, (-1, place.dim)) for x in (k, v)], 2)[place.backend.upload(writers)]
    channels = torch.arange(2 * place.dim, device=q.device)
    place.numbers[place.starts(slots[writers]).unsqueeze(2) + channels] = fresh.to(place.numbers.dtype)
    return q


def attend(place: Place, q: Tensor, window: int, *bias: Tensor) -> Tensor:
    views = place.views
    out = torch.zeros_like(q)
    for first, end in zip(views.team_starts[: views.teams[0]], views.team_starts[1:], strict=False):
        seen = [_visible_slots(view, window) for view in views.rows[first:end].tolist()]
        slots = np.setdiff1d(np.concatenate(seen), 0)
        if len(slots):
            keys, values = place.numbers.unfold(0, 2 * place.dim, 1)[place.starts(slots)].float().chunk(2, 2)
            visible = place.backend.upload(np.array([np.isin(slots, own) for own in seen]))
            keys, values = (x.flatten(1)[None] for x in (keys, values))
            operands = q[None, first:end], keys, values, place.dim, visible
            if bias:
                states, profiles, sinks = bias
                own = ScoreBias(states[None, first:end], profiles, sinks[None, first:end])
                distance = place.backend.upload(np.array([_distances(slots, each) for each in seen]))
                out[first:end] = reference.biased_attend(*operands, own, distance)[0]
            else:
                out[first:end] = reference.attend(*operands)[0]
    return out


def _distances(slots: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """How far back each of the sorted `slots` lies, for a row that sees those by position."""
    distances = np.zeros(len(slots), np.int64)
    (back,) = np.nonzero(seen[::-1])
    distances[np.searchsorted(slots, seen[::-1][back])] = back
    return distances


def _visible_slots(view: list[int], window: int) -> np.ndarray:
    table, settled, tail, position, _ = view
    return np.concatenate([host_words(table, settled), host_words(tail, position + 1 - settled)])[-window:]


def delta_rule(
    backend: TensorBackend,
    qkv: Tensor,
    taps: Tensor,
    strength: Tensor,
    log_decay: Tensor,
    links: np.ndarray,
    offset: int,
) -> Tensor:
    heads = strength.shape[1]
    outputs = []
    dim = qkv.shape[1] // (3 * heads)
    filters = taps.view(len(taps), 3, heads, dim).permute(2, 0, 1, 3)  # [head, tap, part, channel]

    def state_at(address: int) -> Tensor:
        size = 4 * heads * dim * (dim + 3 * (len(taps) - 1))
        return backend.at(address + offset, size).view(torch.float32).view(heads, -1, dim)

    for x, beta, decay, (source, target) in zip(qkv, strength, log_decay.exp(), links.tolist(), strict=False):
        before = state_at(source) if source else torch.zeros_like(state_at(target))
        inputs = torch.cat([before[:, dim:], x.view(3, heads, dim).transpose(0, 1)], 1)
        q, k, v = F.silu((inputs.view_as(filters) * filters).sum(1)).split(1, 1)  # each [head, 1, channel]
        q, k = (y * (y.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for y in (q, k))
        matrix = decay.view(-1, 1, 1) * before[:, :dim]
        matrix = matrix + k.mT @ (beta.view(-1, 1, 1) * (v - k @ matrix))
        state_at(target).copy_(torch.cat([matrix, inputs[:, 3:]], 1))
        outputs.append((q @ matrix).flatten() * dim**-0.5)
    return torch.stack(outputs)


def history(backend: TensorBackend, x: Tensor, count: int, links: np.ndarray, offset: int) -> Tensor:
    width = x.shape[1]
    out = x.new_zeros(len(x), count * width)
    for own, earlier, (source, target) in zip(x, out, links.tolist(), strict=False):
        if source:
            earlier.copy_(backend.at(source + offset, earlier.nbytes).view(torch.float32))
        backend.at(target + offset, earlier.nbytes).view(torch.float32).copy_(torch.cat([earlier[width:], own]))
    return out
