"""Writes LLVM vector instructions, for the inner loops that must keep their sums in registers.

Such code runs once, at compile time: its Python loops unroll, and only `repeat` makes a loop in the kernel. Throughout,
`e` is an `Emitter` and `b` is its IR builder.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir
from numba.core import cgutils

from looplm.ops.cpu.target import HAS_FLOAT16

I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()
CACHE_LINE = 64


def vector(element: ir.Type, lanes: int) -> ir.Type:
    return ir.VectorType(element, lanes)


def filled(kind: ir.Type, value: float) -> ir.Value:
    """A constant scalar, or a vector with `value` in every lane."""
    return kind([value] * kind.count if isinstance(kind, ir.VectorType) else value)


def addresses_of(b: ir.IRBuilder, pointers: Sequence[ir.Value]) -> list[ir.Value]:
    return [b.ptrtoint(each, I64) for each in pointers]


class Emitter:
    """Shorthand over an IR builder. Addresses are 64-bit integers, and offsets are in bytes."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.b = builder

    def call(self, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
        signature = ir.FunctionType(result, [arg.type for arg in args])
        return self.b.call(cgutils.get_or_insert_function(self.b.module, signature, name), args)

    def math(self, name: str, *args: ir.Value) -> ir.Value:
        kind = args[0].type
        suffix = f"v{kind.count}f32" if isinstance(kind, ir.VectorType) else "f32"
        return self.call(f"llvm.{name}.{suffix}", kind, *args)

    def step(self, address: ir.Value, index: ir.Value | int, stride: ir.Value | int) -> ir.Value:
        """address + index * stride"""
        index, stride = (I64(x) if isinstance(x, int) else x for x in (index, stride))
        return self.b.add(address, self.b.mul(index, stride))

    def _pointer(self, kind: ir.Type, address: ir.Value, offset: int) -> ir.Value:
        byte = self.b.gep(self.b.inttoptr(address, I8.as_pointer()), [I64(offset)])
        return self.b.bitcast(byte, kind.as_pointer())

    def load(self, kind: ir.Type, address: ir.Value, offset: int = 0) -> ir.Value:
        return self.b.load(self._pointer(kind, address, offset), align=1)

    def store(self, value: ir.Value, address: ir.Value, offset: int = 0) -> None:
        self.b.store(value, self._pointer(value.type, address, offset), align=1)

    def load_floats(self, lanes: int, size: int, address: ir.Value, offset: int = 0) -> ir.Value:
        """Load float32 (`size` 4) or bfloat16 (`size` 2) values as float32."""
        if size == 4:
            return self.load(vector(F32, lanes), address, offset)
        bits = self.b.zext(self.load(vector(I16, lanes), address, offset), vector(I32, lanes))
        return self.b.bitcast(self.b.shl(bits, filled(bits.type, 16)), vector(F32, lanes))

    def load_float16(self, lanes: int, address: ir.Value, offset: int = 0) -> ir.Value:
        """As float32. Without an instruction for it, LLVM would call a library that a kernel cannot reach."""
        b = self.b
        floats = vector(F32, lanes)
        if HAS_FLOAT16:
            return b.fpext(self.load(vector(ir.HalfType(), lanes), address, offset), floats)
        words = vector(I32, lanes)
        moved = b.shl(b.sext(self.load(vector(I16, lanes), address, offset), words), filled(words, 13))
        finite = self.product(b.bitcast(b.and_(moved, filled(words, ~0x70000000)), floats), filled(floats, 2.0**112))
        is_finite = b.fcmp_ordered("<", self.math("fabs", finite), filled(floats, 2.0**16))
        return b.select(is_finite, finite, b.bitcast(b.or_(moved, filled(words, 0x70000000)), floats))

    def nearest_bfloat16(self, x: ir.Value) -> ir.Value:
        """Ties go to even. The vector is still of float32."""
        b = self.b
        words = vector(I32, x.type.count)
        bits = b.bitcast(x, words)
        is_odd = b.and_(b.lshr(bits, filled(words, 16)), filled(words, 1))
        return b.bitcast(b.and_(b.add(b.add(bits, filled(words, 0x7FFF)), is_odd), filled(words, -0x10000)), x.type)

    def transposed(self, rows: list[ir.Value]) -> list[ir.Value]:
        """A square of vectors, whose side is a power of two. Each round interleaves its halves."""
        half = len(rows) // 2
        low = [lane for i in range(half) for lane in (i, i + 2 * half)]
        high = [lane + half for lane in low]
        for _ in range(half.bit_length()):
            rows = [self.pick(rows[i], rows[i + half], lanes) for i in range(half) for lanes in (low, high)]
        return rows

    def prefetch(self, address: ir.Value, size: int, offset: int = 0) -> None:
        for line in range(offset, offset + size, CACHE_LINE):
            self.call("llvm.prefetch.p0", ir.VoidType(), self._pointer(I8, address, line), I32(0), I32(3), I32(1))

    def pick(self, first: ir.Value, second: ir.Value, lanes: Sequence[int]) -> ir.Value:
        return self.b.shuffle_vector(first, second, vector(I32, len(lanes))(list(lanes)))

    def splat(self, value: ir.Value, lanes: int) -> ir.Value:
        single = self.b.insert_element(vector(value.type, 1)(ir.Undefined), value, I32(0))
        return self.pick(single, single, [0] * lanes)

    def total(self, words: ir.Value) -> ir.Value:
        return self.call(f"llvm.vector.reduce.add.v{words.type.count}i32", I32, words)

    def variable(self, value: ir.Value) -> ir.Value:
        return cgutils.alloca_once_value(self.b, value)

    def room(self, kind: ir.Type) -> ir.Value:
        """An uninitialised variable."""
        room = cgutils.alloca_once(self.b, kind)
        room.align = CACHE_LINE
        return room

    def in_order(self, value: ir.Value) -> ir.Value:
        """`value`, in an x86 vector register by now. LLVM would put integer sums off, and spill their terms."""
        return self.b.asm(ir.FunctionType(value.type, [value.type]), "", "=x,0", [value], side_effect=True)

    def product(self, left: ir.Value, right: ir.Value) -> ir.Value:
        """One that is not regrouped with the next. Numba lets LLVM do that to any that has no flag of its own."""
        return self.b.fmul(left, right, flags=("nsz",))

    def sum(self, left: ir.Value, right: ir.Value) -> ir.Value:
        """Likewise."""
        return self.b.fadd(left, right, flags=("nsz",))

    def accumulate(self, variable: ir.Value, left: ir.Value, right: ir.Value) -> None:
        self.b.store(self.math("fmuladd", left, right, self.b.load(variable)), variable)

    @contextmanager
    def repeat(self, count: ir.Value | int) -> Iterator[ir.Value]:
        with cgutils.for_range(self.b, I64(count) if isinstance(count, int) else count) as loop:
            yield loop.index

    def cases(self, value: ir.Value, options: Sequence[int]) -> Iterator[int]:
        """Yield each option, with the builder in the branch that runs when `value` equals it."""
        end = self.b.append_basic_block()
        switch = self.b.switch(value, end)
        for option in options:
            branch = self.b.append_basic_block()
            switch.add_case(I64(option), branch)
            self.b.position_at_end(branch)
            yield option
            self.b.branch(end)
        self.b.position_at_end(end)

    def larger(self, left: ir.Value, right: ir.Value) -> ir.Value:
        return self.b.select(self.b.fcmp_ordered(">", left, right), left, right)

    def exp(self, x: ir.Value) -> ir.Value:
        """e^x to about one unit in the last place; 0 below -87. Unlike libm's, it vectorises."""
        b = self.b
        kind = x.type
        whole = vector(I32, kind.count) if isinstance(kind, ir.VectorType) else I32
        underflows = b.fcmp_ordered("<", x, filled(kind, -87.0))
        x = b.select(b.fcmp_ordered(">", x, filled(kind, 88.0)), filled(kind, 88.0), x)
        x = b.select(underflows, filled(kind, 0.0), x)
        power = self.math("rint", b.fmul(x, filled(kind, 1 / math.log(2))))
        for part in (0.693359375, math.log(2) - 0.693359375):  # ln 2 in two parts, so that the first product is exact
            x = self.math("fmuladd", power, filled(kind, -part), x)
        series = filled(kind, 1 / math.factorial(7))
        for order in range(6, -1, -1):
            series = self.math("fmuladd", series, x, filled(kind, 1 / math.factorial(order)))
        power = b.select(b.fcmp_ordered("ord", power, power), power, filled(kind, 0.0))  # a NaN stays in the series
        exponent = b.shl(b.add(b.fptosi(power, whole), filled(whole, 127)), filled(whole, 23))
        return b.select(underflows, filled(kind, 0.0), b.fmul(series, b.bitcast(exponent, kind)))
