"""The kernels for GGUF's own types, against the values that the gguf library finds in the same bytes."""

import numpy as np
import pytest
import torch
from gguf_support import random_blocks, values_of
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_support import POOL, pack, run, seeds

from looplm.ops import reference
from looplm.ops.cpu.gguf_blocks import BlockTable, StackedMatrix, fill_from_blocks
from looplm.ops.cpu.memory import allocate
from looplm.ops.cpu.packing import GROUP, PackedMatrix

KINDS = ["Q8_0", "Q4_0", "Q6_K", "Q4_K"]


def rearranged(blocks, kind, inputs):
    matrix = PackedMatrix((len(blocks), inputs), kind, None)
    matrix.place(allocate(matrix.size))
    fill_from_blocks(matrix, blocks, POOL)
    return matrix


def product(x, matrix):
    return run(lambda ops, x: ops.linear(x, matrix), x)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=10)
@given(seeds, st.integers(1, 27), st.integers(1, 70), st.sampled_from([256, 768]))
def test_products_match_and_rows_stay_apart(kind, seed, rows, outputs, inputs):
    torch.manual_seed(seed)
    x = torch.randn(rows, inputs)
    blocks = random_blocks(kind, outputs, inputs, seed)
    matrix = rearranged(blocks, kind, inputs)
    want = reference.quantize_inputs(x, GROUP) @ values_of(blocks, kind).T
    got = product(x, matrix)
    torch.testing.assert_close(got, want, atol=2e-5 * float(want.abs().max()) + 1e-6, rtol=0)
    assert torch.equal(product(x[-1:], matrix), got[-1:])


@pytest.mark.parametrize("kind", KINDS)
def test_every_weight_keeps_its_value(kind):
    blocks = random_blocks(kind, 40, 512)
    want = values_of(blocks, kind)
    # Sums of integers are exact, and so are the scales, where the inputs are a power of two times their top level.
    got = product(127 / 128 * torch.eye(512), rearranged(blocks, kind, 512)).T * (128 / 127)
    torch.testing.assert_close(got, want, atol=3e-7 * float(want.abs().max()), rtol=0)
    index = np.array([39, 0, 7])
    table = BlockTable(kind, (40, 512), blocks)
    assert torch.equal(run(lambda ops, _: ops.lookup(table, index), torch.zeros(3, 1)), want[index])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_the_largest_sums_do_not_overflow(kind, byte):
    blocks = random_blocks(kind, 1, 256)
    levels = {"Q6_K": slice(192), "Q4_K": slice(16, None)}.get(kind, slice(2, None))
    blocks.reshape(1 if kind.endswith("K") else 8, -1)[:, levels] = byte
    x = torch.ones(2, 256) * torch.tensor([[1.0], [-1.0]])
    torch.testing.assert_close(
        product(x, rearranged(blocks, kind, 256)), x @ values_of(blocks, kind).T, atol=1e-4, rtol=1e-5
    )


def test_a_stack_gives_what_its_parts_give():
    parts = [rearranged(random_blocks(kind, rows, 256), kind, 256) for kind, rows in (("Q4_K", 37), ("Q6_K", 26))]
    parts.append(pack(torch.randn(1, 256), 8))
    x = torch.randn(9, 256)
    assert torch.equal(product(x, StackedMatrix(parts)), torch.cat([product(x, part) for part in parts], 1))
