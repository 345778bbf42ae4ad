"""The trainer against the sampler, and GSPO against its formula."""

from functools import partial

import pytest
import torch
from support import lively, random_ids

import looplm
from looplm.rl.gspo import Gspo, log_probabilities
from looplm.rl.replay import Batch, Replay, Rollout
from looplm.solve.groups import Group, complete
from looplm.spec import TEXT_PRESETS
from looplm.train import Learner
from looplm.train.unroll import Unrolling

CPU = torch.device("cpu")
WINDOWED = [{"kind": "attention", "heads": 2, "kv_heads": 2, "head_dim": 32, "window": 4}]
CASES = [(name, {}, None) for name in TEXT_PRESETS] + [
    ("ouro", {}, 0.7),
    ("lt2-sparse", {"mixers": WINDOWED}, None),
    ("huginn", {"halting": "latent"}, 0.5),
    ("huginn", {"halting": "kl"}, 0.02),
    ("huginn", {"prefix_lm": True}, None),
]


def sample(llm, lengths=(1, 5, 19), **options):
    options = {"temperature": 1, "logprobs": 0} | options
    groups = [
        Group(
            llm, random_ids(length, seed=length).tolist(), range(3), seed=length, max_tokens=9 - length % 4, **options
        )
        for length in lengths
    ]
    complete(llm, groups)
    return groups, [Rollout.of(each) for group in groups for each in group.samples]


def ratios(model, rollouts, threshold=None, **how):
    batch = Batch(rollouts, bool(model.spec.state_std), CPU, model.spec.prefix_lm)
    hidden = Replay(model.train(), batch, Unrolling(model.spec.loops, **how), threshold).hidden()
    return (log_probabilities(model, batch, hidden) - batch.sampled).exp()


@pytest.mark.parametrize(("design", "changes", "threshold"), CASES)
def test_the_ratio_is_one_after_new_weights_and_a_prompt_is_read_once(design, changes, threshold):
    before, model = (lively(design, seed, size=1, **changes) for seed in (0, 1))
    llm = looplm.LLM(before, device="cpu")
    stale = sample(llm, [19], exit_threshold=threshold)[1]
    llm.update(model.get_parameter)
    groups, rollouts = sample(llm, exit_threshold=threshold)
    assert (ratios(model, rollouts, threshold) - 1).abs().max() < 1e-4
    assert (ratios(model, stale, threshold) - 1).abs().max() > 1e-2
    assert [[each.result.stats.cached_tokens for each in group.samples] for group in groups[1:]] == [[4] * 3, [18] * 3]
    assert len({each.tokens.tobytes() for each in rollouts}) == 9
    if threshold or design.startswith("mor"):
        assert len({depth for each in rollouts for depth in each.depths}) > 1


@pytest.mark.parametrize("design", ["plt", "lt2-linear", "huginn", "mor-token"])
def test_shared_tokens_run_once_and_give_the_gradient_of_running_apart(design):
    model = lively(design, size=1)
    rollouts, random_states = sample(looplm.LLM(model, device="cpu"), [19])[1], bool(model.spec.state_std)
    for index, each in enumerate(rollouts):
        each.advantage = index - 0.5
    gspo, together = Gspo(Unrolling(model.spec.loops)), Batch(rollouts, random_states, CPU)
    assert len(together.keys) == (18 + 3 * 6 if random_states else 19 + 3 * 5)
    apart = sum(gspo(model, Batch([each], random_states, CPU)).total for each in rollouts)
    gradient = partial(torch.autograd.grad, inputs=list(model.parameters()), materialize_grads=True)
    torch.testing.assert_close(gradient(gspo(model, together).total), gradient(apart), atol=1e-4, rtol=1e-3)


def test_exits_are_replayed_when_the_gate_has_changed():
    model = lively("ouro", size=1)
    rollouts = sample(looplm.LLM(model, device="cpu"), exit_threshold=0.7)[1]
    with torch.no_grad():
        model.stages[0].halting.bias += 5
    assert (ratios(model, rollouts, 0.7, recompute=True) - 1).abs().max() < 1e-4


def test_samples_are_the_same_when_the_prompt_cannot_be_kept():
    model = lively("huginn", size=1)
    kept, again = (sample(looplm.LLM(model, device="cpu", prefix_cache=reuse))[1] for reuse in (True, False))
    assert [(each.tokens.tolist(), each.sampled) for each in kept] == [
        (each.tokens.tolist(), each.sampled) for each in again
    ]


def mean_log_probability(model, rollout, temperature):
    ids = torch.from_numpy(rollout.tokens).long()
    logs = (model(ids[None, :-1]).logits[0] / temperature).log_softmax(-1).gather(1, ids[1:, None])
    return logs[rollout.prompt_tokens - 1 :].mean()


@pytest.mark.parametrize("temperature", [1, 0.7])
def test_the_objective_and_its_gradient_are_the_papers(temperature):
    model = lively("nanbeige", size=1)
    rollouts = sample(looplm.LLM(model, device="cpu"), temperature=temperature)[1]
    for index, each in enumerate(rollouts):
        each.advantage, each.count = (-1.0) ** index * (1 + index / 4), 1 + index % 2
    batch, gspo = Batch(rollouts, False, CPU), Gspo(Unrolling(2), None, temperature, 0.1, 0.3)
    first = Learner(model).measure(gspo, [batch])
    assert first["replay_error"] < 1e-4 and first["clipped"] == 0
    gspo.remember(model, batch)
    # Either side of both bounds, for advantages of both signs. 1.2 and 0.8 tell the two bounds apart.
    moved = torch.tensor([1.2, 0.8, 1.4, 0.95, 0.5, 1.5, 1.0, 1.0, 0.85]).log()
    batch.old -= moved

    now = torch.stack([mean_log_probability(model, each, temperature) for each in rollouts])
    ratio = (now - (now.detach() - moved)).exp()
    gains = torch.minimum(ratio * batch.advantages, ratio.clamp(0.9, 1.3) * batch.advantages)
    wanted, score = -(gains * batch.counts).sum(), gspo(model, batch)
    gradient = partial(torch.autograd.grad, inputs=list(model.parameters()))
    torch.testing.assert_close(score.total, wanted, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(gradient(score.total), gradient(wanted), atol=1e-4, rtol=1e-3)
    assert score.metrics["clipped"] == 3 and score.weight == 13
