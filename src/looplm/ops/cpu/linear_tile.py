"""The inner loop of the linear kernel: a few rows times one panel of weights, read once.

Each output is summed over its inputs in order, in a lane of its own. The number of rows changes only how many sums
are in flight, so a row's result is the same to the bit whatever shares the call.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from looplm.ops.cpu.emit import CACHE_LINE, F32, I32, I64, Emitter, filled, vector
from looplm.ops.cpu.linear_products import Products, products_for
from looplm.ops.cpu.packing import GROUP, group_bytes
from looplm.ops.cpu.rounding import SPANS
from looplm.ops.cpu.target import HAS_BF16_DOT, LANES, PATH

WORDS = vector(I32, LANES)
FLOATS = vector(F32, LANES)
VECTOR_BYTES = 4 * LANES
PRODUCTS = {bits: products_for(PATH, bits, LANES) for bits in (8, 4)}
type Cells = dict[tuple[int, int], ir.Value]  # (row, half of the panel) -> a vector of sums


class Tile(NamedTuple):
    """While it reads group g of the panel, it prefetches from upcoming + g * pace."""

    panel: ir.Value
    groups: ir.Value
    inputs: ir.Value
    input_stride: ir.Value
    out: ir.Value
    out_stride: ir.Value
    upcoming: ir.Value
    pace: ir.Value

    @classmethod
    def of(cls, b: ir.IRBuilder, arguments: ir.Value) -> Tile:
        return cls(*(b.extract_value(arguments, index) for index in range(len(cls._fields))))


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BFLOATS = vector(_BFloat(), 2 * LANES)


def tile_rows(bits: int) -> tuple[int, int]:
    """The most rows that one sweep takes, and how many make the best use of the registers when there are more."""
    if bits <= 8:
        return PRODUCTS[bits].rows
    return (8, 8) if PATH == "avx512" else (6, 6)


def input_group_bytes(bits: int) -> int:
    if bits <= 8:  # the levels, their float32 scale, and an int32 bias
        return GROUP * PRODUCTS[bits].input_bytes + 8
    return 2 * GROUP if bits == 16 and HAS_BF16_DOT else 4 * GROUP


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


def quads(e: Emitter, bits: int, word: ir.Value) -> list[ir.Value]:
    """A step's levels, a byte each."""
    if bits == 8:
        return [word]
    return [e.b.and_(x, filled(WORDS, 0x0F0F0F0F)) for x in (word, e.b.lshr(word, filled(WORDS, 4)))]


def _integer_step(
    e: Emitter, products: Products, sums: Cells, weights: list[ir.Value], rows: list[ir.Value], at: int
) -> None:
    halves = []
    for half_panel in weights:
        levels = quads(e, products.bits, half_panel)
        halves.append([x for quad in levels for x in products.operands(e, quad)])
    for word, operands in enumerate(zip(*halves, strict=True), at * len(halves[0])):
        for row, inputs in enumerate(rows):
            x = e.splat(e.load(I32, inputs, 4 * word), LANES)
            for half, operand in enumerate(operands):
                sums[row, half] = products.add(e, sums[row, half], operand, x)


def weight_scales(e: Emitter, bits: int, group: ir.Value) -> list[ir.Value]:
    return [e.load_floats(LANES, 2, group, group_bytes(bits) - 2 * LANES * (2 - half)) for half in range(2)]


def input_bias(e: Emitter, bits: int, inputs: ir.Value) -> ir.Value:
    return e.splat(e.load(I32, inputs, input_group_bytes(bits) - 4), LANES)


def add_group(e: Emitter, bits: int, total: ir.Value, sums: ir.Value, scales: ir.Value, inputs: ir.Value) -> None:
    """Add a group's integer sums to the variable `total`."""
    scale = e.splat(e.load(F32, inputs, input_group_bytes(bits) - 8), LANES)
    e.accumulate(total, e.b.sitofp(sums, FLOATS), e.b.fmul(scales, scale))


