"""The two presets and their training, against the papers' equations in plain PyTorch."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support import lively, random_ids

import looplm
from looplm import plan
from looplm.data import Batch
from looplm.plan.report import Job, report
from looplm.solve import GridSolver
from looplm.train import train
from looplm.train.methods import own_method
from looplm.train.recipe import read_recipe
from looplm.train.segments import SegmentLoss
from looplm.train.unroll import Unrolling

WIDTH = 64
CELLS = 16
PUBLISHED = {"hrm": {"cycles": 2, "steps": 2, "prefix": 1}, "trm": {"cycles": 3, "steps": 6, "prefix": 16}}


def norm(h):
    return h * (h.square().mean(-1, keepdim=True) + 1e-5).rsqrt()


def rope(x):
    angles = torch.arange(x.shape[-2])[:, None] * 10000 ** (-torch.arange(16) / 16)
    first, second = x.chunk(2, -1)
    return torch.cat([first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1)


def network(blocks, h):
    for block in blocks:
        q, k, v = (h @ block.mixer.qkv.weight.T).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        mixed = (rope(q) @ rope(k).mT / 32**0.5).softmax(-1) @ v
        h = norm(h + mixed.transpose(1, 2).flatten(2) @ block.mixer.out.weight.T)
        up, down = block.mlp.parameters()
        gate, value = (h @ up.T).chunk(2, -1)
        h = norm(h + (F.silu(gate) * value) @ down.T)
    return h


def segment(name, model, ids, states=None):
    """(y, z) without gradients, the logits, q_halt and q_continue."""
    cycles, steps, prefix = PUBLISHED[name].values()
    stage = model.stages[0]
    low, high = (stage.blocks[:1], stage.blocks[1:]) if name == "hrm" else (stage.blocks, stage.blocks)
    puzzle = F.pad(model.scratch[None], (0, 0, 0, prefix - 1)).expand(len(ids), -1, -1)
    x = WIDTH**0.5 * torch.cat([puzzle, model.embedding[ids]], 1)
    y, z = states or (stage.carry.slow_start, stage.carry.fast_start)
    for cycle in range(1, cycles + 1):
        for step in range(1, steps + 1):
            with torch.set_grad_enabled(cycle == cycles and (name == "trm" or step == steps)):
                z = network(low, z + y + x)
        with torch.set_grad_enabled(cycle == cycles):
            y = network(high, y + z)
    head = stage.halting
    q_continue = y[:, 0] @ head.continue_weight + head.continue_bias if name == "hrm" else None
    return (y.detach(), z.detach()), y[:, prefix:] @ model.head.weight.T, y[:, 0] @ head.weight + head.bias, q_continue


def published_loss(name, model, ids, targets, states, is_last):
    states, logits, q_halt, q_continue = segment(name, model, ids, states)
    logits = logits.double()
    sizes = torch.where(logits >= 0, logits + 1, 1 / (1 - logits))
    loss = F.nll_loss((sizes / sizes.sum(-1, keepdim=True)).log().mT, targets)
    loss = loss + 0.5 * F.binary_cross_entropy_with_logits(q_halt, (logits.argmax(-1) == targets).all(-1).float())
    if name == "hrm":
        *_, next_halt, next_continue = segment(name, model, ids, states)
        wanted = (next_halt if is_last else next_halt.maximum(next_continue)).sigmoid().detach()
        loss = loss + 0.5 * F.binary_cross_entropy_with_logits(q_continue, wanted)
    return states, loss.float()


@pytest.mark.parametrize("name", PUBLISHED)
def test_two_steps_of_training_have_the_published_losses_and_gradients(name):
    model = lively(name, size=1, vocab_size=5)
    model.stages[0].halting.bias.data -= 2  # so that nothing halts
    ids = random_ids(3, CELLS, vocab=5)
    targets = random_ids(3, CELLS, vocab=5, seed=1)
    targets[0] = segment(name, model, ids)[1][0].argmax(-1)  # one whole grid is right
    how = Unrolling(2 * PUBLISHED[name]["cycles"], backprop_loops=1)
    ours = SegmentLoss(own_method(model.spec), how, 0, 0, {})
    trained = [each for name, each in model.named_parameters() if not name.endswith("_start")]
    states = None
    for is_last in (False, True):
        states, expected = published_loss(name, model, ids, targets, states, is_last)
        score = ours(model, (0, Batch(ids, targets, None, None)))
        loss = score.total / score.weight
        torch.testing.assert_close(loss, expected, atol=1e-4, rtol=1e-4)
        gradients = [torch.autograd.grad(each, trained) for each in (loss, expected)]
        torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_grid_leaves_after_the_first_segment_that_says_so(name):
    model = lively(name, size=1, vocab_size=5).requires_grad_(False)
    ids = random_ids(5, CELLS, vocab=5)
    states, first, q_halt, q_continue = segment(name, model, ids)
    margins = q_halt - (0 if q_continue is None else q_continue)
    middle = margins.sort().values[1:3].mean()
    model.stages[0].halting.bias -= middle
    halts = margins > middle
    expected = first.where(halts[:, None, None], segment(name, model, ids, states)[1])
    cycles = PUBLISHED[name]["cycles"]

    torch.testing.assert_close(model(ids, 2 * cycles).logits, expected, atol=1e-3, rtol=1e-3)
    answers = GridSolver(model).solve(ids.tolist(), 2 * cycles)
    assert [answer.ids for answer in answers] == expected.argmax(-1).tolist()
    assert [answer.loops for answer in answers] == [cycles if each else 2 * cycles for each in halts]


@pytest.mark.parametrize(("name", "millions"), [("hrm", 27.3), ("trm", 6.8)])
def test_the_full_recipes_have_the_published_sizes(name, millions):
    spec = read_recipe(Path(__file__).parents[2] / f"recipes/full/{name}-sudoku-extreme.toml", {"data": "a.csv"}).spec()
    assert plan.parameters(spec).total == sum(each.numel() for each in looplm.Model(spec).parameters())
    assert round(plan.parameters(spec).total / 1e6, 1) == millions
    assert spec.loops == 16 * PUBLISHED[name]["cycles"]


def test_a_plan_refuses_a_lossy_cache():
    with pytest.raises(looplm.LooplmError, match="keeps no cache"):
        report(looplm.spec.preset("trm"), Job(context=81, memory=1, cache_dtype="residual"))


def test_the_saved_model_is_the_average_of_the_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("looplm.train.logs.Logs.plot", lambda self: None)
    (tmp_path / "a.txt").write_text("0204300001400003 1234341221434321")
    heads = []
    for average in (0, 0.5, 0.75):
        settings = {"size": 1, "steps": 1, "batch": 2, "loops": 3, "dtype": "float32", "average": average}
        train("trm", tmp_path / str(average), data=tmp_path / "a.txt", **settings)
        heads.append(load_file(tmp_path / str(average) / "model.safetensors")["head.weight"])
    trained, half, quarter = heads  # of the way from the start to the trained weights
    assert (trained - half).abs().max() > 1e-3
    torch.testing.assert_close(trained - half, 2 * (half - quarter))
