import pytest
import torch
from support import lively, random_ids

import looplm
from looplm import LooplmError, convert, inspect, plan
from looplm.spec import TEXT_PRESETS

IDS = random_ids(2, 6)


@pytest.mark.parametrize("name", TEXT_PRESETS)
def test_a_hook_fires_once_and_a_patch_changes_only_later_visits(name):
    model = lively(name, size=1)
    visits, fired = inspect.visits(model), []
    with inspect.record(model, *visits) as before:
        plain = model(IDS, exit_threshold=1).logits
    assert list(before) == visits  # in the order in which they ran
    assert len(visits) == plan.block_applications(model.spec)

    place = len(visits) // 2 - 1
    with inspect.hook(model, visits[place], fired.append):
        assert model(IDS, exit_threshold=1).logits.equal(plain)
    assert len(fired) == 1

    with inspect.patch(model, visits[place], fired[0].flip(-1)), inspect.record(model, *visits) as after:
        assert not model(IDS, exit_threshold=1).logits.equal(plain)
    assert [after[visit].equal(before[visit]) for visit in visits] == [index < place for index in range(len(visits))]
    assert model(IDS, exit_threshold=1).logits.equal(plain)


def test_states_are_those_of_the_unrolled_model():
    model = lively("relaxed", shape={"prelude": 1, "core": 2, "coda": 1})
    plain = convert.unroll(model)
    with inspect.record(model, (1, 0, 1)) as looped, inspect.record(plain, (0, 3, 0)) as unrolled:
        model(IDS), plain(IDS)
    torch.testing.assert_close(looped[1, 0, 1], unrolled[0, 3, 0], atol=1e-5, rtol=1e-5)


def test_a_patch_carries_another_prompt_and_its_gradient():
    model, other = lively("ouro"), random_ids(2, 6, seed=1)
    with inspect.record(model, (0, 1, 2)) as states:
        want = model(other).logits
    state = states[0, 1, 2].detach().requires_grad_()
    with inspect.patch(model, (0, 1, 2), state):
        got = model(IDS).logits
    assert got.equal(want)
    got.sum().backward()
    assert state.grad.any()


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ((3, 0, 0), "stages 0 to 2"),
        ((-1, 0, 0), "stages 0 to 2"),
        ((1, 2, 0), "blocks 0 to 1"),
        ((0, 0, 1), "runs once"),
        ((1, 0, -1), "loops count from 0"),
        ((1, 0), "three whole numbers"),
        ((1, 0, 1.0), "three whole numbers"),
        ((1, 0, 8), "never reached"),
    ],
)
def test_a_wrong_address_raises(address, message):
    model = looplm.build("huginn")
    with pytest.raises(LooplmError, match=message), inspect.record(model, address):
        model(IDS)
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in model.modules())


def test_each_call_must_reach_the_visit_and_keep_its_shape():
    model = looplm.build("ouro")
    with inspect.record(model, (0, 0, 3)):
        model(IDS)
        with pytest.raises(LooplmError, match="never reached"):
            model(IDS, exit_threshold=0)
    with pytest.raises(LooplmError, match="cannot become"), inspect.patch(model, (0, 0, 0), torch.zeros(128)):
        model(IDS)


def test_a_hook_sees_the_state_on_the_device_of_the_ids(monkeypatch):
    """The model stays on the CPU, and ids that claim another device stand for a caller's."""
    model, seen = lively("ouro"), []
    forward = model.forward
    monkeypatch.setattr(model, "forward", lambda input_ids: forward(IDS))
    with inspect.hook(model, (0, 0, 1), lambda state: seen.append(state.device.type) or torch.zeros(state.shape)):
        model(input_ids=IDS.to("meta"))
    assert seen == ["meta"]
