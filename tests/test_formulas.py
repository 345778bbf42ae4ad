"""Each design against its paper's formula, written out here around the model's own blocks."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import lively, random_ids

import looplm
from looplm.model.mlp import balance_loss
from looplm.spec.axes import Halting

IDS = random_ids(2, 24)
pytestmark = pytest.mark.filterwarnings("ignore::looplm.LooplmWarning")


def close(got, want):
    torch.testing.assert_close(got, want, atol=2e-5, rtol=1e-4)


def calls(module):
    """A list that gains (input, output) whenever `module` runs."""
    seen = []
    module.register_forward_hook(lambda _, arguments, output: seen.append((arguments[0], output)))
    return seen


def traced(model, **options):
    """(the looped stage, its input, what each loop's blocks took and gave, the input of the final norm, the output)"""
    index, stage = next((index, stage) for index, stage in enumerate(model.stages) if stage.spec.looped)
    before = calls(model.stages[0].blocks[-1])
    first, last = calls(stage.blocks[0]), calls(stage.blocks[-1])
    after = calls(model.stages[-1].blocks[0] if model.spec.shape.coda else model.norm or model.head)
    output = model(IDS, **options)
    source = before[0][1] if index else model.embedding[IDS]
    return stage, source, [x for x, _ in first], [y for _, y in last], after[0][0], output


def norm(x, gain=1):
    return gain * x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()


@pytest.mark.parametrize(
    ("shape", "order"),
    [
        ({}, "0101"),
        ({"order": "sequence"}, "0011"),
        ({"prelude": 1, "coda": 1}, "012123"),
        ({"prelude": 1, "coda": 1, "order": "sequence"}, "011223"),
    ],
)
def test_loop_shapes(shape, order):
    model, seen = looplm.build("vanilla", loops=2, shape={"core": 2} | shape), []
    for index, block in enumerate(block for stage in model.stages for block in stage.blocks):
        block.register_forward_hook(lambda *_, index=index: seen.append(str(index)))
    model(IDS)
    assert "".join(seen) == order


def test_input_injection():
    _, e, into, out, *_ = traced(lively("vanilla", loops=2, carry="input"))
    close(into, [e, e + out[0]])


def test_plt_shifts_the_last_loop_one_position():
    _, e, into, out, *_ = traced(lively("plt"))
    close(into, [e, e + torch.cat([torch.zeros(2, 1, 128), out[0][:, :-1]], 1)])


def test_lt2_gated_residual():
    stage, _, into, out, *_ = traced(lively("lt2-sparse"))
    close(into[1:], [out[t] + stage.carry.gates[t] * into[t] for t in range(3)])


def test_parcae_decay():
    stage, e, into, out, last, _ = traced(lively("parcae", initial_state="zeros"))
    carry, step = stage.carry, F.softplus(stage.carry.step)
    written = step * (norm(e, carry.norm.weight) @ carry.write.weight.T)
    close(into[:2], [written, (-step * carry.log_rate.exp()).exp() * out[0] + written])
    close(last, out[-1] @ carry.read.weight.T)
    close(F.softplus(looplm.build("parcae").stages[1].carry.step).neg().exp(), torch.full((128,), 0.2**0.5))


def test_universal_transformers_step_code():
    _, e, into, out, *_ = traced(lively("universal"), exit_threshold=1)

    def code(index):
        angles = torch.as_tensor(index)[..., None] / 10000 ** (torch.arange(64) / 64)
        return torch.cat([angles.cos(), angles.sin()], -1)

    close(into[:2], [e + code(torch.arange(24)) + code(0), out[0] + code(torch.arange(24)) + code(1)])


def test_tmlt_starts_as_the_identity_and_follows_its_formula():
    _, _, into, out, *_ = traced(looplm.build("tmlt"))
    assert out[-1].equal(into[0])
    model = lively("tmlt")
    block = model.stages[0].blocks[0]
    whole, mixer, mlp, knobs = calls(block), calls(block.mixer), calls(block.mlp), block.modulation
    model(IDS)
    angles = 2 * 10000 ** (-torch.arange(128) / 128)
    code = knobs.weight1 @ F.silu(knobs.weight0 @ torch.cat([angles.cos(), angles.sin()]) + knobs.bias0) + knobs.bias1
    gate1, gate2, gain1, gain2 = (knobs.weight2 @ F.silu(code) + knobs.bias2).chunk(4)
    middle = whole[2][0] + gate1 * mixer[2][1]
    close(mixer[2][0], (1 + gain1) * norm(whole[2][0], block.norms_before[0].weight))
    close(mlp[2][0], (1 + gain2) * norm(middle, block.norms_before[1].weight))
    close(whole[2][1], middle + gate2 * mlp[2][1])


def test_each_loop_has_its_own_lora():
    model = lively("relaxed")
    layer = model.stages[0].blocks[1].mlp.down
    seen = calls(layer)
    model(IDS)
    for (x, y), a, b in zip(seen, layer.lora_a.weight.chunk(2), layer.lora_b.weight.chunk(2, 1), strict=True):
        close(y, x @ (layer.weight + b @ a).T)


def test_residual_scaling():
    model = lively("vanilla", loops=3, conditioning={"kind": "residual-scale", "strength": 2})
    block = model.stages[0].blocks[0]
    whole, mixer, mlp = calls(block), calls(block.mixer), calls(block.mlp)
    model(IDS, loops=1)  # the factor stays that of the trained depth
    close(whole[0][1], whole[0][0] + 2 / (3 * math.sqrt(2)) * (mixer[0][1] + mlp[0][1]))


def test_act_averages_states_and_the_last_takes_the_remainder():
    stage, _, _, out, last, output = traced(lively("universal", seed=2))
    for row, position in torch.ones_like(IDS).nonzero().tolist():
        total, mean = 0, 0
        for loop, states in enumerate(out, 1):
            state = states[row, position]
            share = torch.sigmoid(state @ stage.halting.weight + stage.halting.bias)
            if total + share >= 0.99 or loop == 4:
                break
            total, mean = total + share, mean + share * state
        close(last[row, position], mean + (1 - total) * state)
        assert output.loops[row, position] == loop


@pytest.mark.parametrize(("name", "threshold"), [("universal", None), ("ponder", None), ("ouro", 0.7)])
def test_exit_weights_sum_to_one_and_a_halted_state_never_changes(name, threshold):
    output = lively(name, seed=2)(IDS, exit_threshold=threshold, keep_states=True)
    close(output.exit_weights.sum(-1), torch.ones(2, 24))
    assert output.loops.unique().numel() > 1
    for loop in range(1, len(output.states)):
        halted = output.loops <= loop
        assert not output.exit_weights[..., loop][halted].any()
        assert all(
            value[halted].equal(output.states[loop - 1][key][halted]) for key, value in output.states[loop].items()
        )


def test_expert_choice_uses_its_threshold_in_evaluation_and_capacity_in_training():
    model = lively("mor-expert")
    stage, _, into, out, _, output = traced(model)
    routers = stage.halting.routers
    state = into[0] + 0.1 * torch.sigmoid(into[0] @ routers[0])[..., None] * out[0]
    close(into[1], state)
    assert (output.loops > 1).equal(torch.sigmoid(state @ routers[1]) >= 0.5)
    depths = model.train()(IDS).loops
    assert [(depths > loop).sum(1).tolist() for loop in range(3)] == [[24, 24], [16, 16], [8, 8]]


def test_token_choice():
    stage, start, _, out, last, output = traced(lively("mor-token"))
    weight, choice = (start @ stage.halting.router.T).softmax(-1).max(-1)
    assert output.loops.equal(choice + 1)
    close(last, start + weight[..., None] * torch.stack(out).take_along_dim(choice[None, ..., None], 0)[0])


def test_training_free_rules():
    first, second = torch.tensor([[0.6, 0.37, 0.03], [0.5, 0.46, 0.04]])

    def floored(p):
        p = torch.tensor([p[0], p[1], 1 / 3])
        return p / p.sum()

    changes = {
        "entropy": abs((first * first.log()).sum() - (second * second.log()).sum()),
        "kl": (first * (first / second).log()).sum(),
        "minp-kl": (floored(first) * (floored(first) / floored(second)).log()).sum(),
    }
    for name, change in changes.items():
        rule = Halting.parse(name).logit_rule()
        _, memo = rule(first.log(), None, 0)
        assert [bool(rule(second.log(), memo, factor * change)[0]) for factor in (0.99, 1.01)] == [False, True]
    memo, stops = None, []
    for logits in (first, first, first.flip(0), first, second, first):
        stop, memo = Halting.parse("argmax").logit_rule()(logits, memo, 2)
        stops.append(bool(stop))
    assert stops == [False] * 5 + [True]


def test_latent_rule():
    model = lively("ouro", halting={"kind": "latent", "threshold": 0.9})
    states = model(IDS, exit_threshold=0, keep_states=True).states
    change = (states[1]["hidden"] - states[0]["hidden"]).norm(dim=-1) / states[1]["hidden"].norm(dim=-1)
    threshold = change.flatten().sort().values[23:25].mean().item()
    assert (model(IDS, exit_threshold=threshold).loops == 2).equal(change < threshold)


def test_balance_loss_is_one_when_even_and_the_expert_count_when_collapsed():
    close(balance_loss(20 * torch.eye(4)[None], 1, None).mean(), torch.tensor(1.0))
    close(balance_loss(20 * torch.eye(4)[None, [0] * 4], 1, None).mean(), torch.tensor(4.0))


@pytest.mark.parametrize("name", looplm.TEXT_PRESETS)
def test_depth_adds_no_shared_parameter_even_after_reloading(name, tmp_path):
    def blocks(model):
        own_to_a_loop = ("lora_", "norms_") if name == "relaxed" else ()
        named = [(key, value) for key, value in model.named_parameters() if ".blocks." in key]
        return sum(value.numel() for key, value in named if not any(word in key for word in own_to_a_loop))

    looplm.build(name, loops=6).save(tmp_path)
    assert blocks(looplm.load(tmp_path)) == blocks(looplm.build(name, loops=2))


@pytest.mark.parametrize("name", looplm.TEXT_PRESETS)
def test_twice_the_trained_depth_runs_with_halting_off(name):
    model = lively(name)
    options = {"loops": 2 * model.spec.loops, "exit_threshold": 1}
    output = model(IDS[:1], **options)
    (result,) = looplm.LLM(model).generate(IDS[:1], max_tokens=1, seed=0, logprobs=0, **options)
    assert result.loops == output.loops.unique().tolist() == [options["loops"]]
    ((token, logprob),) = result.logprobs[0].items()
    assert logprob == pytest.approx(output.logits[0, -1].log_softmax(0)[token].item(), abs=1e-4)