def emit_tile(e: Emitter, bits: int, count: int, tile: Tile) -> None:
    b = e.b
    cells = [(row, half) for row in range(count) for half in range(2)]
    products = PRODUCTS.get(bits)
    totals = {cell: e.variable(filled(FLOATS, 0.0)) for cell in cells}
    starts = [e.step(tile.inputs, row, tile.input_stride) for row in range(count)]
    split = max(1, bits // 8)  # float groups are long: run them in parts, to keep the code small
    size = group_bytes(bits) // split
    steps = bits // split
    with e.repeat(b.mul(tile.groups, I64(split))) as index:
        group = e.step(tile.panel, index, size)
        wanted = e.step(tile.upcoming, index, b.sdiv(tile.pace, I64(split)))
        rows = [e.step(start, index, input_group_bytes(bits) // split) for start in starts]
        if products:
            sums = {(row, half): products.start(input_bias(e, bits, rows[row])) for row, half in cells}
        for step in range(steps):
            offset = 2 * step * VECTOR_BYTES
            e.prefetch(wanted, 2 * VECTOR_BYTES, offset)
            weights = [e.load(WORDS, group, offset + half * VECTOR_BYTES) for half in range(2)]
            if products:
                _integer_step(e, products, sums, weights, rows, step)
            else:
                _float_step(e, bits, totals, weights, rows, step)
        if products:
            e.prefetch(wanted, CACHE_LINE, 2 * steps * VECTOR_BYTES)
            scales = weight_scales(e, bits, group)
            for row, half in cells:
                whole = products.finish(e, sums[row, half], input_bias(e, bits, rows[row]))
                add_group(e, bits, totals[row, half], whole, scales[half], rows[row])
    for row, half in cells:
        e.store(b.load(totals[row, half]), e.step(tile.out, row, tile.out_stride), half * VECTOR_BYTES)


@intrinsic(prefer_literal=True)
def multiply_tile(_: Any, bits: Any, count: Any, arguments: Any) -> Any:
    """Multiply `count` rows. `arguments` are the fields of a `Tile`."""

    def emit(_context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> None:
        e = Emitter(b)
        tile = Tile.of(b, args[2])
        for rows in e.cases(args[1], range(1, tile_rows(bits.literal_value)[0] + 1)):
            emit_tile(e, bits.literal_value, rows, tile)

    return types.void(bits, types.int64, arguments), emit


def emit_quantize(e: Emitter, bits: int, out: ir.Value, values: ir.Value) -> None:
    b = e.b
    floats = vector(F32, GROUP)
    words = vector(I32, GROUP)
    products = PRODUCTS[bits]
    x = e.load(floats, values)
    for span in SPANS:  # as `rounding.mix` does to the weights
        signs = floats([-1.0 if i & span else 1.0 for i in range(GROUP)])
        x = e.math("fmuladd", x, signs, e.pick(x, x, [i ^ span for i in range(GROUP)]))
    sizes = b.bitcast(e.math("fabs", x), words)  # ordered as integers, and a NaN wins
    largest = b.bitcast(e.call(f"llvm.vector.reduce.smax.v{GROUP}i32", I32, sizes), F32)
    scale = b.fdiv(largest, F32(127.0))
    levels = e.math("rint", b.fmul(x, e.splat(b.fdiv(F32(1.0), e.larger(scale, F32(1e-30))), GROUP)))
    levels = b.fptosi(e.larger(levels, filled(floats, -127.0)), words)
    total = e.call(f"llvm.vector.reduce.add.v{GROUP}i32", I32, levels)
    e.store(products.inputs(e, levels), out)
    e.store(scale, out, input_group_bytes(bits) - 8)
    e.store(b.mul(total, I32(-products.offset)), out, input_group_bytes(bits) - 4)


@intrinsic(prefer_literal=True)
def quantize_group(_: Any, bits: Any, out: Any, values: Any) -> Any:
    """Write GROUP float32 values as the tile reads them."""

    def emit(_context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> None:
        emit_quantize(Emitter(b), bits.literal_value, args[1], b.ptrtoint(args[2], I64))

    return types.void(bits, types.int64, values), emit
