"""The inner loop of the linear kernel: a few rows times one panel of weights, read once.

Each output is summed over its inputs in order, in a lane of its own. The number of rows changes only how many sums
are in flight, so a row's result is the same to the bit whatever shares the call.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from looplm.ops.cpu.emit import CACHE_LINE, F32, I8, I16, I32, I64, Emitter, filled, vector
from looplm.ops.cpu.packing import GROUP, group_bytes
from looplm.ops.cpu.target import HAS_BF16_DOT, LANES, PATH

WORDS, FLOATS = vector(I32, LANES), vector(F32, LANES)
BYTES, SHORTS = vector(I8, 4 * LANES), vector(I16, 2 * LANES)
VECTOR_BYTES = 4 * LANES
QUANTIZED_GROUP_BYTES = GROUP + 8  # a group of inputs: int8 levels, their float32 scale, and an int32 bias
Cells = dict[tuple[int, int], ir.Value]  # (row, half of the panel) -> a vector of sums


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BFLOATS = vector(_BFloat(), 2 * LANES)


def tile_rows(bits: int) -> tuple[int, int]:
    """The most rows that one sweep takes, and how many make the best use of the registers when there are more."""
    if PATH == "avx512":
        return (8, 8) if bits > 8 else (12, 6)
    return (6, 6) if bits > 8 else (4, 4)


def input_group_bytes(bits: int) -> int:
    return QUANTIZED_GROUP_BYTES if bits <= 8 else 2 * GROUP if bits == 16 and HAS_BF16_DOT else 4 * GROUP


def level_offset(bits: int) -> int:
    """What the integer products see added to each weight. The bias of a group of inputs cancels it."""
    return 0 if bits == 8 and PATH != "avx512" else 1 << bits - 1


def _float_step(e: Emitter, bits: int, totals: Cells, weights: list[ir.Value], rows: list[ir.Value], at: int) -> None:
    b = e.b
    if bits == 16 and HAS_BF16_DOT:
        for row, inputs in enumerate(rows):
            pair = b.bitcast(e.splat(e.load(I32, inputs, 4 * at), LANES), _BFLOATS)
            for half, word in enumerate(weights):
                total = totals[row, half]
                name = "llvm.x86.avx512bf16.dpbf16ps.512"
                b.store(e.call(name, FLOATS, b.load(total), b.bitcast(word, _BFLOATS), pair), total)
        return
    for part in range(32 // bits):
        values = weights
        if bits == 16:
            values = [b.and_(w, filled(WORDS, -0x10000)) if part else b.shl(w, filled(WORDS, 16)) for w in weights]
        for row, inputs in enumerate(rows):
            x = e.splat(e.load(F32, inputs, 4 * (at * 32 // bits + part)), LANES)
            for half, value in enumerate(values):
                e.accumulate(totals[row, half], b.bitcast(value, FLOATS), x)


def _dot(e: Emitter, bits: int, total: ir.Value, weights: list[ir.Value], inputs: list[ir.Value]) -> ir.Value:
    """Add to each lane of `total` the products of its four bytes in each of `weights` and `inputs`."""
    b = e.b
    pairs = [(b.bitcast(w, BYTES), b.bitcast(x, BYTES)) for w, x in zip(weights, inputs, strict=True)]
    if PATH == "avx512":
        for w, x in pairs:
            total = e.call("llvm.x86.avx512.vpdpbusd.512", WORDS, total, w, x)
        return total
    if PATH == "avx2":
        if bits == 8:  # pairs of unsigned products would saturate 16 bits, so move the weights' signs to the inputs
            pairs = [
                (e.call("llvm.abs.v32i8", BYTES, w, ir.IntType(1)(0)), e.call("llvm.x86.avx2.psign.b", BYTES, x, w))
                for w, x in pairs
            ]
        shorts = [e.call("llvm.x86.avx2.pmadd.ub.sw", SHORTS, w, x) for w, x in pairs]
        summed = b.add(*shorts) if bits == 4 else shorts[0]
        return b.add(total, e.call("llvm.x86.avx2.pmadd.wd", WORDS, summed, filled(SHORTS, 1)))
    for w, x in pairs:  # even and odd bytes apart, as 16-bit values; two products always fit
        w, x, eight = b.bitcast(w, SHORTS), b.bitcast(x, SHORTS), filled(SHORTS, 8)
        even = b.mul(b.ashr(b.shl(w, eight), eight), b.ashr(b.shl(x, eight), eight))
        both = b.bitcast(b.add(even, b.mul(b.ashr(w, eight), b.ashr(x, eight))), WORDS)
        sixteen = filled(WORDS, 16)
        total = b.add(total, b.add(b.ashr(b.shl(both, sixteen), sixteen), b.ashr(both, sixteen)))
    return total


def _integer_step(e: Emitter, bits: int, sums: Cells, weights: list[ir.Value], rows: list[ir.Value], at: int) -> None:
    b, nibbles = e.b, filled(WORDS, 0x0F0F0F0F)
    if bits == 4:
        quads = [[b.and_(w, nibbles), b.and_(b.lshr(w, filled(WORDS, 4)), nibbles)] for w in weights]
    else:
        quads = [[w if level_offset(bits) else b.xor(w, filled(WORDS, -0x7F7F7F80))] for w in weights]
    for row, inputs in enumerate(rows):
        xs = [e.splat(e.load(I32, inputs, 4 * (at * 8 // bits + part)), LANES) for part in range(8 // bits)]
        for half in range(2):
            sums[row, half] = _dot(e, bits, sums[row, half], quads[half], xs)


def _emit_tile(e: Emitter, bits: int, count: int, args: list[ir.Value]) -> None:
    panel, groups, inputs, input_stride, out, out_stride, upcoming, pace = args
    b, cells = e.b, [(row, half) for row in range(count) for half in range(2)]
    totals = {cell: e.variable(filled(FLOATS, 0.0)) for cell in cells}
    starts = [e.step(inputs, row, input_stride) for row in range(count)]
    split = max(1, bits // 8)  # float groups are long: run them in parts, to keep the code small
    size, steps = group_bytes(bits) // split, bits // split
    with e.repeat(b.mul(groups, I64(split))) as index:
        group, wanted = e.step(panel, index, size), e.step(upcoming, index, b.sdiv(pace, I64(split)))
        rows = [e.step(start, index, input_group_bytes(bits) // split) for start in starts]
        if bits <= 8:
            sums = {(row, half): e.splat(e.load(I32, rows[row], GROUP + 4), LANES) for row, half in cells}
        for step in range(steps):
            offset = 2 * step * VECTOR_BYTES
            e.prefetch(wanted, 2 * VECTOR_BYTES, offset)
            weights = [e.load(WORDS, group, offset + half * VECTOR_BYTES) for half in range(2)]
            if bits <= 8:
                _integer_step(e, bits, sums, weights, rows, step)
            else:
                _float_step(e, bits, totals, weights, rows, step)
        if bits <= 8:
            offset = 2 * steps * VECTOR_BYTES
            e.prefetch(wanted, CACHE_LINE, offset)
            scales = [e.load_floats(LANES, 2, group, offset + 2 * LANES * half) for half in range(2)]
            for row, half in cells:
                scale = b.fmul(scales[half], e.splat(e.load(F32, rows[row], GROUP), LANES))
                e.accumulate(totals[row, half], b.sitofp(sums[row, half], FLOATS), scale)
    for row, half in cells:
        e.store(b.load(totals[row, half]), e.step(out, row, out_stride), half * VECTOR_BYTES)


@intrinsic(prefer_literal=True)
def multiply_tile(_: Any, bits: Any, count: Any, arguments: Any) -> Any:
    """Multiply `count` rows. While it reads group g of the panel, it prefetches from upcoming + g * pace.

    `arguments` is (panel, groups, inputs, input stride, out, out stride, upcoming, pace).
    """

    def emit(_context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> None:
        values = [b.extract_value(args[2], index) for index in range(len(arguments))]
        e = Emitter(b)
        for rows in e.cases(args[1], range(1, tile_rows(bits.literal_value)[0] + 1)):
            _emit_tile(e, bits.literal_value, rows, values)

    return types.void(bits, types.int64, arguments), emit


@intrinsic
def quantize_group(_: Any, out: Any, values: Any, offset: Any) -> Any:
    """Write GROUP float32 values as the tile reads them, for weights stored with `offset` added."""

    def emit(_context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> None:
        e, floats, words = Emitter(b), vector(F32, GROUP), vector(I32, GROUP)
        x = e.load(floats, b.ptrtoint(args[1], I64))
        sizes = b.bitcast(e.math("fabs", x), words)  # ordered as integers, and a NaN wins
        largest = b.bitcast(e.call(f"llvm.vector.reduce.smax.v{GROUP}i32", I32, sizes), F32)
        scale = b.fdiv(largest, F32(127.0))
        levels = e.math("rint", b.fmul(x, e.splat(b.fdiv(F32(1.0), e.larger(scale, F32(1e-30))), GROUP)))
        levels = b.fptosi(e.larger(levels, filled(floats, -127.0)), words)
        total = e.call(f"llvm.vector.reduce.add.v{GROUP}i32", I32, levels)
        e.store(b.trunc(levels, vector(I8, GROUP)), args[0])
        e.store(scale, args[0], GROUP)
        e.store(b.neg(b.mul(total, b.trunc(args[2], I32))), args[0], GROUP + 4)

    return types.void(types.int64, values, types.int64), emit
