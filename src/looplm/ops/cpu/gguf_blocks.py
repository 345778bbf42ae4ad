"""Weights in GGUF's own blocks. They are rearranged for the linear kernel, or looked up as they are, and never rounded.

A row of such a tensor is a list of blocks, each of one group or of BLOCK_GROUPS. A quad is four unsigned levels, a byte
each. Each type has a function for a group's quads, and a K type one for the bytes that multiply its block's scales.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from looplm.ops.cpu.formats import BLOCK_GROUPS, FORMATS, Kind
from looplm.ops.cpu.kernel import Floats, Longs, compiled, helper
from looplm.ops.cpu.memory import round_up
from looplm.ops.cpu.packing import GROUP, PANEL, PackedMatrix, block_scale_bytes, group_bytes
from looplm.ops.cpu.pool import Pool
from looplm.ops.cpu.scalar import f32, half_at, on_stack, pointer
from looplm.ops.cpu.tape import TASK, Each, Tape

_QUADS = GROUP // 4
_NIBBLES = 0x0F0F0F0F


@helper
def _word(address: int) -> Any:
    return np.int64(pointer(address, np.uint32)[0])


@helper
def _q8_0_quad(block: int, _group: int, quad: int) -> Any:
    return _word(block + 2 + 4 * quad) ^ 0x80808080


@helper
def _q4_0_quad(block: int, _group: int, quad: int) -> Any:
    return _word(block + 2 + 4 * (quad % 4)) >> 4 * (quad // 4) & _NIBBLES


@helper
def _q4_k_quad(block: int, group: int, quad: int) -> Any:
    return _word(block + 16 + 32 * (group // 2) + 4 * quad) >> 4 * (group % 2) & _NIBBLES


@helper
def _q6_k_quad(block: int, group: int, quad: int) -> Any:
    low = _word(block + 64 * (group // 4) + 32 * (group % 2) + 4 * quad) >> 4 * (group % 4 // 2)
    high = _word(block + 128 + 32 * (group // 4) + 4 * quad) >> 2 * (group % 4)
    return low & _NIBBLES | (high & 0x03030303) << 4


@helper
def _q4_k_factor(block: int, group: int, which: int) -> Any:
    """The scale's, then the minimum's. Of the last four groups, their six bits are stored in two places."""
    packed = pointer(block + 4, np.uint8)
    own = np.int64(packed[4 * which + group % 4])
    if group < 4:
        return own & 63
    return np.int64(packed[4 + group]) >> 4 * which & 15 | own >> 6 << 4


@helper
def _q6_k_factor(block: int, group: int, which: int) -> Any:
    """One for each run."""
    return np.int64(pointer(block + 192, np.int8)[2 * group + which])


@helper
def _no_factor(_block: int, _group: int, _which: int) -> Any:
    return 1


class _Blocks(NamedTuple):
    size: int  # bytes
    scales_at: int
    groups: int
    quad: Any
    factor: Any


_BLOCKS: dict[Kind, _Blocks] = {
    "Q8_0": _Blocks(34, 0, 1, _q8_0_quad, _no_factor),
    "Q4_0": _Blocks(18, 0, 1, _q4_0_quad, _no_factor),
    "Q6_K": _Blocks(210, 208, BLOCK_GROUPS, _q6_k_quad, _q6_k_factor),
    "Q4_K": _Blocks(144, 0, BLOCK_GROUPS, _q4_k_quad, _q4_k_factor),
}


@helper
def _step_word(quads: Longs, step: int, bits: int) -> Any:
    """As `linear_tile.quads` reads it."""
    if bits == 8:
        return quads[step]
    if bits == 4:
        return quads[2 * step] | quads[2 * step + 1] << 4
    first = step // 3 * 4
    return quads[first + step % 3] | (quads[first + 3] >> 2 * (step % 3) & 0x03030303) << 6


def _rearrange_panel(kind: str) -> Callable[..., None]:
    block_size, scales_at, block_groups, quad_of, factor_of = _BLOCKS[kind]
    bits = FORMATS[kind].bits
    block_scales = FORMATS[kind].block_scales
    size = group_bytes(kind)
    header_size = block_scale_bytes(kind)

    def kernel(panel: int, out: int, source: int, outputs: int, blocks: int) -> None:
        quads = on_stack(_QUADS, np.int64)
        for index in range(blocks):
            header = out + index * (header_size + block_groups * size)
            for output in range(PANEL):
                row = min(panel * PANEL + output, outputs - 1)
                block = source + (row * blocks + index) * block_size
                scales = pointer(block + scales_at, np.uint16)
                for which in range(block_scales):
                    pointer(header, np.uint16)[which * PANEL + output] = scales[which]
                for group in range(block_groups):
                    target = header + header_size + group * size
                    for quad in range(_QUADS):
                        quads[quad] = quad_of(block, group, quad)
                    for step in range(bits):
                        pointer(target, np.uint32)[step * PANEL + output] = _step_word(quads, step, bits)
                    tail = target + 4 * bits * PANEL
                    if block_scales:
                        for which in range(2):
                            pointer(tail, np.int8)[which * PANEL + output] = factor_of(block, group, which)
                    else:
                        pointer(tail, np.uint16)[output] = scales[0]

    return kernel


def fill_from_blocks(matrix: PackedMatrix, blocks: np.ndarray, pool: Pool) -> None:
    """`blocks` are the bytes of a tensor of the matrix's own kind: [output, byte]."""
    layout = _BLOCKS[matrix.kind]
    count = matrix.groups // layout.groups
    assert matrix.data is not None and blocks.flags.c_contiguous
    assert blocks.shape == (matrix.shape[0], count * layout.size)
    panel = Each(matrix.data, matrix.size // matrix.panels)
    tape = Tape(pool, 1)
    tape.add(compiled(_rearrange_panel, matrix.kind), TASK, panel, blocks, len(blocks), count, tasks=matrix.panels)
    tape.seal()
    tape.run(1)


class BlockTable(NamedTuple):
    """An embedding, as it is stored."""

    kind: str
    shape: tuple[int, ...]
    blocks: np.ndarray


def lookup(kind: str) -> Callable[..., None]:
    block_size, scales_at, block_groups, quad_of, factor_of = _BLOCKS[kind]
    has_minimum = FORMATS[kind].has_minimum
    offset = 0 if has_minimum else 1 << (FORMATS[kind].bits - 1)
    run_quads = _QUADS // FORMATS[kind].runs

    def kernel(out: Floats, index: Longs, table: int, entries: int, width: int) -> None:
        groups = width // GROUP
        entry = table + min(index[0], entries - 1) * (groups // block_groups) * block_size
        for position in range(groups):
            block = entry + position // block_groups * block_size
            group = position % block_groups
            minimum = half_at(block + scales_at + 2) * f32(factor_of(block, group, 1)) if has_minimum else f32(0)
            for quad in range(_QUADS):
                scale = half_at(block + scales_at) * f32(factor_of(block, group, quad // run_quads))
                levels = quad_of(block, group, quad)
                for i in range(4):
                    out[position * GROUP + 4 * quad + i] = scale * f32((levels >> 8 * i & 255) - offset) - minimum

    return kernel


@dataclass
class StackedMatrix:
    """Matrices on top of each other: a file may store the parts of one, such as q, k and v, in different types."""

    parts: list[PackedMatrix]
    name: str = ""  # of the parameter

    @property
    def shape(self) -> tuple[int, int]:
        return sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]

    @property
    def is_rounded(self) -> bool:
        return any(part.is_rounded for part in self.parts)

    @property
    def size(self) -> int:
        return sum(round_up(part.size, 64) for part in self.parts)

    def place(self, data: np.ndarray) -> None:
        starts = accumulate((round_up(part.size, 64) for part in self.parts), initial=0)
        for part, start in zip(self.parts, starts, strict=False):
            part.data = data[start : start + part.size]
