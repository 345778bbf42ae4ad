"""What follows the loop runs again for each read of the logits, and the plan counts that."""

import pytest
from support import lively, random_ids
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from looplm import testing
from looplm.data import Batch
from looplm.plan.flops import forward_flops, training_reads
from looplm.train.methods import own_method
from looplm.train.objective import NextToken
from looplm.train.unroll import Unrolling


@pytest.mark.parametrize("halting", ["kl", "entropy"])
def test_a_rule_that_reads_logits_finishes_the_carry_at_every_loop(halting):
    model = lively("parcae", loops=3, halting={"kind": halting, "threshold": 0.05})
    testing.the_plan_counts_the_parameters_and_the_flops(model)


def test_training_a_gate_runs_the_coda_at_every_loop():
    model = lively("ouro", loops=3, shape={"core": 1, "coda": 1}).train().requires_grad_(False)
    spec = model.spec
    objective = NextToken(own_method(spec), Unrolling(spec.loops))
    length = 16

    def counted(rows):
        ids = random_ids(rows, length)
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            objective(model, (0, Batch(ids, ids, None, None)))
        return counter.get_total_flops()

    planned = length * forward_flops(spec, spec.loops, training_reads(spec, spec.loops), lambda _: length, length)
    assert counted(2) - counted(1) == planned
