"""Kernels that see one row each. They are plain loops, which LLVM turns into vector code."""

import math
from collections.abc import Callable

import numpy as np

from looplm.ops.cpu.kernel import Floats, Longs
from looplm.ops.cpu.scalar import ahead, exp, f32, log, pointer, sigmoid, tanh, widen
from looplm.ops.symbol import ADD, AT_LEAST, DIVIDE, MULTIPLY, SUBTRACT


def lookup(size: int) -> Callable[..., None]:
    def kernel(out: Floats, index: Longs, table: int, entries: int, width: int) -> None:
        entry = table + min(index[0], entries - 1) * width * size
        for i in range(width):
            out[i] = pointer(entry, np.float32)[i] if size == 4 else widen(pointer(entry, np.uint16)[i])

    return kernel


def column(out: Floats, index: Longs) -> None:
    out[0] = f32(index[0])


def rms_norm(out: Floats, x: Floats, gain: Floats, eps: Floats, runs: int, width: int) -> None:
    for run in range(runs):
        source = ahead(x, run * width)
        target = ahead(out, run * width)
        squares = f32(0)
        for i in range(width):
            squares += source[i] * source[i]
        scale = f32(1) / np.sqrt(squares / f32(width) + eps[0])
        for i in range(width):
            target[i] = source[i] * scale * gain[i]


def swiglu(out: Floats, x: Floats, width: int) -> None:
    for i in range(width):
        out[i] = x[i] * sigmoid(x[i]) * x[width + i]


def capped_swiglu(out: Floats, x: Floats, width: int, caps: Floats) -> None:
    gate_cap = caps[0]
    up_cap = caps[1]
    for i in range(width):
        out[i] = gate_cap * tanh(x[i] / gate_cap) * sigmoid(x[i]) * up_cap * tanh(x[width + i] / up_cap)


FUNCTIONS = ("exp", "gelu", "log", "sigmoid", "silu", "softplus", "sqrt", "tanh")
_EXP, _GELU, _LOG, _SIGMOID, _SILU, _SOFTPLUS, _SQRT, _TANH = range(len(FUNCTIONS))


def unary(function: int) -> Callable[..., None]:
    def kernel(out: Floats, values: Floats, width: int) -> None:
        for i in range(width):
            x = values[i]
            if function == _EXP:
                out[i] = exp(x)
            elif function == _GELU:
                out[i] = x * sigmoid(f32(math.sqrt(8 / math.pi)) * (x + f32(0.044715) * x * x * x))
            elif function == _LOG:
                out[i] = log(x)
            elif function == _TANH:
                out[i] = tanh(x)
            elif function == _SIGMOID:
                out[i] = sigmoid(x)
            elif function == _SILU:
                out[i] = x * sigmoid(x)
            elif function == _SOFTPLUS:
                out[i] = max(x, f32(0)) + log(f32(1) + exp(-abs(x)))
            else:
                out[i] = np.sqrt(x)

    return kernel


def binary(operator: int, left_step: int, right_step: int) -> Callable[..., None]:
    """A step of 0 broadcasts that side."""

    def kernel(out: Floats, left: Floats, right: Floats, width: int) -> None:
        for i in range(width):
            x = left[i * left_step]
            y = right[i * right_step]
            if operator == ADD:
                out[i] = x + y
            elif operator == SUBTRACT:
                out[i] = x - y
            elif operator == MULTIPLY:
                out[i] = x * y
            elif operator == DIVIDE:
                out[i] = x / y
            elif operator == AT_LEAST:
                out[i] = f32(x >= y)
            else:
                out[i] = min(x, y)

    return kernel


def total(out: Floats, x: Floats, parts: int, width: int) -> None:
    for part in range(parts):
        running = f32(0)
        for i in range(width):
            running += x[part * width + i]
        out[part] = running


def largest(out: Floats, x: Floats, width: int) -> None:
    out[0] = x[0]
    for i in range(width):
        out[0] = max(out[0], x[i])


def repeat(out: Floats, x: Floats, width: int, times: int) -> None:
    for i in range(width):
        for again in range(times):
            out[i * times + again] = x[i]


def copy(out: Floats, x: Floats, width: int) -> None:
    for i in range(width):
        out[i] = x[i]


def waves(out: Floats, index: Longs, frequencies: Floats, count: int) -> None:
    for i in range(count):
        angle = f32(index[0]) * frequencies[i]
        cos = math.cos(angle)
        sin = math.sin(angle)
        out[i] = cos
        out[count + i] = sin


def rotate(half: int, adjacent: int) -> Callable[..., None]:
    step, partner = (2, 1) if adjacent else (1, half)

    def kernel(out: Floats, x: Floats, waves: Floats, heads: int) -> None:
        for head in range(heads):
            source = ahead(x, 2 * half * head)
            target = ahead(out, 2 * half * head)
            for i in range(half):
                first = source[i * step]
                second = source[i * step + partner]
                cos = waves[i]
                sin = waves[half + i]
                target[i * step] = first * cos - second * sin
                target[i * step + partner] = second * cos + first * sin

    return kernel
