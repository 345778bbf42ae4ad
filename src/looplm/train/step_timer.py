"""Times the trainer's own step on a random model, for `plan --match --measure`."""

from collections.abc import Callable
from time import perf_counter

import torch

from looplm.checkpoint.model import build
from looplm.data import Batch
from looplm.ops.devices import pick_device
from looplm.plan import training_bytes
from looplm.plan.report import Job
from looplm.spec import ModelSpec
from looplm.train.allocator import keeping_freed_memory
from looplm.train.fitting import compute_dtype
from looplm.train.learner import Learner
from looplm.train.methods import own_method
from looplm.train.objective import NextToken
from looplm.train.ranks import Ranks
from looplm.train.settings import RunSettings
from looplm.train.unroll import Unrolling
from looplm.util.errors import LooplmError
from looplm.util.machine import in_words

_TIMED_STEPS = 3


def _ranks() -> Ranks:
    return Ranks(device=pick_device("auto"))


def default_dtype() -> str:
    return str(compute_dtype(RunSettings(), _ranks())).removeprefix("torch.")


def random_step(spec: ModelSpec, job: Job, batch: int, micro_batch: int) -> Callable[[], object]:
    """One whole update, on random tokens."""
    ranks = _ranks()
    dtype = torch.float32 if job.number_bytes == 4 else torch.bfloat16
    model = build(spec)
    learner = Learner(model, ranks, dtype=dtype)
    # Where a random model's tokens leave says nothing of a trained one's, so all of them run, as the plan counts them.
    objective = NextToken(own_method(spec), Unrolling(spec.loops, job.backprop_loops, job.recompute, skip=False))
    ids = torch.randint(spec.vocab_size, (batch, job.context + 1), generator=torch.Generator().manual_seed(0))
    parts = enumerate(ids.to(ranks.device).split(micro_batch))
    batches = [(index * micro_batch, Batch(part[:, :-1], part[:, 1:], None, None)) for index, part in parts]
    return lambda: learner.step(objective, batches, 1e-4)


def step_seconds(spec: ModelSpec, micro_batch: int, job: Job, batch: int) -> float:
    """The fastest of a few steps, after one to warm up: other work on the machine can only add time."""
    needed = training_bytes(spec, micro_batch, job.context, **job.step)
    free = _ranks().free_memory()
    if needed > free:
        shortage = f"needs {in_words(needed)} of memory, and {in_words(free)} is free"
        raise LooplmError(f"timing width {spec.width} with {spec.blocks} blocks {shortage}; leave out --measure")
    seconds = []
    with keeping_freed_memory():
        step = random_step(spec, job, batch, micro_batch)
        for _ in range(1 + _TIMED_STEPS):
            began = perf_counter()
            step()
            torch.get_device_module(_ranks().device).synchronize()
            seconds.append(perf_counter() - began)
    return min(seconds[1:])
