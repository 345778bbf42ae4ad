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

from looplm.ops.cuda.cache_write import Heads
from looplm.ops.cuda.records import keys_and_values
from looplm.ops.paging import POSITION, TABLE, Views, host_words
from looplm.ops.tensor.backend import TensorBackend

TILE = 128
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # cuDNN plans for each length


@dataclass
class Tile:
    rows: slice  # of the pass
    places: Tensor  # of those rows in the tile
    slots: Tensor  # by position
    later_slots: Tensor  # of the differences, in a residual cache
    _biases: dict[int, Tensor] = field(default_factory=dict)

    def bias(self, group: int, dtype: torch.dtype) -> Tensor:
        """[place * group, key], made once for all blocks."""
        if group not in self._biases:
            key = torch.arange(len(self.slots), device=self.slots.device)
            hidden = (key > key[-TILE:].repeat_interleave(group)[:, None]) | (self.slots == 0)
            self._biases[group] = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)[None, None]
        return self._biases[group]


def tiles(views: Views, chosen: np.ndarray, backend: TensorBackend) -> list[Tile]:
    """Of the `chosen` rows. Neighbours share one while they read one table at rising positions."""
    index = np.flatnonzero(chosen)
    if not len(index):
        return []
    table = views.by_team.rows[index, TABLE]
    position = views.rows[index, POSITION]
    apart = (np.diff(index) > 1) | (np.diff(table) != 0) | (np.diff(position) <= 0) | (np.diff(position // TILE) != 0)
    found = []
    for rows in np.split(index, 1 + np.flatnonzero(apart)):
        positions = views.rows[rows, POSITION]
        count = int(positions[-1]) + 1
        slots = np.zeros((2, (positions[-1] // TILE + 1) * TILE), np.int64)
        slots[0, :count] = host_words(int(views.rows[rows[0], TABLE]), count)
        if views.differences:
            slots[1, :count] = host_words(int(views.differences.rows[rows[0], TABLE]), count)
        found.append(Tile(slice(rows[0], rows[-1] + 1), backend.upload(positions % TILE), *backend.upload(slots)))
    return found


@triton.jit(do_not_specialize=["offset", "later_offset"])
def _gather(
    out: tl.tensor,
    slots: tl.tensor,
    later_slots: tl.tensor,
    offset: tl.tensor,
    later_offset: tl.tensor,
    KEYS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    position = (tl.program_id(0) * KEYS + tl.arange(0, KEYS)).to(tl.int64)
    head = tl.program_id(1)
    channel = tl.arange(0, TILE_WIDTH)[None, :]
    slot = tl.load(slots + position)
    later = tl.load(later_slots + position)
    keys, values = keys_and_values(slot, later, offset, later_offset, head, channel, DIM, BITS)
    record = out + (position[:, None] * KV_HEADS + head) * 2 * DIM + channel
    tl.store(record, keys, channel < DIM)
    tl.store(record + DIM, values, channel < DIM)


def attend(out: Tensor, q: Tensor, tile: Tile, kv_heads: int, heads: Heads) -> None:
    """Writes the tile's rows of `out`. A KV head's queries stand as more rows, so that no key is repeated."""
    dim = heads.dim
    dtype = torch.float32 if heads.bits == 32 else torch.bfloat16
    group = q.shape[1] // (kv_heads * dim)
    records = q.new_empty(len(tile.slots), kv_heads, 2 * dim, dtype=dtype)
    shape = TILE // 4, kv_heads, dim, triton.next_power_of_2(dim), heads.bits
    _gather[len(records) // shape[0], kv_heads](records, tile.slots, tile.later_slots, *heads.offsets, *shape)
    queries = records.new_zeros(kv_heads, TILE, group * dim)
    queries.index_copy_(1, tile.places, q[tile.rows].unflatten(1, (kv_heads, -1)).transpose(0, 1).to(dtype))
    keys, values = records.transpose(0, 1)[None].chunk(2, -1)
    with sdpa_kernel(_KERNELS):
        mixed = F.scaled_dot_product_attention(
            queries.view(1, kv_heads, -1, dim), keys, values, tile.bias(group, dtype)
        )
    out[tile.rows] = mixed[0].unflatten(1, (TILE, group)).transpose(0, 1)[tile.places].flatten(1).to(out.dtype)
