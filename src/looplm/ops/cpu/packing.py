"""The weight formats, and how a matrix is laid out for the linear kernel.

A matrix is a list of panels of PANEL outputs. A panel is a list of groups of GROUP inputs. A group is a list of steps,
and a step holds one 32-bit word for each output: one float32, two bfloat16, four int8 or eight int4 weights. Integer
levels are stored unsigned, and their group ends with a bfloat16 scale for each output: 8.5 or 4.5 bits a weight.
They hold the weights as `rounding` has mixed them.

GGUF's types keep their own levels and float16 scales. Three steps of 6-bit levels hold sixteen weights. A K type's
block of groups starts with its scales, and each group ends with two bytes for each output, which multiply those.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy import torch
lazy from torch import Tensor

from looplm.ops.cpu.formats import BLOCK_GROUPS, FORMATS, Kind
from looplm.ops.cpu.kernel import Floats, Longs, compiled, helper
from looplm.ops.cpu.memory import round_up
from looplm.ops.cpu.pool import Pool
from looplm.ops.cpu.rounding import BLOCK, GROUP, PANEL, Plan, mix, round_block, round_group
from looplm.ops.cpu.scalar import ahead, bits_of, narrow, on_stack, pointer, widen
from looplm.ops.cpu.tape import TASK, Each, Tape

BITS = {"float32": 32, "bfloat16": 16, "int8": 8, "int4": 4}
LAYOUT = f"v2-panel{PANEL}"  # names the byte layout and the rounding, for whoever stores packed weights
_GROUP_WEIGHTS = GROUP * PANEL
_BLOCK_WEIGHTS = BLOCK * PANEL
_BLOCK_SCALES = BLOCK // GROUP * PANEL


def group_bytes(kind: Kind) -> int:
    bits = FORMATS[kind].bits
    return PANEL * GROUP * bits // 8 + (2 * PANEL if bits <= 8 else 0)


def block_scale_bytes(kind: Kind) -> int:
    return 2 * PANEL * FORMATS[kind].block_scales


def mean_group_bytes(kind: Kind) -> int:
    """With its share of its block's scales."""
    return group_bytes(kind) + block_scale_bytes(kind) // BLOCK_GROUPS


@helper
def _transpose(values: Floats, source: int, size: int, stride: int, height: int, width: int) -> None:
    """A group of weights as [input, output], from `height` rows of `width` numbers of `size` bytes. The rest are 0."""
    if height < PANEL or width < GROUP:
        for i in range(_GROUP_WEIGHTS):
            values[i] = 0
    for output in range(min(height, PANEL)):
        row = source + output * stride
        for i in range(min(width, GROUP)):
            values[i * PANEL + output] = pointer(row, np.float32)[i] if size == 4 else widen(pointer(row, np.uint16)[i])


@helper
def _write_group(out: int, values: Floats, scales: Floats, bits: int) -> None:
    per_word = 32 // bits
    for step in range(bits):
        for output in range(PANEL):
            word: Any = 0
            for i in range(per_word):
                value = values[(step * per_word + i) * PANEL + output]
                if bits > 8:
                    word |= (bits_of(value) if bits == 32 else np.int32(narrow(value))) << (bits * i)
                else:  # an int4 word's low nibbles are four inputs, and its high nibbles the next four
                    unsigned = np.int32(value) + (1 << (bits - 1))
                    word |= unsigned << (8 * (i % 4) + 4 * (i // 4))
            pointer(out, np.int32)[step * PANEL + output] = word
    if bits <= 8:
        for output in range(PANEL):
            pointer(out + 4 * bits * PANEL, np.uint16)[output] = narrow(scales[output])


def _pack_panel(bits: int, source_size: int) -> Callable[..., None]:
    size = group_bytes(bits)

    def kernel(panel: int, out: int, source: int, outputs: int, inputs: int) -> None:
        values = on_stack(_GROUP_WEIGHTS, np.float32)
        scales = on_stack(PANEL, np.float32)
        for first in range(0, inputs, GROUP):
            corner = source + (panel * PANEL * inputs + first) * source_size
            _transpose(values, corner, source_size, inputs * source_size, outputs - panel * PANEL, inputs - first)
            if bits <= 8:
                mix(values)
                round_group(values, scales, bits)
            _write_group(out + first // GROUP * size, values, scales, bits)

    return kernel


def _pack_calibrated_panel(bits: int, source_size: int) -> Callable[..., None]:
    size = group_bytes(bits)

    def kernel(panel: int, out: int, source: int, outputs: int, inputs: int, order: Longs, feedback: Floats) -> None:
        values = on_stack(_GROUP_WEIGHTS, np.float32)
        block = on_stack(_BLOCK_WEIGHTS, np.float32)
        scales = on_stack(_BLOCK_SCALES, np.float32)
        for start in range(0, inputs, BLOCK):
            for turn in range(start, start + BLOCK, GROUP):
                first = start + order[turn] // GROUP * GROUP
                corner = source + (panel * PANEL * inputs + first) * source_size
                _transpose(values, corner, source_size, inputs * source_size, outputs - panel * PANEL, inputs - first)
                mix(values)
                for i in range(turn, turn + GROUP):
                    for output in range(PANEL):
                        block[(i - start) * PANEL + output] = values[order[i] % GROUP * PANEL + output]
            round_block(block, scales, bits, ahead(feedback, start * BLOCK))
            for turn in range(start, start + BLOCK, GROUP):
                for i in range(turn, turn + GROUP):
                    for output in range(PANEL):
                        values[order[i] % GROUP * PANEL + output] = block[(i - start) * PANEL + output]
                group = (start + order[turn]) // GROUP
                if group * GROUP < inputs:
                    _write_group(out + group * size, values, ahead(scales, (turn - start) // GROUP * PANEL), bits)

    return kernel


@dataclass
class PackedMatrix:
    """A matrix [outputs, inputs], or one for each expert."""

    shape: tuple[int, ...]
    kind: Kind
    data: np.ndarray | None = None  # `size` bytes
    name: str = ""  # of the parameter

    @property
    def bits(self) -> int:
        return FORMATS[self.kind].bits

    @property
    def is_rounded(self) -> bool:
        """Whether filling it quantises."""
        return self.kind in (8, 4)

    @property
    def panels(self) -> int:
        return round_up(self.shape[-2], PANEL) // PANEL

    @property
    def groups(self) -> int:
        return round_up(self.shape[-1], GROUP) // GROUP

    @property
    def size(self) -> int:
        return math.prod(self.shape[:-2]) * self.panels * self.groups * mean_group_bytes(self.kind)

    def place(self, data: np.ndarray) -> None:
        self.data = data

    def fill(self, weight: Tensor, pool: Pool, moments: Tensor | None = None) -> None:
        """With the `moments` of its inputs, as `Plan.of` takes them, the rounding is calibrated."""
        assert self.data is not None and weight.shape == self.shape and not FORMATS[self.kind].is_gguf
        source = weight.detach() if weight.dtype == torch.bfloat16 else weight.detach().float()
        source = source.cpu().contiguous().view(-1, *self.shape[-2:])
        plan = () if moments is None or self.bits > 8 else Plan.of(moments)
        kernel = compiled(_pack_calibrated_panel if plan else _pack_panel, self.bits, source.element_size())
        tape = Tape(pool, 1)
        for matrix, target in zip(source, self.data.reshape(len(source), -1), strict=True):
            panel = Each(target, self.groups * group_bytes(self.bits))
            tape.add(kernel, TASK, panel, matrix.data_ptr(), *self.shape[-2:], *plan, tasks=self.panels)
        tape.seal()
        tape.run(1)
