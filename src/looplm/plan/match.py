"""The Loopie Recipe: the looped model that trains as fast as an unlooped one.

Halve the blocks and run each twice. That frees memory, which buys a larger micro-batch, which buys speed. Then grow
the width and the depth until a step takes as long as the reference's.
"""

import functools
import math
from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from looplm.plan.flops import training_flops
from looplm.plan.parameters import body, parameters, visited
from looplm.plan.report import Job
from looplm.plan.training import activation_bytes, training_bytes
from looplm.spec import ModelSpec
from looplm.spec.untied import is_plain
from looplm.util.errors import LooplmError

LOOPS = 2
MAX_BATCH = 1 << 16
_EQUAL_WITHIN = 0.03
_FLOPS_PER_BYTE = 12  # the arithmetic that a CPU does in the time that it moves one byte
_MUON_FLOPS = 22  # for each weight and each row of its matrix's shorter side
_GRADIENT_BYTES = 12  # adding to a float32 gradient reads two numbers and writes one
_MOST_TRIES = 3

type Timer = Callable[[ModelSpec, int], float]  # (spec, micro-batch) -> seconds of one step


@dataclass(frozen=True)
class Candidate:
    """All but the first two and the parameters are relative to the reference."""

    spec: ModelSpec
    micro_batch: int
    parameters: int
    compute: float  # the recipe's own measure: blocks * loops * width²
    activation_memory: float  # likewise: blocks * width, the inputs that recomputation keeps
    flops: float
    memory: float  # of the whole step, at its micro-batch
    step_time: float
    fits: bool


@dataclass(frozen=True)
class Match:
    reference: Candidate
    candidates: list[Candidate]
    best: Candidate


def match(
    reference: ModelSpec, job: Job, batch: int, shapes: Iterable[tuple[int, int]] = (), timer: Timer | None = None
) -> Match:
    """`batch` is the sequences of a step, and `shapes` more (width, blocks) to try. Without a timer it estimates.

    The reference runs at the job's micro-batch, and a candidate may use as much memory as that takes.
    """
    if reference.blocks < LOOPS or not is_plain(reference):
        raise LooplmError(f"--match starts from an unlooped model of {LOOPS} blocks or more, such as vanilla")
    if reference.overrides:
        raise LooplmError("--match changes the number of blocks, so it cannot keep `overrides`, which names them")
    if not 1 <= batch <= MAX_BATCH or batch % job.micro_batch:
        raise LooplmError(f"batch must be a multiple of the micro-batch of {job.micro_batch}, up to {MAX_BATCH}")
    search = _Search(_resized(reference, reference.width, reference.blocks, 1), job, batch, timer)
    unit = max(16, 1 << int(math.log2(max(1, reference.width // 16))))
    widths = [width for width in range(reference.width - unit, reference.width + 5 * unit, unit) if width >= unit]
    seed = reference.blocks / LOOPS / reference.width  # blocks for each channel, once halved
    grown = [(width, round(seed * width) or 1) for width in widths if width >= reference.width]
    tried = {*shapes, *grown, *((width, search.equal_depth(width)) for width in widths)}
    candidates = [search.candidate(*shape) for shape in sorted(tried)]

    def distance(candidate: Candidate) -> tuple[bool, float, float]:
        """Of those that take equal time, the one whose proportions are nearest the halved model's."""
        stretch = abs(math.log(candidate.spec.blocks / candidate.spec.width / seed))
        return not candidate.fits, max(abs(math.log(candidate.step_time)), _EQUAL_WITHIN), stretch

    return Match(search.compared(search.reference, job.micro_batch), candidates, min(candidates, key=distance))


class _Search:
    def __init__(self, reference: ModelSpec, job: Job, batch: int, timer: Timer | None) -> None:
        self.reference = reference
        self.job = job
        self.batch = batch
        self.time = functools.cache(timer or self.estimate)
        self.sizes = [size for size in range(1, batch + 1) if batch % size == 0]
        self.budget = self.memory(reference, job.micro_batch)
        self.target = self.time(reference, job.micro_batch)

    def memory(self, spec: ModelSpec, micro_batch: int) -> int:
        return training_bytes(spec, micro_batch, self.job.context, **self.job.step)

    def estimate(self, spec: ModelSpec, micro_batch: int) -> float:
        """In FLOPs: the arithmetic, and the traffic of activations and of the weights, which each micro-batch reads."""
        job = self.job
        passes = 4 if job.recompute else 3
        arithmetic = self.batch * job.context * training_flops(spec, job.context) * passes / 3
        activations = activation_bytes(spec, self.batch, job.context, number_bytes=job.number_bytes) * passes
        met = visited(spec, spec.loops, 1)
        stored = body(spec)
        weights = self.batch / micro_batch * (met.multiplied + met.idle) * (passes * job.number_bytes + _GRADIENT_BYTES)
        muon = (stored.matrices + stored.idle) * _MUON_FLOPS * min(spec.width, 2 * spec.mlp.width)
        return arithmetic + muon + _FLOPS_PER_BYTE * (activations + weights)

    def sized(self, width: int, blocks: int) -> tuple[ModelSpec, int]:
        """With the largest micro-batch that fits."""
        spec = _resized(self.reference, width, blocks, LOOPS)
        fitting = bisect_left(self.sizes, self.budget + 1, key=lambda size: self.memory(spec, size))
        return spec, self.sizes[max(0, fitting - 1)]

    def equal_depth(self, width: int) -> int:
        """Each timing corrects the estimates near it, until they point to the depth that was just timed."""
        estimate = functools.cache(lambda blocks: self.estimate(*self.sized(width, blocks)))
        depths = range(1, self.reference.blocks + 1)
        blocks = 0
        goal = self.estimate(self.reference, self.job.micro_batch)
        for _ in range(_MOST_TRIES):
            above = bisect_left(depths, goal, key=estimate)
            nearest = min(depths[max(0, above - 1) : above + 1], key=lambda depth: abs(estimate(depth) - goal))
            if nearest == blocks:
                break
            blocks = nearest
            goal = estimate(blocks) * self.target / self.time(*self.sized(width, blocks))
        return blocks

    def candidate(self, width: int, blocks: int) -> Candidate:
        return self.compared(*self.sized(width, blocks))

    def compared(self, spec: ModelSpec, micro_batch: int) -> Candidate:
        reference = self.reference
        context = self.job.context
        memory = self.memory(spec, micro_batch)
        activations = spec.blocks * spec.width / (reference.blocks * reference.width)
        return Candidate(
            spec=spec,
            micro_batch=micro_batch,
            parameters=parameters(spec).total,
            compute=activations * spec.loops * spec.width / reference.width,
            activation_memory=activations,
            flops=training_flops(spec, context) / training_flops(reference, context),
            memory=memory / self.budget,
            step_time=self.time(spec, micro_batch) / self.target,
            fits=memory <= self.budget,
        )


def _resized(spec: ModelSpec, width: int, blocks: int, loops: int) -> ModelSpec:
    """Heads and the MLP grow with the width. In sequence order a block and its loop are one unit of recomputation."""
    ratio = width / spec.width
    return spec.replace(
        width=width,
        shape={"core": blocks, "order": "sequence"},
        mixers=[mixer.widened(ratio) for mixer in spec.mixers[:blocks]],
        mlp=spec.mlp.widened(ratio),
        loops=loops,
        trained_loops=None,
    )
