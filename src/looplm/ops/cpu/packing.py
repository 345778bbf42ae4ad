"""The weight formats, and how a matrix is laid out for the linear kernel.

A matrix is a list of panels of PANEL outputs. A panel is a list of groups of GROUP inputs. A group is a list of steps,
and a step holds one 32-bit word for each output: one float32, two bfloat16, four int8 or eight int4 weights. Integer
levels are stored unsigned, and their group ends with a bfloat16 scale for each output: 8.5 or 4.5 bits a weight.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from looplm.ops.cpu.kernel import Floats, compiled, helper
from looplm.ops.cpu.memory import round_up
from looplm.ops.cpu.pool import Pool
from looplm.ops.cpu.scalar import bits_of, f32, narrow, on_stack, pointer, widen
from looplm.ops.cpu.tape import TASK, Each, Tape
from looplm.ops.cpu.target import LANES

BITS = {"float32": 32, "bfloat16": 16, "int8": 8, "int4": 4}
GROUP = 32
PANEL = 2 * LANES
LAYOUT = f"v1-panel{PANEL}"  # names the byte layout and the rounding, for whoever stores packed weights


def group_bytes(bits: int) -> int:
    return PANEL * GROUP * bits // 8 + (2 * PANEL if bits <= 8 else 0)


@helper
def _to_levels(values: Floats, scales: Floats, bits: int) -> None:
    """Replace a group of weights, [input, output], by their levels, as `reference.quantize` rounds them."""
    lowest = f32(-(1 << bits - 1))
    for output in range(PANEL):  # every loop over outputs becomes one vector operation
        scales[output] = 0
    for i in range(GROUP):
        for output in range(PANEL):
            value, extreme = values[i * PANEL + output], scales[output]
            scales[output] = value if abs(value) > abs(extreme) or value == abs(extreme) else extreme
    products, squares = on_stack(PANEL, np.float32), on_stack(PANEL, np.float32)
    for output in range(PANEL):
        scales[output], products[output], squares[output] = widen(narrow(scales[output] / lowest)), 0, 0
    for i in range(GROUP):
        for output in range(PANEL):
            value, scale = values[i * PANEL + output], scales[output]
            level = min(max(np.rint(value / (scale if scale != 0 else f32(1))), lowest), -lowest - f32(1))
            values[i * PANEL + output] = level
            products[output] += level * value
            squares[output] += level * level
    for output in range(PANEL):
        fitted = products[output] / max(squares[output], f32(1))
        scales[output] = fitted if bits == 4 or fitted != fitted else scales[output]  # a NaN must not be hidden


def _pack_panel(bits: int, source_size: int) -> Callable[..., None]:
    size, per_word = group_bytes(bits), 32 // bits

    def kernel(panel: int, out: int, source: int, outputs: int, inputs: int) -> None:
        values, scales = on_stack(_GROUP_WEIGHTS, np.float32), on_stack(PANEL, np.float32)
        for group in range((inputs + GROUP - 1) // GROUP):
            height, width = min(PANEL, outputs - panel * PANEL), min(GROUP, inputs - group * GROUP)
            if height < PANEL or width < GROUP:
                for i in range(_GROUP_WEIGHTS):
                    values[i] = 0
            for output in range(height):
                row = source + ((panel * PANEL + output) * inputs + group * GROUP) * source_size
                for i in range(width):
                    value = pointer(row, np.float32)[i] if source_size == 4 else widen(pointer(row, np.uint16)[i])
                    values[i * PANEL + output] = value
            if bits <= 8:
                _to_levels(values, scales, bits)
                for output in range(PANEL):
                    pointer(out + (group + 1) * size - 2 * PANEL, np.uint16)[output] = narrow(scales[output])
            for step in range(bits):
                for output in range(PANEL):
                    word: Any = 0
                    for i in range(per_word):
                        value = values[(step * per_word + i) * PANEL + output]
                        if bits > 8:
                            word |= (bits_of(value) if bits == 32 else np.int32(narrow(value))) << bits * i
                        else:  # an int4 word's low nibbles are four inputs, and its high nibbles the next four
                            word |= np.int32(value) + (1 << bits - 1) << 8 * (i % 4) + 4 * (i // 4)
                    pointer(out + group * size, np.int32)[step * PANEL + output] = word

    return kernel


_GROUP_WEIGHTS = GROUP * PANEL


@dataclass
class PackedMatrix:
    """A matrix [outputs, inputs], or one for each expert."""

    shape: tuple[int, ...]
    bits: int
    data: np.ndarray | None = None  # `size` bytes

    @property
    def panels(self) -> int:
        return round_up(self.shape[-2], PANEL) // PANEL

    @property
    def groups(self) -> int:
        return round_up(self.shape[-1], GROUP) // GROUP

    @property
    def size(self) -> int:
        return math.prod(self.shape[:-2]) * self.panels * self.groups * group_bytes(self.bits)

    def fill(self, weight: Tensor, pool: Pool) -> None:
        assert self.data is not None and weight.shape == self.shape
        source = weight.detach() if weight.dtype == torch.bfloat16 else weight.detach().float()
        source = source.cpu().contiguous().view(-1, *self.shape[-2:])
        kernel, tape = compiled(_pack_panel, self.bits, source.element_size()), Tape(pool, 1)
        for matrix, target in zip(source, self.data.reshape(len(source), -1), strict=True):
            panel = Each(target, self.groups * group_bytes(self.bits))
            tape.add(kernel, TASK, panel, matrix.data_ptr(), *self.shape[-2:], tasks=self.panels)
        tape.seal()
        tape.run(1)
