"""The other kernels against the reference. test_processors.py reruns this file for the other instruction sets."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernel_support import POOL, pack, run, seeds

from looplm.ops import reference
from looplm.ops.backend import CANDIDATES
from looplm.ops.cpu.attention import team_rows
from looplm.ops.cpu.memory import allocate
from looplm.ops.cpu.recorder import Recorder
from looplm.ops.cpu.tape import Tape
from looplm.ops.paging import TABLE_SLACK, Views
from looplm.ops.records import PAGE_SLOTS

GAIN, TABLE, FREQUENCIES = torch.linspace(-2, 2, 12), torch.linspace(0, 1, 180).view(5, 36), torch.rand(6)
INDEX = torch.tensor([0, 4, 70000])
ROWWISE = {
    "norm of each head": lambda ops, x, y, i: ops.rms_norm(x, GAIN, 1e-5),
    "norm with a gain per row": lambda ops, x, y, i: ops.rms_norm(x, y, 1e-5),
    "swiglu": lambda ops, x, y, i: ops.swiglu(x),
    "arithmetic": lambda ops, x, y, i: (1 - x) * y[..., 3:4] + TABLE[1] * x / (2.0 + y * y) - 1 / (x * x + 1),
    "comparison": lambda ops, x, y, i: (x >= y) * ops.minimum(x, y),
    "sums": lambda ops, x, y, i: ops.concat(ops.repeat(ops.total(x, 3), 5), ops.largest(y), x[..., 2:]),
    "lookup": lambda ops, x, y, i: ops.lookup(TABLE, i) + ops.lookup(TABLE.bfloat16(), i),
    "rotate halves": lambda ops, x, y, i: ops.rotate(x, ops.waves(i, FREQUENCIES), False),
    "rotate neighbours": lambda ops, x, y, i: ops.rotate(x, ops.waves(i, FREQUENCIES), True),
    "sqrt": lambda ops, x, y, i: ops.apply("sqrt", x * x),
} | {
    name: lambda ops, x, y, i, name=name: ops.apply(name, x * 8.0)
    for name in ("exp", "gelu", "sigmoid", "silu", "softplus")
}


@pytest.mark.parametrize("name", ROWWISE)
def test_rowwise(name):
    torch.manual_seed(0)
    x, y = torch.randn(2, 3, 36)
    got = run(lambda ops, x, y: ROWWISE[name](ops, x, y, INDEX.numpy()), x, y)
    torch.testing.assert_close(got, ROWWISE[name](reference, x, y, INDEX), atol=2e-6, rtol=2e-6)


@pytest.mark.parametrize("renormalize", [False, True])
@given(seeds, st.integers(1, 20), st.integers(1, 5))
def test_experts(renormalize, seed, rows, top_k):
    torch.manual_seed(seed)
    x, scores, gate_up, down = (
        torch.randn(rows, 24),
        torch.randn(rows, 5),
        torch.randn(5, 40, 24),
        torch.randn(5, 24, 20),
    )

    def mixture(ops, x, scores):
        return ops.experts(x, scores, pack(gate_up, 32), pack(down, 32), top_k, renormalize)

    got = run(mixture, x, scores)
    torch.testing.assert_close(
        got, reference.experts(x, scores, gate_up, down, top_k, renormalize), atol=1e-3, rtol=1e-4
    )
    assert torch.equal(run(mixture, x[-1:], scores[-1:]), got[-1:])


@pytest.mark.parametrize(("head_dim", "group", "size"), [(128, 1, 2), (24, 3, 4)])
@given(seeds, st.integers(1, 110), st.sampled_from([1, 5, 40, 1000]), st.booleans())
def test_attention_matches_however_slots_and_rows_are_arranged(head_dim, group, size, seed, length, window, holes):
    torch.manual_seed(seed)
    q, (k, v) = torch.randn(length, 2 * group * head_dim), torch.randn(2, length, 2 * head_dim)
    record = 2 * head_dim * size
    pages = allocate(8 * 2 * PAGE_SLOTS * record)
    order = torch.randperm(8 * PAGE_SLOTS)[:length].numpy()
    table = np.zeros(length + TABLE_SLACK, np.int64)
    present = torch.rand(length) > 0.3 * holes
    present[-1] = True
    table[:length] = (
        pages.ctypes.data + (order // PAGE_SLOTS * 2 * PAGE_SLOTS + order % PAGE_SLOTS) * record
    ) * present.numpy()

    def attend(positions, settled):
        views = Views(len(positions))
        views.team_limits.add(team_rows(group))
        views.set([(table.ctypes.data, settled, 0, p, table[p]) for p in positions], table[settled:length].tolist())
        inputs = (x[positions] for x in (q, k, v))
        return run(lambda ops, q, k, v: ops.attend(q, k, v, head_dim, window, views, 0, size), *inputs)

    got = attend(list(range(length)), length)
    distance = torch.arange(length)[:, None] - torch.arange(length)
    stored = (x.bfloat16().float() if size == 2 else x for x in (k[None], v[None]))
    want = reference.attend(q[None], *stored, head_dim, (distance >= 0) & (distance < window) & present)[0]
    torch.testing.assert_close(got[present], want[present], atol=1e-5, rtol=1e-5)
    assert torch.equal(attend([length - 1], max(0, length - 7)), got[-1:])
    for alone in range(0, length, 13):  # among many rows, these read staged blocks
        assert torch.equal(attend([alone], length)[0], got[alone])


@given(seeds, st.integers(1, 150))
def test_recurrent_delta_rule_equals_chunked(seed, length):
    torch.manual_seed(seed)
    qkv, taps, (strength, decay) = torch.randn(length, 96), torch.randn(4, 96), torch.rand(2, length, 2)
    states = allocate(2 * 4 * 2 * 16 * 25).reshape(2, -1)
    states[:] = 255  # NaNs: the empty state must not depend on what memory held
    targets = np.array([states[position // 3 % 2].ctypes.data for position in range(length)])
    links = np.stack([[0, *targets[:-1]], targets], 1)
    got = run(lambda ops, x, b, g: ops.delta_rule(x, taps, b, g, links, 0), qkv, strength, -decay)
    torch.testing.assert_close(
        got, reference.delta_rule(qkv[None], taps, strength[None], -decay[None])[0], atol=1e-5, rtol=1e-4
    )


def sample(logits, rule, keys):
    ops = Recorder(Tape(POOL, len(keys)))
    value = ops.new(len(logits))
    ops.pin(value)[:] = logits.numpy()
    results = ops.sample(value, np.array([rule] * len(keys), np.float32), np.array(keys, np.uint64))
    ops.seal()
    ops.run(len(keys))
    return results[:, :CANDIDATES].astype(int), results[:, CANDIDATES:]


@given(
    seeds,
    st.integers(0, 2**64 - 1),
    st.tuples(*map(st.sampled_from, ([0, 1e-4, 0.7, 2], [0, 1, 20, 5000], [1, 0.9, 0.3, 1e-6], [0, 0.05, 1]))),
)
def test_sampling_matches(seed, key, rule):
    torch.manual_seed(seed)
    logits = 3 * torch.randn(1001) - 20
    (tokens,), (scores,) = sample(logits, rule, [key])
    want = reference.sampling_scores(logits, *rule, key).topk(CANDIDATES)
    assert tokens.tolist() == want.indices.where(want.values.isfinite(), -1).tolist()
    torch.testing.assert_close(torch.from_numpy(scores), want.values, atol=1e-3, rtol=1e-4)


def test_samples_follow_the_softmax():
    logits, draws = torch.tensor([2.0, 1.0, 0.0, -1.0, -3.0]), 40000
    tokens, _ = sample(logits, (1, 0, 1, 0), np.random.default_rng(0).integers(0, 2**64, draws, np.uint64))
    expected = draws * logits.softmax(0).numpy()
    assert ((np.bincount(tokens[:, 0]) - expected) ** 2 / expected).sum() < 18.5  # chi-squared, 4 degrees, p = 0.001


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_logits_that_are_not_finite_give_no_token(value):
    assert sample(torch.tensor([0.0, value, 1.0]), (0, 0, 1, 0), [0])[0][0, 0] == -1


def test_an_activation_can_be_negated_but_not_branched_on():
    x = torch.tensor([[1.5, -2.0]])
    assert run(lambda ops, x: -x, x).equal(-x)
    with pytest.raises(TypeError, match="no truth value"):
        run(lambda ops, x: x if x >= 0 else -x, x)
