"""The AMX kernel, on a model of its instructions that follows Intel's manual, and the check that guards it."""

import ctypes
import functools
import os
import signal

import numba
import numpy as np
import pytest
from llvmlite import binding, ir

from looplm.ops.cpu import amx, linear, linear_choice
from looplm.ops.cpu.emit import I64, Emitter
from looplm.ops.cpu.kernel import compiled
from looplm.ops.cpu.linear_choice import GOOD, SLOWER, WRONG, apart, trial
from looplm.ops.cpu.linear_tile import Tile
from looplm.ops.cpu.target import HAS_BF16_DOT

pytestmark = pytest.mark.skipif(not HAS_BF16_DOT, reason="the kernel scales its sums with AVX-512")
NAMES = ["ldtilecfg", "tilerelease", "tilezero", "tileloadd64", "tilestored64", "tdpbsud", "tdpbf16ps"]


def memory(address, shape, stride):
    span = np.ctypeslib.as_array((ctypes.c_uint8 * ((shape[0] - 1) * stride + shape[1])).from_address(address))
    return np.lib.stride_tricks.as_strided(span, shape, (stride, 1))


class Unit:
    """Eight tile registers. What would fault is noted, since an exception cannot leave a callback."""

    def __init__(self):
        self.tiles, self.faults, self.used = {}, [], set()
        self.callback = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(self.execute)

    def execute(self, code, *operands):
        self.used.add(NAMES[code])
        try:
            getattr(self, NAMES[code])(*operands)
        except Exception as fault:
            self.faults.append(fault)

    def instruction(self, e, name, *registers, address=None, stride=None):
        operands = [I64(NAMES.index(name)), *map(I64, registers), *filter(None, (address, stride)), *[I64(0)] * 3]
        target = I64(ctypes.cast(self.callback, ctypes.c_void_p).value)
        e.b.call(e.b.inttoptr(target, ir.FunctionType(ir.VoidType(), [I64] * 4).as_pointer()), operands[:4])

    def ldtilecfg(self, address, *_):
        (config,) = memory(address, (1, 64), 64)
        widths, heights = config[16:48].view(np.uint16), config[48:]
        assert config[0] == 1 and not config[1:16].any() and not widths[8:].any() and not heights[8:].any()
        assert widths.max() <= 64 and heights.max() <= 16 and ((widths == 0) == (heights == 0)).all()
        self.tiles = {i: np.zeros((heights[i], widths[i]), np.uint8) for i in range(8) if widths[i]}

    def tilerelease(self, *_):
        self.tiles = {}

    def tilezero(self, tile, *_):
        self.tiles[tile][:] = 0

    def tileloadd64(self, tile, address, stride):
        self.tiles[tile][:] = memory(address, self.tiles[tile].shape, stride)

    def tilestored64(self, tile, address, stride):
        memory(address, self.tiles[tile].shape, stride)[:] = self.tiles[tile]

    def _dot(self, sums, left, right, per_word):
        """Row k of the right tile holds, for each output, what meets word k of a row on the left."""
        left, right = left.reshape(len(sums), len(right), per_word), right.reshape(len(right), sums.shape[1], per_word)
        sums += np.einsum("mki,kni->mn", left, right).astype(sums.dtype)

    def tdpbsud(self, sums, left, right):
        signed, unsigned = self.tiles[left].view(np.int8).astype(int), self.tiles[right].astype(int)
        self._dot(self.tiles[sums].view(np.int32), signed, unsigned, 4)

    def tdpbf16ps(self, sums, *sides):
        wide = ((self.tiles[side].view(np.uint16).astype(np.uint32) << 16).view(np.float32) for side in sides)
        self._dot(self.tiles[sums].view(np.float32), *(x.astype(float) for x in wide), 2)


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_it_matches_the_plain_kernel_and_the_check_notices_when_it_does_not(bits, monkeypatch):
    unit, plain = Unit(), compiled(linear.multiply, bits)
    monkeypatch.setattr(amx, "instruction", unit.instruction)
    judge = trial(bits, plain, numba.cfunc(plain._sig, error_model="numpy")(linear.multiply(bits, 1)))
    assert judge() == (GOOD if bits == 16 else SLOWER)  # right, and in Python no faster
    assert (unit.faults, unit.tiles, len(unit.used)) == ([], {}, 6)
    unit.tilezero = unit.tilerelease
    assert apart(judge) == WRONG


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_it_compiles_for_sapphire_rapids(bits):
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 9), "tile")
    builder = ir.IRBuilder(function.append_basic_block())
    amx.emit_amx_tile(Emitter(builder), bits, function.args[0], Tile(*function.args[1:]))
    builder.ret_void()
    machine = binding.Target.from_default_triple().create_target_machine("sapphirerapids")
    code = machine.emit_assembly(binding.parse_assembly(str(module)))
    assert f"{'tdpbf16ps' if bits == 16 else 'tdpbsud'}\t%tmm3, %tmm2, %tmm0" in code


def test_an_illegal_instruction_leaves_the_plain_kernel_in_use(monkeypatch, caplog):
    monkeypatch.setattr(linear_choice, "HAS_AMX", True)
    monkeypatch.setattr(linear_choice, "_permitted", lambda: True)
    monkeypatch.setattr(linear_choice, "compiled", lambda _, bits, amx=0: "amx" if amx else "plain")
    monkeypatch.setattr(linear_choice, "trial", lambda *_: lambda: GOOD)
    assert linear_choice.multiplier.__wrapped__(8) == "amx"
    monkeypatch.setattr(linear_choice, "trial", lambda *_: functools.partial(signal.raise_signal, signal.SIGILL))
    process = os.getpid()
    assert (linear_choice.multiplier.__wrapped__(8), os.getpid()) == ("plain", process)
    assert "failed its check" in caplog.text
