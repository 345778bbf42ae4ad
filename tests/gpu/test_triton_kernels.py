"""Each Triton kernel against the reference, through the recorder with its buckets and padding."""

import math

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import backend

from looplm.ops import reference
from looplm.ops.backend import CANDIDATES
from looplm.ops.paging import TABLE_SLACK, Views
from looplm.ops.records import PAGE_SLOTS

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
seeds, few = st.integers(0, 2**31), settings(max_examples=4, phases=[Phase.generate])


@pytest.fixture(scope="module")
def device():
    return backend("triton")


def run(device, function, *inputs, max_rows=None):
    ops, rows = device.recorder(max_rows or len(inputs[0])), len(inputs[0])
    values = [ops.new(x.shape[1]) for x in inputs]
    for value, x in zip(values, inputs, strict=True):
        ops.pin(value)[:rows] = x
    result = function(ops, *values)
    out = result if isinstance(result, torch.Tensor) else ops.pin(result)
    ops.seal()
    ops.run(rows)
    return out[:rows].cpu()


def packed(device, weight, bits):
    matrix = device.matrix(tuple(weight.shape), bits)
    matrix.fill(weight)
    assert matrix.size == matrix.values.nbytes + (matrix.scales.nbytes if bits <= 8 else 0)
    return matrix


@pytest.mark.parametrize("bits", [32, 16, 8, 4])
@few
@given(seeds, st.integers(1, 35), st.integers(1, 200), st.integers(1, 300))
def test_linear_matches_and_rows_are_independent(device, bits, seed, rows, outputs, inputs):
    torch.manual_seed(seed)
    x, weight = torch.randn(rows, inputs), torch.randn(outputs, inputs)
    matrix, held = packed(device, weight, bits), reference.quantize(weight, bits, 32) if bits <= 8 else weight
    want = reference.linear(*(each if bits == 32 else each.bfloat16().float() for each in (x, held)))
    got = run(device, lambda ops, x: ops.linear(x, matrix), x, max_rows=40)
    assert ((got - want).abs() < 2e-4).float().mean() > (0.9 if bits == 4 else 0.9999)  # as on the CPU
    assert run(device, lambda ops, x: ops.linear(x, matrix), x[-1:]).equal(got[-1:])


ROWWISE = {
    "norm of each head": lambda ops, x, y: ops.rms_norm(x, torch.linspace(-2, 2, 12), 1e-5),
    "norm with a gain per row": lambda ops, x, y: ops.rms_norm(x[..., 3:], y[..., 3:], 1e-5),
    "a norm that adds its residual": lambda ops, x, y: y[..., 4:] + ops.rms_norm(x[..., :32], torch.ones(16), 1e-5),
    "swiglu": lambda ops, x, y: ops.swiglu(x),
    "sums": lambda ops, x, y: ops.concat(ops.total(x, 3), ops.total(y[..., 1:])),
}


