"""Training fills each expert's rows up to a round number, so that oneDNN meets few shapes."""

from unittest.mock import patch

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from looplm.ops import reference


def output_and_gradients(rows, top_k, seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = [(rows, 16), (rows, 4), (4, 16, 16), (4, 16, 8)]
    x, scores, gate_up, down = inputs = [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]
    output = reference.experts(x, scores, gate_up.bfloat16(), down.bfloat16(), top_k, renormalize=True)
    return output, *torch.autograd.grad(output.sum(), inputs)


@settings(max_examples=15)
@given(rows=st.integers(1, 40), top_k=st.integers(1, 4), seed=st.integers(0, 99))
def test_filling_up_changes_no_output_and_no_gradient(rows, top_k, seed):
    with patch.object(reference, "grouped_products", wraps=reference.grouped_products) as products:
        filled = output_and_gradients(rows, top_k, seed)
    ends = products.call_args.args[2]
    assert not (ends % 16).any()

    with patch.object(reference, "_ROW_STEP", 1):
        torch.testing.assert_close(filled, output_and_gradients(rows, top_k, seed), rtol=2**-7, atol=2**-7)
