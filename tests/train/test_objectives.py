"""Each objective against its published formula, written out on the plain model's logits."""

import copy
import functools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import lively, random_ids

import looplm
from looplm.data import NO_LOSS, Batch
from looplm.ops import reference
from looplm.train import compiling, head_loss, methods, products
from looplm.train.attention import short_attention
from looplm.train.learner import Learner
from looplm.train.muon import Muon
from looplm.train.objective import NextToken, Validation
from looplm.train.start import ease_start
from looplm.train.unroll import Unrolling

IDS, TARGETS = random_ids(4, 12), random_ids(4, 12, seed=1)
TARGETS[0, :5] = NO_LOSS
COUNTED, BATCH = TARGETS != NO_LOSS, Batch(IDS, TARGETS, None, None)
PACKED = Batch(
    IDS, TARGETS, torch.tensor([0, 1, 2, 3, 4, 0, 1, 2, 3, 0, 1, 2]).expand(4, 12), torch.arange(12).expand(4, 12) < 11
)


def small(name, **changes):
    return lively(name, size=1, **changes).train()


def scored(model, method=None, batch=BATCH, **how):
    unrolling = Unrolling(**({"loops": model.spec.loops} | how))
    return NextToken(method or methods.own_method(model.spec), unrolling)(model, (0, batch))


def gradients(model, loss):
    found = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
    return {name: each for (name, _), each in zip(model.named_parameters(), found, strict=True) if each is not None}


