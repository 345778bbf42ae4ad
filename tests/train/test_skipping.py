"""Skipping the tokens that have left gives the loss and the gradients of masking them, for less work."""

import pytest
import torch
import torch.nn.functional as F
from support import lively, random_ids
from torch.utils.flop_counter import FlopCounterMode

import looplm
from looplm.data import NO_LOSS, Batch
from looplm.ops import reference
from looplm.train import methods
from looplm.train.attention import short_attention
from looplm.train.objective import NextToken
from looplm.train.unroll import Unrolling

IDS = random_ids(3, 24)
TARGETS = random_ids(3, 24, seed=1)
REAL = torch.arange(24) < torch.tensor([[24], [21], [15]])
POSITIONS = torch.cat([torch.arange(9), torch.arange(6), torch.arange(9)]).expand(3, 24)
PLAIN = Batch(IDS, TARGETS, None, None)
PACKED = Batch(IDS, TARGETS.masked_fill(~REAL, NO_LOSS), POSITIONS, REAL)
ROUTED = {"halting": "expert-choice", "loops": 3}
EXPERTS = {"kind": "experts", "width": 16, "count": 4, "top_k": 2}

DESIGNS = {
    "expert choice": ("mor-expert", {}),
    "token choice": ("mor-token", {}),
    "filled holes": ("mor-token", {"kv": "per-loop"}),
    "shared keys": ("mor-expert", {"kv": "shared"}),
    "experts": ("mor-token", {"mlp": EXPERTS}),
    "a prompt both ways": ("mor-expert", {"prefix_lm": True}),
    "an inner loop": ("mor-expert", {"shape": {"core": 2, "inner": [{"blocks": 1, "loops": 2}]}}),
    "a local window": ("mor-expert", {"kv": "shared-window:4"}),
    "a recurrence": ("lt2-linear", ROUTED),
    "filters and distances": ("inkling", ROUTED),
    "the same, with holes": ("inkling", ROUTED | {"kv": "active"}),
}


def trained(model, batch, method=None, **how):
    """The loss, the gradients, and how many rows the looped blocks ran."""
    rows = []
    block = next(stage for stage in model.stages if stage.spec.looped).blocks[0]
    method = method or methods.own_method(model.spec)
    with block.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[:2].numel())):
        total = NextToken(method, Unrolling(model.spec.loops, **how))(model, (0, batch)).total
    return (total, torch.autograd.grad(total, list(model.parameters()), materialize_grads=True)), sum(rows)


@pytest.mark.parametrize("batch", [PLAIN, PACKED], ids=["plain", "packed"])
@pytest.mark.parametrize("design", DESIGNS)
def test_skipping_is_masking(design, batch):
    name, changes = DESIGNS[design]
    model = lively(name, size=1, **changes).train()
    masked, all_rows = trained(model, batch, skip=False)
    skipped, rows = trained(model, batch, recompute=batch is PACKED)
    torch.testing.assert_close(skipped, masked, atol=5e-4, rtol=1e-3)
    assert rows < all_rows


def test_a_loop_that_every_token_has_left_still_gives_each_parameter_a_gradient():
    model = lively("universal", size=1).train()
    model.stages[0].halting.bias.data.fill_(30)
    masked, all_rows = trained(model, PLAIN, skip=False)
    skipped, rows = trained(model, PLAIN)
    torch.testing.assert_close(skipped, masked, atol=5e-4, rtol=1e-3)
    assert rows < all_rows / 3


def test_the_products_fall_with_the_mean_depth():
    model = lively("mor-expert", size=1, shape={"core": 2}, loops=4, vocab_size=8).train()
    batch = Batch(IDS % 8, TARGETS % 8, None, None)
    flops = []
    for skip in (False, True):
        with FlopCounterMode(display=False) as counter:
            trained(model, batch, skip=skip)
        flops.append(counter.get_total_flops())
    assert flops[1] / flops[0] == pytest.approx(2.5 / 4, abs=0.02)


def test_short_attention_takes_fewer_queries_than_keys():
    draw = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(2, length, 16, generator=draw) for length in (4, 9, 9))
    visible = torch.arange(9) <= torch.tensor([[3], [5], [7], [8]])
    torch.testing.assert_close(short_attention(q, k, v, 8, visible), reference.attend(q, k, v, 8, visible))


def test_real_exits_weigh_the_losses_that_inference_has_at_each_depth():
    model = lively("ouro", size=1)
    gate = model.stages[0].halting
    gate.bias.data.fill_(-0.5)
    gate.weight.data *= 2
    output = model(IDS, exit_threshold=0.6, keep_states=True)
    assert output.loops.unique().tolist() == [1, 2, 3, 4]
    hidden = torch.stack([state["hidden"] for state in output.states], 2)
    losses = F.cross_entropy(
        (hidden @ model.head.weight.T).movedim(-1, 1), TARGETS[..., None].expand(-1, -1, 4), reduction="none"
    )
    stops = torch.sigmoid(hidden @ gate.weight + gate.bias)
    want = 0
    for loss, stop, depth in zip(
        losses.flatten(0, 1), stops.flatten(0, 1), output.loops.flatten().tolist(), strict=True
    ):
        unused = F.pad((1 - stop).cumprod(0), (1, 0), value=1)
        shares = unused[:-1] * stop
        want += (shares * loss)[: depth - 1].sum() + unused[depth - 1] * loss[depth - 1]
        decided = min(depth, 3)
        spread = torch.cat([shares[:decided], (unused[decided] / (4 - decided)).expand(4 - decided)])
        want -= 0.1 * torch.special.entr(spread).sum()
    got, rows = trained(model.train(), PLAIN, methods.RealExits(threshold=0.6))
    torch.testing.assert_close(got, (want, torch.autograd.grad(want, list(model.parameters()))), atol=5e-4, rtol=1e-3)
    assert rows < 4 * IDS.numel()


def test_an_adapter_cannot_hold_the_threshold_so_its_run_names_it(run):
    base = run(out="base", steps=1)
    with pytest.warns(looplm.LooplmWarning, match="give exit_threshold=0.5 to run it as it was trained"):
        run(base, objective="exits", lora=2, steps=1)


def test_a_model_that_was_trained_with_real_exits_takes_them_by_default(run):
    model = looplm.load(run(objective="exits", steps=2))
    assert model.spec.halting.threshold == 0.5
    assert model(IDS).loops.float().mean() < 3
