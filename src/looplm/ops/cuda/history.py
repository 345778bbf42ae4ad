"""The last few inputs of a short filter, as in `cpu.history`. A row whose target is 0 only pads the pass."""

import triton
import triton.language as tl
from torch import Tensor

from looplm.ops.cuda.numbers import floats_at, only_if

_TILE = 128  # channels


@triton.jit(do_not_specialize=["rows", "offset"])
def _history(
    out: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    links: tl.tensor,
    rows: tl.tensor,
    offset: tl.tensor,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    channel = tl.program_id(0) * TILE + tl.arange(0, TILE)
    inside = channel < WIDTH
    row = 0
    while row < rows:
        source = tl.load(links + 2 * row)
        target = tl.load(links + 2 * row + 1)
        before = floats_at(source + offset, True) + channel
        after = floats_at(target + offset, True) + channel
        writes = only_if(target != 0, inside)
        for place in tl.static_range(COUNT):
            value = tl.load(before + place * WIDTH, only_if(source != 0, inside), 0.0)
            tl.store(out + (row * COUNT + place) * WIDTH + channel, value, inside)
            tl.debug_barrier()  # a prompt's state is updated in place
            if place > 0:
                tl.store(after + (place - 1) * WIDTH, value, writes)
        tl.store(after + (COUNT - 1) * WIDTH, tl.load(x + row * x_stride + channel, inside, 0.0), writes)
        tl.debug_barrier()
        row += 1


def history(x: Tensor, count: int, links: Tensor, offset: int) -> Tensor:
    rows, width = x.shape
    out = x.new_empty(rows, count * width)
    _history[(triton.cdiv(width, _TILE),)](out, x, x.stride(0), links, rows, offset, width, count, _TILE)
    return out
