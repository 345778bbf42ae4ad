"""Choices that differ from block to block, and loops within the loop."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from stepwise import stepwise
from support import logprob_table, random_ids, with_costs

import looplm
from looplm import plan, testing
from looplm.plan.text import design_file
from looplm.plan.training import activation_bytes
from looplm.spec import design
from looplm.spec.untied import unlooped, untied, visits_in_order

IDS = random_ids(2, 10)
BIASED = {"kind": "attention", "heads": 2, "kv_heads": 1, "head_dim": 32, "qkv_bias": True, "out_bias": True}
OVERRIDES = [
    {"blocks": [0, 2], "mlp": {"kind": "gelu", "width": 40, "bias": True}, "norms": "after-sum", "mixer": BIASED},
    {"blocks": [1], "mlp": {"kind": "experts", "width": 16, "count": 4, "top_k": 2}, "positions": "none"},
    {"blocks": [2], "positions": {"kind": "rope", "theta": 50, "scaling": {"kind": "linear", "factor": 2}}},
    {"blocks": [3], "mixer": {"kind": "deltanet", "heads": 2, "head_dim": 16}},
]
NESTED = {
    "prelude": 1,
    "core": 3,
    "inner": [{"blocks": 2, "loops": 2, "inner": [{"start": 1, "blocks": 1, "loops": 2}]}],
}


def test_a_nested_model_equals_the_plain_one_with_a_block_for_each_visit():
    model = testing.lively("vanilla", size=1, loops=2, shape=NESTED, overrides=OVERRIDES)
    order = [block for block, _ in visits_in_order(model.spec, 2)]
    assert order == [0] + 2 * [1, 2, 2, 1, 2, 2, 3]
    plain = looplm.build(untied(model.spec, 2).replace())
    stored = [block for stage in model.stages for block in stage.blocks]
    for block, source in zip(plain.stages[0].blocks, order, strict=True):
        block.load_state_dict(stored[source].state_dict())
    plain.load_state_dict(
        {key: value for key, value in model.state_dict().items() if "blocks" not in key}, strict=False
    )
    assert plain(IDS).logits.equal(model(IDS).logits)
    assert plan.kv_bytes_per_token(model.spec) == plan.kv_bytes_per_token(plain.spec)
    assert plan.block_applications(model.spec) == len(order)
    assert plan.parameters(unlooped(model.spec)) == plan.parameters(model.spec)


def test_blocks_with_one_head_size_turn_by_their_own_rope():
    """With the second block silenced, the first's base counts and the second's does not; and the other way round."""

    def logits(thetas, silent):
        overrides = [{"blocks": [n], "positions": {"kind": "rope", "theta": theta}} for n, theta in enumerate(thetas)]
        model = looplm.build("vanilla", overrides=overrides).requires_grad_(False)
        model.stages[0].blocks[silent].mixer.out.weight.zero_()
        return model(IDS).logits

    for silent in (0, 1):
        heard = (10, 5000)[1 - silent]
        assert logits((10, 5000), silent).equal(logits((heard, heard), silent))
        assert not logits((10, 5000), silent).equal(logits((77, 77), silent))


@pytest.mark.parametrize(
    "changes",
    [
        {"halting": {"kind": "gate", "threshold": 0.7}, "conditioning": "lora"},
        {"halting": "fixed", "kv": {"kind": "shared-window", "window": 4}},
        {"halting": {"kind": "kl", "threshold": 0.05}, "kv": "last-loop"},
    ],
    ids=["gate", "window", "last-loop"],
)
def test_the_identities_hold(changes):
    shape = NESTED | {"coda": 1, "inner": [NESTED["inner"][0] | {"carry": "gated"}]}
    spec = design("ouro", size=1, loops=3, shape=shape, overrides=OVERRIDES, **changes)
    model = testing.lively(spec)
    for identity in testing.MODULE_IDENTITIES:
        identity(model)
    for identity in testing.ENGINE_IDENTITIES:
        identity(model, lambda *given, **options: with_costs(looplm.LLM(*given, **options)))
    prompt = IDS[0].tolist()
    (result,) = looplm.LLM(model).generate([prompt], max_tokens=6, logprobs=256, seed=0, ignore_eos=True)
    logits, _ = stepwise(model, prompt + result.token_ids[:-1], len(prompt))
    torch.testing.assert_close(logprob_table(result.logprobs), logits[9:].log_softmax(-1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("inject_input", [False, True])
@pytest.mark.parametrize("once_more", [False, True])
def test_a_slow_and_a_fast_state(inject_input, once_more):
    """Twice: {twice: fast = N L(fast + slow + input)}; slow = N H(slow + fast). With `once_more`, H is L."""
    shape = {"core": 2 - once_more, "inner": [{"blocks": 1, "loops": 2, "carry": "fast", "once_more": once_more}]}
    carry = {"kind": "slow", "inject_input": inject_input}
    model = testing.lively("vanilla", size=1, loops=2, shape=shape, carry=carry, plain_norms=True)
    stage = model.stages[0]
    visits = []
    for block in stage.blocks:
        block.register_forward_hook(lambda block, given, output: visits.append((block, given[0], output)))
    logits = model(IDS).logits

    def through(block, x):
        visited, given, output = visits.pop(0)
        assert visited is block
        torch.testing.assert_close(given, x)
        return F.rms_norm(output, [64], eps=1e-6)

    embedded = model.embedding[IDS]
    slow = stage.carry.slow_start.expand_as(embedded) if inject_input else embedded
    fast = stage.carry.fast_start
    for _ in range(2):
        for _ in range(2):
            fast = through(stage.blocks[0], fast + slow + inject_input * embedded)
        slow = through(stage.blocks[-1], slow + fast)
    torch.testing.assert_close(logits, slow @ model.head.weight.T)
    assert not visits and not [name for name, _ in model.named_parameters() if "norm" in name]
    fresh = testing.lively(model.spec)
    testing.the_plan_counts_the_parameters_and_the_flops(fresh)
    testing.the_engine_equals_the_forward_pass(fresh)


def test_gradients_pass_through_only_the_last_inner_loops_if_asked():
    def built(**truncation):
        shape = {"core": 2, "inner": [{"blocks": 1, "loops": 3, "carry": "fast"} | truncation]}
        return looplm.build("vanilla", size=1, loops=2, shape=shape, carry="slow")

    model = built(backprop_loops=1)
    tracked = []
    model.stages[0].blocks[0].register_forward_hook(lambda _, __, output: tracked.append(output.requires_grad))
    assert model(IDS).logits.equal(built()(IDS).logits)
    assert tracked == [False, False, True] * 2
    assert activation_bytes(model.spec, 1, 64) == activation_bytes(built(loops=1).spec, 1, 64)


@given(
    start=st.integers(0, 2),
    loops=st.integers(2, 4),
    carry=st.sampled_from(["none", "norm", "input", "gated"]),
    overrides=st.lists(st.sampled_from(OVERRIDES), max_size=3),
    conditioning=st.sampled_from(["none", "lora", "modulation"]),
)
def test_any_such_design_is_counted_and_survives_its_file(tmp_path_factory, start, loops, carry, **changes):
    inner = [{"start": start, "blocks": 2, "loops": loops, "carry": carry}]
    spec = design("nanbeige", size=1, shape={"core": 4, "inner": inner}, **changes)
    assert plan.parameters(spec).total == sum(value.numel() for value in looplm.Model(spec).parameters())
    file = tmp_path_factory.mktemp("design") / "a.toml"
    file.write_text(design_file(spec, {}))
    assert design(file) == spec.replace(trained_loops=(2, 2))


def test_settings_that_a_design_does_not_use_stay_out_of_its_file():
    written = design("huginn").model_dump(mode="json")
    assert "overrides" not in written and "inner" not in written["shape"]
    assert set(written["mlp"]) == {"kind", "width"}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"overrides": [{"blocks": [2], "norms": "before"}]}, "the blocks are 0 to 1"),
        ({"overrides": [{"blocks": [0], "positions": "learned"}]}, "for all blocks"),
        ({"overrides": [{"blocks": [0], "mixer": BIASED | {"heads": 3, "kv_heads": 2}}]}, "cannot share"),
        ({"positions": {"kind": "rope", "scaling": {"kind": "per-pair", "multipliers": [1]}}}, "for 16 pairs"),
        ({"shape": {"core": 2, "inner": [{"start": 1, "blocks": 2, "loops": 2}]}}, "out of place"),
        ({"shape": {"core": 2, "inner": [{"blocks": 2, "loops": 2}] * 2}}, "out of place"),
        ({"shape": {"core": 2, "inner": [{"blocks": 1, "loops": 2, "carry": "adapter"}]}}, "outer loop alone"),
        ({"shape": {"core": 2, "inner": [{"blocks": 1, "loops": 2, "carry": "fast"}]}}, "under carry 'slow'"),
        ({"carry": "fast"}, "for an inner loop"),
        ({"carry": "slow"}, "needs an inner loop"),
        ({"shape": {"core": 2, "order": "sequence", "inner": [{"blocks": 1, "loops": 2}]}}, "sequence order"),
        ({"shape": {"core": 9, "inner": [{"blocks": 9, "loops": 256}]}}, "more than 1024 visits"),
    ],
)
def test_refusal_gives_the_reason(changes, reason):
    with pytest.raises(looplm.LooplmError, match=reason):
        design("vanilla", **changes)
