"""How each instruction set multiplies integer weights by int8 inputs. All give the same sums, exactly.

A vector of weights has a lane for each output, and in it a quad: four unsigned levels, a byte each.
"""

from collections.abc import Iterator

from llvmlite import ir

from looplm.ops.cpu.emit import I8, I16, I32, Emitter, filled, vector


class Products:
    """Levels and inputs as 16-bit values, two to a lane. Any processor can."""

    input_bytes = 2
    rows = (4, 4)  # the most that one sweep takes, and how many use the registers best when there are more

    def __init__(self, bits: int, lanes: int) -> None:
        self.bits = bits
        self.lanes = lanes
        self.words = vector(I32, lanes)
        self.shorts = vector(I16, 2 * lanes)
        self.bytes = vector(I8, 4 * lanes)
        self.offset = 1 << (bits - 1)  # what the products see added to each level; the inputs' bias cancels it

    def inputs(self, e: Emitter, levels: ir.Value) -> ir.Value:
        """A group of int32 levels as it is stored: each 32 bits meet one of `operands`."""
        count = levels.type.count
        order = [quad + byte for quad in range(0, count, 4) for byte in (0, 2, 1, 3)]
        return e.b.trunc(e.pick(levels, levels, order), vector(I16, count))

    def operands(self, e: Emitter, quads: ir.Value) -> Iterator[ir.Value]:
        shorts = e.b.bitcast(quads, self.shorts)
        yield e.b.and_(shorts, filled(self.shorts, 0xFF))
        yield e.b.lshr(shorts, filled(self.shorts, 8))

    def bias(self, e: Emitter, levels: ir.Value) -> ir.Value:
        """The 32 bits that are stored with a run of int32 levels, and that `start` and `finish` get in every lane."""
        return e.b.mul(e.total(levels), I32(-self.offset))

    def start(self, e: Emitter, bias: ir.Value) -> ir.Value:
        return bias

    def add(self, e: Emitter, sums: ir.Value, weights: ir.Value, inputs: ir.Value) -> ir.Value:
        b = e.b
        wide = vector(I32, 2 * self.lanes)
        both = b.mul(b.sext(weights, wide), b.sext(b.bitcast(inputs, self.shorts), wide))
        return b.add(sums, b.add(*(e.pick(both, both, range(first, wide.count, 2)) for first in (0, 1))))

    def finish(self, e: Emitter, sums: ir.Value, bias: ir.Value) -> ir.Value:
        return sums


class Avx2Int8(Products):
    """AVX2's product of bytes would saturate. Moving signs about to avoid that is slower than 16-bit values."""

    rows = (6, 4)

    def add(self, e: Emitter, sums: ir.Value, weights: ir.Value, inputs: ir.Value) -> ir.Value:
        pairs = e.call("llvm.x86.avx2.pmadd.wd", self.words, weights, e.b.bitcast(inputs, self.shorts))
        return e.in_order(e.b.add(sums, pairs))


class _ByteProducts(Products):
    input_bytes = 1

    def inputs(self, e: Emitter, levels: ir.Value) -> ir.Value:
        return e.b.trunc(levels, vector(I8, levels.type.count))

    def operands(self, e: Emitter, quads: ir.Value) -> Iterator[ir.Value]:
        yield e.b.bitcast(quads, self.bytes)


class Avx2Int4(_ByteProducts):
    """Half a group's products, at most 16 * 15 * 127, fit in 16 bits. So the sums are widened only at the end."""

    rows = (5, 4)

    def start(self, e: Emitter, bias: ir.Value) -> ir.Value:
        return filled(self.shorts, 0)

    def add(self, e: Emitter, sums: ir.Value, weights: ir.Value, inputs: ir.Value) -> ir.Value:
        pairs = e.call("llvm.x86.avx2.pmadd.ub.sw", self.shorts, weights, e.b.bitcast(inputs, self.bytes))
        return e.in_order(e.b.add(sums, pairs))

    def finish(self, e: Emitter, sums: ir.Value, bias: ir.Value) -> ir.Value:
        return e.b.add(bias, e.call("llvm.x86.avx2.pmadd.wd", self.words, sums, filled(self.shorts, 1)))


class Avx2Int6(Avx2Int4):
    """Half a run's products fit in 16 bits only without the offset: 8 * 32 * 127. So each half has its own bias."""

    def bias(self, e: Emitter, levels: ir.Value) -> ir.Value:
        biases = filled(vector(I16, 2), 0)
        for half in range(2):
            lanes = [lane for lane in range(levels.type.count) if lane % 4 // 2 == half]
            bias = super().bias(e, e.pick(levels, levels, lanes))
            biases = e.b.insert_element(biases, e.b.trunc(bias, I16), I32(half))
        return e.b.bitcast(biases, I32)

    def start(self, e: Emitter, bias: ir.Value) -> ir.Value:
        return e.b.bitcast(bias, self.shorts)

    def finish(self, e: Emitter, sums: ir.Value, bias: ir.Value) -> ir.Value:
        return super().finish(e, sums, filled(self.words, 0))


class Vnni(_ByteProducts):
    def __init__(self, bits: int, lanes: int) -> None:
        super().__init__(bits, lanes)
        self.rows = (12, 6) if lanes == 16 else (5, 5)

    def add(self, e: Emitter, sums: ir.Value, weights: ir.Value, inputs: ir.Value) -> ir.Value:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"  # LLVM's name for AVX-VNNI's too
        return e.call(name, self.words, sums, weights, e.b.bitcast(inputs, self.bytes))


class ArmDot(_ByteProducts):
    """`sdot` takes signed bytes on both sides, in vectors of four lanes."""

    rows = (6, 4)

    def __init__(self, bits: int, lanes: int) -> None:
        super().__init__(bits, lanes)
        if bits == 8:
            self.offset = 0

    def operands(self, e: Emitter, quads: ir.Value) -> Iterator[ir.Value]:
        levels = e.b.bitcast(quads, self.bytes)
        yield levels if self.offset else e.b.xor(levels, filled(self.bytes, -128))

    def add(self, e: Emitter, sums: ir.Value, weights: ir.Value, inputs: ir.Value) -> ir.Value:
        def half(x: ir.Value, which: int) -> ir.Value:
            return e.pick(x, x, range(which * x.type.count // 2, (which + 1) * x.type.count // 2))

        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        x = half(e.b.bitcast(inputs, self.bytes), 0)
        low, high = (e.call(name, vector(I32, 4), half(sums, i), half(weights, i), x) for i in (0, 1))
        return e.pick(low, high, range(8))


def products_for(path: str, bits: int, lanes: int) -> Products:
    on_avx2 = {8: Avx2Int8, 6: Avx2Int6, 4: Avx2Int4}[bits]
    kinds = {"avx512": Vnni, "avx-vnni": Vnni, "avx2": on_avx2, "dotprod": ArmDot}
    return kinds.get(path, Products)(bits, lanes)
