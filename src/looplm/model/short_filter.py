"""A causal filter on each channel, over a token and the few before it."""

import torch
from torch import Tensor

from looplm.model.layers import Part, normal, split_into
from looplm.model.rows import Rows


class ShortFilter(Part):
    """The input plus its filtered self, over the root of the number of terms."""

    def __init__(self, width: int, taps: int) -> None:
        super().__init__()
        self.width = width
        self.taps = self.declare("taps", (taps, width), normal(taps**-0.5))  # the oldest token's first

    def forward(self, x: Tensor, rows: Rows, own_taps: Tensor | None = None) -> Tensor:
        """`own_taps` are added to the taps, in their order: [..., tap * head]. A head's channels share one."""
        count = len(self.taps)
        x = x.to(torch.float32)
        inputs = (*split_into(rows.history(x, count - 1), [self.width] * (count - 1)), x)
        taps = list(self.taps.float())
        terms = count + 1
        if own_taps is not None:
            heads = own_taps.shape[-1] // count
            spread = split_into(rows.ops.repeat(own_taps, self.width // heads), [self.width] * count)
            taps = [own + tap for own, tap in zip(spread, taps, strict=True)]
            terms += count
        return sum((each * tap for each, tap in zip(inputs, taps, strict=True)), x) * terms**-0.5