@pytest.mark.parametrize("name", ROWWISE)
def test_rowwise(device, name):
    x, y = torch.randn(2, 3, 36, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(run(device, ROWWISE[name], x, y, max_rows=8), ROWWISE[name](reference, x, y))


@pytest.mark.parametrize(("rows", "top_k", "renormalize"), [(19, 3, True), (2, 1, False)])
def test_experts(device, rows, top_k, renormalize):
    torch.manual_seed(0)
    x, scores, weights = torch.randn(rows, 24), torch.randn(rows, 3), [torch.randn(3, 40, 24), torch.randn(3, 24, 20)]

    def mixture(ops, x, scores):
        return ops.experts(x, scores, *(packed(device, weight, 32) for weight in weights), top_k, renormalize)

    got = run(device, mixture, x, scores)
    torch.testing.assert_close(got, reference.experts(x, scores, *weights, top_k, renormalize), atol=1e-3, rtol=1e-4)
    assert run(device, mixture, x[-1:], scores[-1:]).equal(got[-1:])


@pytest.mark.parametrize(
    ("dim", "group", "size", "length", "window", "adjacent"),
    [(128, 1, 2, 70, 1000, False), (12, 3, 4, 45, 5, True), (16, 2, 4, 600, 560, False)],
)
def test_norm_rope_write_and_attention(device, dim, group, size, length, window, adjacent):
    """Slots lie in any order, some positions have none, and a row may be a guess whose ancestors are in its tail."""
    torch.manual_seed(0)
    q, k, v = torch.randn(length, 2 * group * dim), *torch.randn(2, length, 2 * dim)
    gains, rates, record = torch.rand(2, dim) + 0.5, torch.rand(dim // 2), 2 * dim * size
    slab = device.allocate(40 * 2 * PAGE_SLOTS * record)
    order, present = torch.randperm(40 * PAGE_SLOTS)[:length].numpy(), torch.rand(length) > 0.2
    table, present[-3:] = np.zeros(length + TABLE_SLACK, np.int64), True
    table[:length] = (slab.address + (order // PAGE_SLOTS * PAGE_SLOTS + order) * record) * present.numpy()

    def prepared(ops, q, k, positions):
        both = ops.concat(ops.rms_norm(q, gains[0], 1e-6), ops.rms_norm(k, gains[1], 1e-6))
        both = ops.rotate(both, ops.waves(positions, rates), adjacent)
        return both[..., : q.shape[1]], both[..., q.shape[1] :]

    def attend(positions, settled):
        def layer(ops, q, k, v):
            mixed = ops.attend(*prepared(ops, q, k, np.array(positions)), v, dim, window, views, 0, size)
            assert mixed.storage.sources[0].sources[0] is q.storage  # the norm and RoPE were fused away
            return mixed

        views = Views(len(positions))
        rows = [(table.ctypes.data, min(settled, p + 1), 0, p, table[p]) for p in positions]
        views.set(rows, table[settled:length].tolist())
        return run(device, layer, q[positions], k[positions], v[positions])

    queries, keys = prepared(reference, q, k, torch.arange(length))
    stored = torch.stack([keys, v]).to(torch.bfloat16 if size == 2 else torch.float32)
    records = slab.memory.view(stored.dtype).view(-1, 2, dim)
    for head in range(2):  # all but the last ten tokens are there already
        places = torch.from_numpy(order // PAGE_SLOTS * PAGE_SLOTS + order + head * PAGE_SLOTS)[:-10]
        records[places] = stored[:, :-10, head * dim : (head + 1) * dim].transpose(0, 1).to(records.device)
    got = attend(list(range(length - 10, length)), length)
    distance = torch.arange(length)[:, None] - torch.arange(length)
    visible = (distance >= 0) & (distance < window) & present
    want = reference.attend(queries[None], *stored.float()[:, None], dim, visible)[0, -10:]
    tolerance = 2e-2 if size == 2 else 1e-4
    torch.testing.assert_close(got[present[-10:]], want[present[-10:]], atol=tolerance, rtol=0)
    assert attend([length - 3, length - 1], length - 7).equal(got[[-3, -1]])


def test_delta_rule(device):
    torch.manual_seed(0)
    qkv, taps, (strength, decay) = torch.randn(9, 72), torch.randn(4, 72), torch.rand(2, 9, 2)
    size, links = 4 * 2 * 12 * 21, np.zeros((16, 2), np.int64)
    slab = device.allocate(2 * size)
    slab.memory[:] = 255  # NaNs: the empty state must not depend on what memory held
    links[:9, 1] = slab.address + size * (np.arange(9) // 3 % 2)
    links[1:9, 0] = links[:8, 1]
    got = run(device, lambda ops, x, b, g: ops.delta_rule(x, taps, b, g, links, 0), qkv, strength, -decay, max_rows=16)
    want = reference.delta_rule(qkv[None], taps, strength[None], -decay[None])[0]
    torch.testing.assert_close(got, want, atol=1e-5, rtol=1e-4)


def sample(device, logits, rules, keys):
    settings = np.array(rules, np.float32), np.array(keys, np.uint64)
    return run(device, lambda ops, x: ops.sample(x, *settings), logits.expand(len(rules), -1))


@pytest.mark.parametrize("vocab", [1001, 9000])
def test_sampling(device, vocab):
    logits = 3 * torch.randn(vocab, generator=torch.Generator().manual_seed(0)) - 20
    rules = [(0, 0, 1, 0), (0.7, 0, 1, 0), (2, 20, 1, 0), (2, 0, 0.3, 0), (1, 50, 0.9, 0), (1, 1, 1, 0), (2, 0, 1, 0.3)]
    keys = [(2**64 - 1) // (index + 1) for index in range(len(rules))]
    for got, rule, key in zip(sample(device, logits, rules, keys), rules, keys, strict=True):
        want = reference.sampling_scores(logits, *rule, key).topk(3)
        assert got[:3].tolist() == want.indices.where(want.values.isfinite(), -1).tolist()
        torch.testing.assert_close(got[CANDIDATES : CANDIDATES + 3], want.values, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_logits_that_are_not_finite_give_no_token(device, value):
    assert sample(device, torch.tensor([0.0, value, 1.0]), [(0, 0, 1, 0)], [0])[0, 0] == -1
