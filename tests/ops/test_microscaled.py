"""The kernels for NVFP4 and MXFP8, against the values that transformers finds in the same bytes."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_support import POOL, run, seeds
from oracles import random_codes
from transformers.core_model_loading import Inkling2LoopDequantizeExperts

from looplm.ops import reference
from looplm.ops.cpu.memory import allocate
from looplm.ops.cpu.microscaled import fill_from_codes
from looplm.ops.cpu.packing import GROUP, PackedMatrix

NAMES = ["w", "w_scale", "w_amax", "w_outer_scale_denominator"]


def matrix_and_values(kind, outputs, inputs, byte=None):
    stored = random_codes("w", (1, outputs, inputs), is_nvfp4=kind == "E2M1")
    if byte is not None:
        stored["w"].view(torch.uint8).fill_(byte)
    matrix = PackedMatrix((1, outputs, inputs), kind)
    matrix.place(allocate(matrix.size))
    factor = float(stored[NAMES[2]] / stored[NAMES[3]]) if kind == "E2M1" else 1
    fill_from_codes(matrix, [(*(stored[name][0].view(torch.uint8) for name in NAMES[:2]), factor)], POOL)
    in_float32 = torch.nn.Linear(1, 1)
    return matrix, Inkling2LoopDequantizeExperts().convert(stored, NAMES, ["w"], in_float32, "weight")["w"][0]


def product(x, matrix):
    return run(lambda ops, x: ops.linear(x, matrix), x)


@pytest.mark.parametrize("kind", ["E2M1", "E4M3"])
@settings(max_examples=10)
@given(seeds, st.integers(1, 27), st.integers(1, 70), st.sampled_from([32, 160]))
def test_products_match_and_rows_stay_apart(kind, seed, rows, outputs, inputs):
    torch.manual_seed(seed)
    x = torch.randn(rows, inputs)
    matrix, values = matrix_and_values(kind, outputs, inputs)
    want = (reference.quantize_inputs(x, GROUP) if kind == "E2M1" else x) @ values.T
    got = product(x, matrix)
    torch.testing.assert_close(got, want, atol=2e-5 * float(want.abs().max()), rtol=0)
    assert torch.equal(product(x[-1:], matrix), got[-1:])


@pytest.mark.parametrize("kind", ["E2M1", "E4M3"])
def test_every_weight_keeps_its_value(kind):
    torch.manual_seed(0)
    matrix, values = matrix_and_values(kind, 40, 256)
    got = product(127 / 128 * torch.eye(256), matrix).T * (128 / 127)
    torch.testing.assert_close(got, values, atol=0, rtol=5e-7)


@pytest.mark.parametrize("byte", [0x77, 0xFF])
def test_the_largest_sums_do_not_overflow(byte):
    matrix, values = matrix_and_values("E2M1", 1, 64, byte)
    x = torch.ones(2, 64) * torch.tensor([[1.0], [-1.0]])
    torch.testing.assert_close(product(x, matrix), x @ values.T)
