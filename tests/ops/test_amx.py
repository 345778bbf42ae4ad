"""The AMX kernel, on a model of its instructions that follows Intel's manual, and the check that guards it."""

import ctypes
import signal
from types import SimpleNamespace

import numba
import numpy as np
import pytest
from llvmlite import binding, ir

from looplm.ops.checks.child import Disagreement
from looplm.ops.cpu import amx, linear, linear_choice
from looplm.ops.cpu.emit import I64, Emitter
from looplm.ops.cpu.kernel import compiled
from looplm.ops.cpu.linear_choice import Trial
from looplm.ops.cpu.linear_tile import Tile
from looplm.ops.cpu.target import HAS_AMX, HAS_BF16_DOT

pytestmark = pytest.mark.skipif(not HAS_BF16_DOT, reason="the kernel scales its sums with AVX-512")
NAMES = ["ldtilecfg", "tilerelease", "tilezero", "tileloadd64", "tilestored64", "tdpbsud", "tdpbf16ps"]
CLAIMS_AMX = """
import ctypes, mmap, types
from looplm.ops.cpu import linear, linear_choice
code = mmap.mmap(-1, 4096, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
code.write(bytes.fromhex("c4e27b49c0 c3"))  # tilezero tmm0, and return
call = ctypes.CFUNCTYPE(None)(ctypes.addressof(ctypes.c_char.from_buffer(code)))
real, tiled = linear_choice.compiled, types.SimpleNamespace(ctypes=lambda *_: call())
linear_choice.compiled = lambda function, bits, amx=0: tiled if amx else real(function, bits)
linear_choice._permitted = lambda: True
"""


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


@pytest.mark.parametrize("bits", [16, 8, 4, "Q8_0", "Q4_0"])
def test_it_matches_the_plain_kernel_and_the_check_notices_when_it_does_not(bits, monkeypatch):
    unit, plain = Unit(), compiled(linear.multiply, bits)
    monkeypatch.setattr(amx, "instruction", unit.instruction)
    tiled = numba.cfunc(plain._sig, error_model="numpy")(linear.multiply(bits, 1))
    Trial(bits).compare(tiled, plain)
    assert (unit.faults, unit.tiles, len(unit.used)) == ([], {}, 6)
    unit.tilezero = lambda tile, *_: unit.tiles[tile].fill(64)
    with pytest.raises(Disagreement):
        Trial(bits).compare(tiled, plain)


@pytest.mark.parametrize("bits", [16, 8, 4, "Q8_0", "Q4_0"])
def test_it_compiles_for_sapphire_rapids(bits):
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 9), "tile")
    builder = ir.IRBuilder(function.append_basic_block())
    amx.emit_amx_tile(Emitter(builder), bits, function.args[0], Tile(*function.args[1:]))
    builder.ret_void()
    machine = binding.Target.from_default_triple().create_target_machine("sapphirerapids")
    code = machine.emit_assembly(binding.parse_assembly(str(module)))
    assert f"{'tdpbf16ps' if bits == 16 else 'tdpbsud'}\t%tmm3, %tmm2, %tmm0" in code


@pytest.mark.skipif(HAS_AMX, reason="the instructions are legal here")
def test_an_illegal_instruction_leaves_the_plain_kernel_in_use(monkeypatch, tmp_path, caplog):
    """A processor that claims AMX and lacks it: the check's process really runs a tile instruction."""
    (tmp_path / "sitecustomize.py").write_text(CLAIMS_AMX)
    monkeypatch.syspath_prepend(tmp_path)
    claim_amx(monkeypatch)
    assert linear_choice.multiplier.__wrapped__(8) == "plain"
    assert f"the AMX kernel failed: its process ended with status {-signal.SIGILL}" in caplog.text


@pytest.mark.parametrize(("bits", "seconds", "chosen"), [(8, 1, "amx"), (8, 3, "plain"), (16, 3, "amx")])
def test_once_it_has_passed_a_timing_decides_only_where_the_results_are_equal(bits, seconds, chosen, monkeypatch):
    claim_amx(monkeypatch)
    monkeypatch.setitem(vars(linear_choice), "first_fault", lambda *_: None)
    monkeypatch.setattr(linear_choice, "Trial", lambda _: SimpleNamespace(seconds={"amx": seconds, "plain": 2}.get))
    assert linear_choice.multiplier.__wrapped__(bits) == chosen


def claim_amx(monkeypatch):
    monkeypatch.setattr(linear_choice, "HAS_AMX", True)
    monkeypatch.setattr(linear_choice, "_permitted", lambda: True)
    monkeypatch.setattr(linear_choice, "compiled", lambda _, bits, amx=0: "amx" if amx else "plain")
