"""The operations that training leaves to libraries, against plain formulas. On a card they run there."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from looplm.model.noise import state_noise
from looplm.ops import reference
from looplm.train.unroll import device_noise

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def agree(got, want, inputs, tolerance):
    """In value and in every gradient, relative to the largest."""
    pairs = [(got, want), *zip(*(torch.autograd.grad(x.sin().sum(), inputs) for x in (got, want)), strict=True)]
    for ours, theirs in pairs:
        assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max() + 1e-6


@given(st.integers(1, 20), st.sampled_from([8, 13]), st.sampled_from([3, 16]), st.booleans())
def test_grouped_experts_are_every_expert_under_a_mask(rows, width, inner, halved):
    torch.manual_seed(rows)
    shapes = (1, rows, width), (1, rows, 5), (5, 2 * inner, width), (5, width, inner)
    inputs = x, scores, up, down = [(0.3 * torch.randn(shape, device=DEVICE)).requires_grad_() for shape in shapes]
    gate, value = torch.einsum("brw,eiw->brei", x, up).chunk(2, -1)
    shares = scores.softmax(-1) * (scores >= scores.topk(2).values[..., -1:])
    want = torch.einsum("brei,ewi,bre->brw", F.silu(gate) * value, down, shares)
    weights = [each.bfloat16() if halved else each for each in (up, down)]
    agree(reference.experts(x, scores, *weights, 2, False), want, inputs, 5e-2 if halved else 1e-4)


def test_flash_linear_attention_gives_the_reference(monkeypatch):
    """Without a card, the library's own plain recurrence stands in for its kernel."""
    library = pytest.importorskip("fla.ops.gated_delta_rule")
    if DEVICE.type == "cpu":
        monkeypatch.setattr(library, "chunk_gated_delta_rule", library.naive_recurrent_gated_delta_rule)
    torch.manual_seed(0)
    shapes = (2, 70, 3 * 2 * 64), (4, 3 * 2 * 64), (2, 70, 2), (2, 70, 2)
    inputs = qkv, taps, strength, decay = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in shapes]
    results = []
    for uses in (True, False):
        monkeypatch.setattr(reference, "uses_fla", lambda *_, uses=uses: uses)
        results.append(reference.delta_rule(qkv, taps, strength.sigmoid().bfloat16(), -decay.exp() / 10))
    agree(*results, inputs, 4e-2)


def test_noise_drawn_on_the_device_is_keyed_and_has_the_hosts_distribution():
    like, shares = torch.empty(400, 500, device=DEVICE), torch.tensor([0, 0.01, 0.2, 0.5, 0.9, 1])
    noise, hosts = device_noise(2**64 - 1, like), torch.from_numpy(state_noise(1, like.numel()))
    assert noise.equal(device_noise(2**64 - 1, like)) and not noise.equal(device_noise(1, like))
    torch.testing.assert_close(noise.cpu().quantile(shares), hosts.quantile(shares), atol=0.04, rtol=0)