def agrees(model, method, per_token, **how):
    total, want = scored(model, method, **how).total, per_token[COUNTED].sum()
    torch.testing.assert_close(total, want, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(gradients(model, total), gradients(model, want), atol=2e-4, rtol=1e-3)


def entropy_of(logits):
    return F.cross_entropy(logits.transpose(1, 2), TARGETS, reduction="none")


def loop_losses(model):
    return torch.stack([entropy_of(model(IDS, loops).logits) for loops in range(1, model.spec.loops + 1)], -1)


def gate_probabilities(model, detach=False):
    gate = model.stages[0].halting
    hidden = torch.stack([state["hidden"] for state in model(IDS, keep_states=True).states], 2)
    return torch.sigmoid((hidden.detach() if detach else hidden) @ gate.weight + gate.bias)


def exit_distribution(model):
    stop = F.pad(gate_probabilities(model)[..., :-1], (0, 1), value=1)
    return stop * F.pad((1 - stop[..., :-1]).cumprod(-1), (1, 0), value=1)


def test_final_loss():
    model = small("nanbeige")
    agrees(model, None, entropy_of(model(IDS).logits))


def test_per_loop_loss_runs_the_coda_after_each_loop():
    model = small("huginn", loops=3, initial_state="zeros")
    agrees(model, methods.PerLoop(), loop_losses(model).mean(-1))


def test_ouro_stage_one():
    model = small("ouro")
    p = exit_distribution(model)
    agrees(model, None, (p * loop_losses(model)).sum(-1) - 0.1 * torch.special.entr(p).sum(-1))


def test_ponder():
    model, prior = small("ponder"), 0.2 * 0.8 ** torch.arange(4)
    p = exit_distribution(model)
    agrees(model, None, (p * (loop_losses(model) + 0.01 * (p * prior.sum() / prior).log())).sum(-1))


def test_ouro_stage_two_reaches_the_gate_alone():
    model = small("ouro")
    losses, stop = loop_losses(model).detach(), gate_probabilities(model, detach=True)[..., 1:]
    w = torch.sigmoid(50 * ((losses[..., :-1] - losses[..., 1:]).relu() - 0.005))
    want = gradients(model, (-w * (1 - stop).log() - (1 - w) * stop.log())[COUNTED].sum() / 4)
    assert set(want) == {"stages.0.halting.weight", "stages.0.halting.bias"}
    torch.testing.assert_close(gradients(model, scored(model, methods.GateOnly()).total), want, atol=1e-3, rtol=1e-3)


def test_act():
    model = small("universal")
    model.stages[0].halting.bias.data.fill_(-0.5)
    model.stages[0].halting.weight.data *= 3
    output, halt = model(IDS), gate_probabilities(model)
    assert len(output.loops.unique()) > 1
    remainder = 1 - (halt * (torch.arange(1, 5) < output.loops[..., None])).sum(-1)
    agrees(model, methods.Act(tau=0.5), entropy_of(output.logits) + 0.5 * (output.loops + remainder))


def test_expert_choice():
    model = small("mor-expert")
    output = model(IDS, keep_states=True)
    assert output.loops.sort().values.tolist() == [[1] * 4 + [2] * 4 + [3] * 4] * 4
    cost = 0
    for loop in (1, 2):
        score = output.states[loop - 1]["hidden"] @ model.stages[1].halting.routers[loop]
        cost = cost - F.logsigmoid(score.where(output.loops > loop, -score)) * (output.loops >= loop)
    agrees(model, methods.ExpertChoice(predictor=0.5), entropy_of(output.logits) + 0.5 * cost)


def test_token_choice():
    model = small("mor-token")
    output = model(IDS, keep_states=True)
    scores = output.states[0]["start"] @ model.stages[1].halting.router.T
    uneven = (3 * F.one_hot(output.loops - 1, 3).float().mean(1) * scores.softmax(-1).mean(1)).sum(-1, keepdim=True)
    cost = 0.1 * uneven + 0.01 * scores.logsumexp(-1) ** 2
    agrees(model, methods.TokenChoice(z_loss=0.01), entropy_of(output.logits) + cost)


def test_the_experts_balance_counts_every_visit():
    model, visits = small("loopie", shape={"core": 2, "order": "sequence"}), []
    hooks = [s.blocks[0].mlp.router.register_forward_hook(lambda *call: visits.append(call[2])) for s in model.stages]
    losses = entropy_of(model(IDS).logits)
    for hook in hooks:
        hook.remove()
    scores = torch.stack(visits)
    assert len(scores) == 4
    shares = F.one_hot(scores.topk(2).indices, 8).float().mean((2, 3))
    uneven = (8 * shares * scores.softmax(-1).mean(2)).sum(-1).mean(0)
    agrees(model, methods.Final(balance=0.5), losses + 0.5 * uneven[:, None])


def test_truncation_cuts_the_state_but_not_the_input():
    model, calls = small("huginn", initial_state="zeros"), []

    def cut(_stage, _arguments, state):
        calls.append(None)
        return state | {"hidden": state["hidden"].detach()} if len(calls) <= 5 else state

    hook = model.stages[1].register_forward_hook(cut)
    losses = entropy_of(model(IDS).logits)
    hook.remove()
    agrees(model, None, losses, backprop_loops=3)


def kept_bytes(model, **how):
    """Of the tensors that are kept for the backward pass."""
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        total = scored(model, batch=Batch(*[random_ids(4, 64)] * 2, None, None), **how).total
    assert total.requires_grad
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(size for address, size in storages.items() if address not in weights)


def test_truncation_and_recomputation_bound_what_is_kept():
    model = small("huginn")
    assert kept_bytes(model, loops=32, backprop_loops=4) == kept_bytes(model, loops=8, backprop_loops=4)
    assert kept_bytes(model, loops=8, recompute=True) < 0.4 * kept_bytes(model, loops=8)
    layers = small("loopie", shape={"core": 6, "order": "sequence"})
    assert kept_bytes(layers, recompute=True) < 0.25 * kept_bytes(layers)


@pytest.mark.parametrize("name", looplm.TEXT_PRESETS)
def test_neither_recomputation_nor_splitting_the_batch_changes_a_gradient(name):
    model = lively(name).train()
    plain = gradients(model, scored(model, batch=PACKED).total)
    torch.testing.assert_close(
        gradients(model, scored(model, batch=PACKED, recompute=True).total), plain, atol=0, rtol=0
    )
    objective = NextToken(methods.own_method(model.spec), Unrolling(model.spec.loops))
    halves = [objective(model, (row, Batch(*(part[row : row + 2] for part in PACKED)))).total for row in (0, 2)]
    torch.testing.assert_close(gradients(model, sum(halves)), plain, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["ouro", "ponder", "universal", "mor-expert", "plt", "loopie"])
def test_validation_is_the_loss_of_inference(name):
    model = lively(name)
    measured = Learner(model).measure(Validation(model.spec.loops), [(0, BATCH)])
    assert measured["loss"] == pytest.approx(entropy_of(model(IDS).logits)[COUNTED].mean().item(), abs=1e-5)


@given(st.integers(0, 40), st.integers(1, 9), st.floats(0.1, 30))
def test_head_loss_is_cross_entropy(rows, chunk, scale):
    draw = torch.Generator().manual_seed(rows)
    hidden, head, weights = (
        torch.randn(*shape, generator=draw).requires_grad_() for shape in ((rows, 8), (13, 8), (rows,))
    )
    targets = random_ids(rows, vocab=13)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(head_loss, "logit_rows", lambda *_, **__: chunk)
        total, losses = head_loss.head_loss(hidden * scale, head, targets, weights)
    want = F.cross_entropy(hidden * scale @ head.T, targets, reduction="none")
    torch.testing.assert_close(losses, want, atol=1e-4, rtol=1e-4)
    slopes = (torch.autograd.grad(3 * loss, (hidden, head, weights)) for loss in (total, (want * weights).sum()))
    torch.testing.assert_close(*slopes, atol=1e-2, rtol=1e-3)


@given(st.integers(1, 9), st.sampled_from([1, 2, 4]), st.booleans())
def test_short_attention_is_attention(length, kv_heads, masked):
    draw = torch.Generator().manual_seed(length)
    inputs = [
        3 * torch.randn(2, length, 8 * heads, generator=draw).requires_grad_() for heads in (4, kv_heads, kv_heads)
    ]
    visible = (torch.rand(2, length, length, generator=draw) < 0.5).tril() | torch.eye(length, dtype=torch.bool)
    got, want = (attend(*inputs, 8, visible if masked else None) for attend in (short_attention, reference.attend))
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(*(torch.autograd.grad(x.sin().sum(), inputs) for x in (got, want)), atol=1e-3, rtol=1e-3)


@pytest.fixture
def graphs(monkeypatch):
    """Those that torch.compile traces. They then run as they are."""
    graphs, compile = [], torch.compile

    def count(graph, _inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend=count, **options))
    monkeypatch.setattr(compiling, "_compiled", functools.cache(compiling._compiled.__wrapped__))
    monkeypatch.setattr(head_loss, "_kernels", lambda _, kernels=head_loss._kernels: kernels(False))
    torch._dynamo.reset()
    return graphs


