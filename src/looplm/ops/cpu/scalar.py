"""Pointers and float32 arithmetic for kernels, in forms that LLVM can vectorise."""

import math
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from looplm.ops.cpu.emit import F32, I32, I64, Emitter
from looplm.ops.cpu.kernel import helper

f32 = np.float32


@intrinsic
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    """The memory at an integer address, as values of a NumPy type."""
    kind = types.CPointer(dtype.instance_type)
    return kind(types.int64, dtype), lambda context, b, _, args: b.inttoptr(args[0], context.get_value_type(kind))


@intrinsic
def address_of(_: Any, memory: Any) -> Any:
    return types.int64(memory), lambda _context, b, _, args: b.ptrtoint(args[0], I64)


@intrinsic
def ahead(_: Any, memory: Any, count: Any) -> Any:
    """memory + count, as in C."""
    return memory(memory, types.int64), lambda _context, b, _, args: b.gep(args[0], [args[1]])


@intrinsic(prefer_literal=True)
def on_stack(_: Any, count: Any, dtype: Any) -> Any:
    """Uninitialised room for a constant number of values."""

    def emit(context: Any, b: Any, _signature: Any, _args: Any) -> Any:
        room = cgutils.alloca_once(b, context.get_value_type(dtype.instance_type), size=count.literal_value)
        room.align = 64
        return room

    return types.CPointer(dtype.instance_type)(count, dtype), emit


@intrinsic(prefer_literal=True)
def prefetch(_: Any, address: Any, size: Any) -> Any:
    """A constant number of bytes. No address can fault."""
    return types.void(types.int64, size), lambda _context, b, _, args: Emitter(b).prefetch(args[0], size.literal_value)


@intrinsic
def bits_of(_: Any, value: Any) -> Any:
    return types.int32(types.float32), lambda _context, b, _, args: b.bitcast(args[0], I32)


@intrinsic
def from_bits(_: Any, bits: Any) -> Any:
    return types.float32(types.int32), lambda _context, b, _, args: b.bitcast(args[0], F32)


@intrinsic
def half_at(_: Any, address: Any) -> Any:
    """The float16 at an integer address."""

    def emit(_context: Any, b: Any, _signature: Any, args: Any) -> Any:
        return b.extract_element(Emitter(b).load_float16(1, args[0]), I32(0))

    return types.float32(types.int64), emit


@intrinsic
def exp(_: Any, x: Any) -> Any:
    return types.float32(types.float32), lambda _context, b, _, args: Emitter(b).exp(args[0])


@helper
def log(x: Any) -> Any:
    """ln x, for a positive normal float32."""
    power = np.int32(bits_of(x) - 0x3F3504F3) >> 23  # leaves a mantissa between sqrt(1/2) and sqrt(2)
    mantissa = from_bits(bits_of(x) - (power << 23))
    ratio = (mantissa - f32(1)) / (mantissa + f32(1))
    square = ratio * ratio
    series = f32(2) + square * (f32(2 / 3) + square * (f32(2 / 5) + square * (f32(2 / 7) + square * f32(2 / 9))))
    return f32(np.int32(power)) * f32(math.log(2)) + ratio * series


@helper
def sigmoid(x: Any) -> Any:
    return f32(1) / (f32(1) + exp(-x))


@helper
def tanh(x: Any) -> Any:
    return f32(2) * sigmoid(f32(2) * x) - f32(1)


@helper
def narrow(x: Any) -> Any:
    """The nearest bfloat16, ties to even."""
    bits = bits_of(x)
    return np.uint16((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)


@helper
def widen(half: Any) -> Any:
    return from_bits(np.int32(half) << 16)
