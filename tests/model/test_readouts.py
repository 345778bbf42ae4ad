"""Several depths from one pass. That each equals a run of its own depth is among the identities."""

import pytest
from support import random_ids

import looplm

IDS = random_ids(1, 6)


def test_the_pass_goes_on_only_as_asked_and_runs_the_coda_only_when_read():
    model = looplm.build("huginn", size=1)
    seen = []
    for name, stage in zip("PLC", model.stages, strict=True):
        stage.register_forward_hook(lambda *_, name=name: seen.append(name))
    readouts = model.readouts(IDS, [5, 2, 3])
    next(readouts).logits()
    assert "".join(seen) == "PLLC"
    assert [readout.depth for readout in readouts] == [3, 5]
    assert "".join(seen) == "PLLCLLL"


def test_depths_after_every_token_has_left_repeat_the_last():
    model = looplm.build("ouro", size=1)
    first, last = model.readouts(IDS, [1, 4], exit_threshold=0)
    assert last.logits().equal(first.logits())
    assert last.loops.unique().tolist() == [1]


@pytest.mark.parametrize("depths", [[], [0], [2.5], [257]])
def test_a_bad_depth_is_refused(depths):
    with pytest.raises(looplm.LooplmError, match="depths must be"):
        next(looplm.build("ouro", size=1).readouts(IDS, depths))