@pytest.mark.parametrize(("name", "changes"), [("plt", {}), ("huginn", {"conditioning": "modulation"})])
def test_no_depth_compiles_a_block_again_in_bfloat16(name, changes, graphs):
    model = looplm.build(name, size=1, loops=2, **changes)
    compiling.compile_blocks(model, 7)
    learner, counts = Learner(model, dtype=torch.bfloat16), []
    for loops in (2, 4, 5, 7, 3, 6):
        learner.step(NextToken(methods.Final(), Unrolling(loops, 3, compiled=True)), [(0, PACKED)], 1e-3)
        counts.append(len(graphs))
    assert 0 < counts[2] == counts[-1]  # three depths show every kind of visit: first or later, with a gradient or not


def test_one_compiled_graph_serves_every_block_and_loop(graphs):
    model = lively("ouro").train()
    compiling.compile_blocks(fast := copy.deepcopy(model))
    for loops in (2, 5):
        got = gradients(fast, scored(fast, batch=PACKED, loops=loops, compiled=True).total)
        want = gradients(model, scored(model, batch=PACKED, loops=loops).total)
        torch.testing.assert_close(got, want, atol=1e-3, rtol=1e-3)
    assert len(graphs) == 1


def test_a_compiled_block_reads_the_entries_of_its_own_visit_in_an_inner_loop(graphs):
    model = lively("vanilla", size=1, loops=2, kv="shared", shape={"core": 2, "inner": [{"blocks": 1, "loops": 3}]})
    fast = copy.deepcopy(model.train())
    compiling.compile_blocks(fast)
    torch.testing.assert_close(scored(fast, compiled=True).total, scored(model).total)
    assert len(graphs) == 2  # the first loop writes, and the second reads


@pytest.mark.parametrize("shape", [(48, 16), (16, 48), (3, 32, 16)])
def test_muon_is_pytorchs(shape):
    draw = torch.Generator().manual_seed(0)
    ours, theirs = torch.ones(shape), [torch.ones(shape[-2:]) for _ in range(math.prod(shape[:-2]))]
    optimizers = Muon([ours], torch.float32), torch.optim.Muon(theirs, 0.1, 0.2, 0.9, adjust_lr_fn="match_rms_adamw")
    optimizers[0].param_groups[0].update(lr=0.1, weight_decay=0.2)
    for _ in range(3):
        ours.grad = torch.randn(shape, generator=draw)
        for matrix, gradient in zip(theirs, ours.grad.view(-1, *shape[-2:]), strict=True):
            matrix.grad = gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, torch.stack(theirs).view(shape), atol=5e-3, rtol=0)  # theirs is in bfloat16


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_products_change_no_gradient(monkeypatch):
    model = lively("ouro").train()
    want = gradients(model, scored(model).total)
    monkeypatch.setattr(products, "_onednn_is_faster", lambda: True)
    monkeypatch.setattr(products, "_FEWEST_MULTIPLIES", 0)
    monkeypatch.setattr("looplm.train.unroll.training_ops", products.training_ops.__wrapped__)
    with torch.profiler.profile() as profile:
        got = gradients(model, scored(model).total)
    assert "aten::mm" not in {event.name for event in profile.events()}
    torch.testing.assert_close(got, want, atol=1e-3, rtol=1e-3)


def test_a_step_takes_the_clipped_mean_gradient_of_all_micro_batches():
    model = small("nanbeige")
    twin, objective = copy.deepcopy(model), NextToken(methods.Final(), Unrolling(2))
    learner, adamw = Learner(model, muon=False), torch.optim.AdamW(twin.parameters(), 1e-3, (0.8, 0.95), 1e-10, 0)
    for _ in range(3):
        parts = [(0, Batch(IDS[rows], TARGETS[rows], None, None)) for rows in (slice(1), slice(1, 4))]
        metrics = learner.step(objective, parts, 1e-3, clip=0.5)
        twin.zero_grad()
        (loss := entropy_of(twin(IDS).logits)[COUNTED].mean()).backward()
        norm = torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
        adamw.step()
        assert (metrics["loss"], metrics["gradient_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=1e-4, rtol=0)


def test_a_model_with_the_step_code_starts_to_train_as_the_plain_loop():
    coded = looplm.build("tmlt", size=1)
    plain = looplm.build("tmlt", size=1, conditioning="none")
    plain.load_state_dict(coded.state_dict(), strict=False)
    for model in (coded, plain):
        ease_start(model)
    ids = random_ids(2, 9)
    torch.testing.assert_close(coded(ids).logits, plain(ids).logits)
