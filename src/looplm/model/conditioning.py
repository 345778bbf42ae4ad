"""Ways to tell shared blocks which loop they are in."""

import torch
import torch.nn.functional as F
from torch import Tensor

from looplm.model.layers import Part, constant, device_of, fan_in
from looplm.model.rope import frequencies
from looplm.model.rows import Rows
from looplm.ops import reference
from looplm.spec.axes import Rope
from looplm.spec.axes.conditioning import CODE_WIDTH

_CODE_RATES = frequencies(Rope(), CODE_WIDTH)  # made in a block, it would break the compiled graph


def add_step_code(x: Tensor, rows: Rows) -> Tensor:
    """The Universal Transformer's sinusoids, of the position and of the loop."""
    rates = frequencies(Rope(), x.shape[-1])
    return x + (rows.ops.waves(rows.position, rates) + rows.ops.waves(rows.loop, rates)).to(x.dtype)


class Modulation(Part):
    """TMLT's gains and gates for one block. They depend on the loop alone, so they are a table."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        for index, (inputs, outputs) in enumerate([(CODE_WIDTH, width), (width, width), (width, 4 * width)]):
            # The last map starts at zero, which makes the block the identity.
            self.declare(f"weight{index}", (outputs, inputs), fan_in(inputs) if index < 2 else constant(0))
            self.declare(f"bias{index}", (outputs,), constant(0))

    def open_gates(self) -> None:
        """A new block then starts as it would with no modulation, and not as the identity."""
        self.get_parameter("bias2")[: 2 * self.width] = 1

    def forward(self, rows: Rows) -> list[tuple[Tensor, Tensor]]:
        """(input gain, output gate) for the mixer and for the MLP."""
        table = reference.waves(torch.arange(rows.loop_limit, device=device_of(rows)), _CODE_RATES)
        for index in range(3):
            weight = getattr(self, f"weight{index}")
            bias = getattr(self, f"bias{index}")
            table = reference.linear(F.silu(table) if index else table, weight) + bias
        gates, gains = table.chunk(2, -1)
        own = rows.ops.lookup(torch.cat([1 + gains, gates], -1), rows.loop)
        parts = [own[..., start : start + self.width] for start in range(0, 4 * self.width, self.width)]
        return [(parts[0], parts[2]), (parts[1], parts[3])]
