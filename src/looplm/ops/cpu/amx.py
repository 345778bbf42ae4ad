"""The linear kernel's inner loop on Intel's AMX, for up to 16 rows. A panel's steps are already the rows of its tiles.

Integer sums are exact and are scaled as in the plain tile, so the two agree to the bit and may take turns. bfloat16
sums round in their own way, so there AMX takes every row or none.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from looplm.ops.cpu.emit import CACHE_LINE, I8, I16, I64, Emitter, filled, vector
from looplm.ops.cpu.formats import FORMATS, Kind
from looplm.ops.cpu.linear_tile import (
    FLOATS,
    WORDS,
    Tile,
    add_group,
    input_bias,
    input_group_bytes,
    quads,
    weight_scales,
)
from looplm.ops.cpu.packing import GROUP, group_bytes

AMX_ROWS = 16
_HALF = 64  # bytes of half a panel's step
_STEP = 128
# Tile registers. Sums and weights have one for each half of the panel.
_SUMS = (0, 1)
_INPUTS = 2
_WEIGHTS = (3, 4)
_CHUNK = 8  # groups whose sums are stored before any is read, since a tile is slow to store
# A group's record on the stack: its sums, then the weights' scales, then int4 levels widened to bytes.
_SCALES = AMX_ROWS * _STEP
_LEVELS = (AMX_ROWS + 1) * _STEP
_RECORD = (AMX_ROWS + 9) * _STEP


def instruction(e: Emitter, name: str, *registers: int, address: ir.Value = None, stride: ir.Value = None) -> None:
    operands = [I8(register) for register in registers]
    if address:
        operands.append(e.b.inttoptr(address, I8.as_pointer()))
    if stride:
        operands.append(stride)
    e.call(f"llvm.x86.{name}", ir.VoidType(), *operands)


def _on_stack(e: Emitter, size: int) -> ir.Value:
    room = cgutils.alloca_once(e.b, I8, size=size)
    room.align = CACHE_LINE
    return e.b.ptrtoint(room, I64)


def _configure(e: Emitter, count: ir.Value, depth: int) -> None:
    """`depth` is the number of 32-bit words in a row of inputs."""
    config = _on_stack(e, 64)
    rows = e.b.trunc(count, I8)
    shapes = dict.fromkeys(_SUMS, (rows, _HALF)) | {_INPUTS: (rows, 4 * depth)}
    e.store(vector(I8, 64)([1] + [0] * 63), config)  # palette 1
    for register, (height, width) in (shapes | dict.fromkeys(_WEIGHTS, (I8(depth), _HALF))).items():
        e.store(I16(width), config, 16 + 2 * register)
        e.store(height, config, 48 + register)
    instruction(e, "ldtilecfg", address=config)


def _multiply_group(e: Emitter, kind: Kind, tile: Tile, index: ir.Value, weights: ir.Value) -> None:
    e.prefetch(e.step(tile.upcoming, index, tile.pace), group_bytes(kind))
    inputs = e.step(tile.inputs, index, input_group_bytes(kind))
    instruction(e, "tileloadd64", _INPUTS, address=inputs, stride=tile.input_stride)
    for half in range(2):
        instruction(e, "tileloadd64", _WEIGHTS[half], address=e.step(weights, half, _HALF), stride=I64(_STEP))
        instruction(e, "tdpbf16ps" if kind == 16 else "tdpbsud", _SUMS[half], _INPUTS, _WEIGHTS[half])


def _zero_sums(e: Emitter) -> None:
    for register in _SUMS:
        instruction(e, "tilezero", register)


def _store_sums(e: Emitter, out: ir.Value, stride: ir.Value) -> None:
    for half, register in enumerate(_SUMS):
        instruction(e, "tilestored64", register, address=e.step(out, half, _HALF), stride=stride)


def _sum_group(e: Emitter, kind: Kind, tile: Tile, index: ir.Value, record: ir.Value) -> None:
    weights = e.step(tile.panel, index, group_bytes(kind))
    for half, scales in enumerate(weight_scales(e, kind, weights)):
        e.store(scales, record, _SCALES + half * _HALF)
    bits = FORMATS[kind].bits
    if bits == 4:
        for step in range(bits):
            for half in range(2):
                for part, quad in enumerate(quads(e, bits, e.load(WORDS, weights, step * _STEP + half * _HALF))):
                    e.store(quad, record, _LEVELS + (2 * step + part) * _STEP + half * _HALF)
        weights = e.step(record, 1, _LEVELS)
    _zero_sums(e)
    _multiply_group(e, kind, tile, index, weights)
    _store_sums(e, record, I64(_STEP))


def _integers(e: Emitter, kind: Kind, count: ir.Value, tile: Tile) -> None:
    b = e.b
    records = _on_stack(e, _CHUNK * _RECORD)
    with e.repeat(b.sdiv(b.add(tile.groups, I64(_CHUNK - 1)), I64(_CHUNK))) as chunk:
        first = b.mul(chunk, I64(_CHUNK))
        groups = e.call("llvm.smin.i64", I64, b.sub(tile.groups, first), I64(_CHUNK))
        with e.repeat(groups) as group:
            _sum_group(e, kind, tile, b.add(first, group), e.step(records, group, _RECORD))
        with e.repeat(count) as row:
            out = e.step(tile.out, row, tile.out_stride)
            begun = b.icmp_signed(">", chunk, I64(0))
            totals = [e.variable(b.select(begun, e.load(FLOATS, out, at), filled(FLOATS, 0.0))) for at in (0, _HALF)]
            with e.repeat(groups) as group:
                record = e.step(records, group, _RECORD)
                row_inputs = e.step(tile.inputs, row, tile.input_stride)
                inputs = e.step(row_inputs, b.add(first, group), input_group_bytes(kind))
                for half, total in enumerate(totals):
                    sums = b.add(e.load(WORDS, e.step(record, row, _STEP), half * _HALF), input_bias(e, kind, inputs))
                    add_group(e, kind, total, sums, e.load(FLOATS, record, _SCALES + half * _HALF), inputs)
            for half, total in enumerate(totals):
                e.store(b.load(total), out, half * _HALF)


def emit_amx_tile(e: Emitter, kind: Kind, count: ir.Value, tile: Tile) -> None:
    _configure(e, count, GROUP // (2 if kind == 16 else 4))
    if kind == 16:
        _zero_sums(e)
        with e.repeat(tile.groups) as index:
            _multiply_group(e, kind, tile, index, e.step(tile.panel, index, group_bytes(kind)))
        _store_sums(e, tile.out, tile.out_stride)
    else:
        _integers(e, kind, count, tile)
    instruction(e, "tilerelease")


@intrinsic(prefer_literal=True)
def multiply_amx_tile(_: Any, kind: Any, count: Any, arguments: Any) -> Any:
    """As `multiply_tile`."""

    def emit(_context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> None:
        emit_amx_tile(Emitter(b), kind.literal_value, args[1], Tile.of(b, args[2]))

    return types.void(kind, types.int64, arguments), emit
