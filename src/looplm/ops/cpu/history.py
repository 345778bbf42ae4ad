"""The last few inputs of a short filter, which each row takes over from the row before it."""

import numpy as np

from looplm.ops.cpu.kernel import Longs
from looplm.ops.cpu.scalar import ahead, f32, pointer


def history(
    rows: Longs, links: Longs, offset: int, width: int, count: int, x: int, x_stride: int, out: int, out_stride: int
) -> None:
    """Every row in order, with `links` as for the delta rule. A state is `count` inputs, oldest first."""
    for row in range(rows[0]):
        source = links[2 * row]
        earlier = pointer(out + row * out_stride, np.float32)
        before = pointer(source + offset, np.float32)
        for i in range(count * width):
            earlier[i] = before[i] if source else f32(0)
        after = pointer(links[2 * row + 1] + offset, np.float32)
        for i in range((count - 1) * width):
            after[i] = earlier[width + i]
        newest = ahead(after, (count - 1) * width)
        own = pointer(x + row * x_stride, np.float32)
        for i in range(width):
            newest[i] = own[i]
