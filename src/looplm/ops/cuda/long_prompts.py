"""PyTorch's attention, for the far part of a prompt, where a chunk's rows would each read a long cache.

A library may order its sums by the shapes that it is given. So a row always runs in the same place of the same call:
the tile of TILE positions that holds it, against every key up to that tile's end. Absent rows and keys are zeros.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from looplm.ops.cuda.cache_write import SLOTS, Heads
from looplm.ops.cuda.numbers import floats_at
from looplm.ops.paging import POSITION, TABLE, host_words
from looplm.ops.tensor.backend import TensorBackend

TILE = 128
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # cuDNN plans for each length


@dataclass
class Tile:
    rows: slice  # of the pass
    places: Tensor  # of those rows in the tile
    slots: Tensor  # by position
    _biases: dict[int, Tensor] = field(default_factory=dict)

    def bias(self, group: int, dtype: torch.dtype) -> Tensor:
        """[place * group, key], made once for all blocks."""
        if group not in self._biases:
            key = torch.arange(len(self.slots), device=self.slots.device)
            hidden = (key > key[-TILE:].repeat_interleave(group)[:, None]) | (self.slots == 0)
            self._biases[group] = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)[None, None]
        return self._biases[group]


def tiles(views: np.ndarray, chosen: np.ndarray, backend: TensorBackend) -> list[Tile]:
    """Of the `chosen` rows. Neighbours share one while they read one table at rising positions."""
    index = np.flatnonzero(chosen)
    if not len(index):
        return []
    table = views[index, TABLE]
    position = views[index, POSITION]
    apart = (np.diff(index) > 1) | (np.diff(table) != 0) | (np.diff(position) <= 0) | (np.diff(position // TILE) != 0)
    found = []
    for rows in np.split(index, 1 + np.flatnonzero(apart)):
        positions = views[rows, POSITION]
        slots = np.zeros((positions[-1] // TILE + 1) * TILE, np.int64)
        slots[: positions[-1] + 1] = host_words(int(views[rows[0], TABLE]), int(positions[-1]) + 1)
        found.append(Tile(slice(rows[0], rows[-1] + 1), backend.upload(positions % TILE), backend.upload(slots)))
    return found


@triton.jit(do_not_specialize=["offset"])
def _gather(
    out: tl.tensor,
    slots: tl.tensor,
    offset: tl.tensor,
    KEYS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    PRECISE: tl.constexpr,
) -> None:
    position = (tl.program_id(0) * KEYS + tl.arange(0, KEYS)).to(tl.int64)
    head = tl.program_id(1)
    slot = tl.load(slots + position)
    channel = tl.arange(0, TILE_WIDTH)[None, :]
    record = tl.multiple_of(floats_at(slot + offset, PRECISE), 16)[:, None] + head * (SLOTS * WIDTH) + channel
    numbers = tl.load(record, (slot != 0)[:, None] & (channel < WIDTH), 0.0)
    tl.store(out + (position[:, None] * KV_HEADS + head) * WIDTH + channel, numbers, channel < WIDTH)


def attend(out: Tensor, q: Tensor, tile: Tile, kv_heads: int, heads: Heads) -> None:
    """Writes the tile's rows of `out`. A KV head's queries stand as more rows, so that no key is repeated."""
    dim = heads.dim
    dtype = torch.float32 if heads.precise else torch.bfloat16
    group = q.shape[1] // (kv_heads * dim)
    records = q.new_empty(len(tile.slots), kv_heads, 2 * dim, dtype=dtype)
    shape = TILE // 4, kv_heads, 2 * dim, triton.next_power_of_2(2 * dim), heads.precise
    _gather[len(records) // shape[0], kv_heads](records, tile.slots, heads.offset, *shape)
    queries = records.new_zeros(kv_heads, TILE, group * dim)
    queries.index_copy_(1, tile.places, q[tile.rows].unflatten(1, (kv_heads, -1)).transpose(0, 1).to(dtype))
    keys, values = records.transpose(0, 1)[None].chunk(2, -1)
    with sdpa_kernel(_KERNELS):
        mixed = F.scaled_dot_product_attention(
            queries.view(1, kv_heads, -1, dim), keys, values, tile.bias(group, dtype)
        )
    out[tile.rows] = mixed[0].unflatten(1, (TILE, group)).transpose(0, 1)[tile.places].flatten(1)
