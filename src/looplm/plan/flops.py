"""The arithmetic of one token that runs every loop: matrix products only, with a multiply-add as two operations."""

from collections import Counter
from dataclasses import replace

from looplm.plan.parameters import visited
from looplm.spec import ModelSpec
from looplm.spec.axes.halting import Fixed
from looplm.spec.axes.mixers import KeysAndValues
from looplm.spec.cache import local_window, stage_loops
from looplm.spec.costs import DELTA_CHUNK, KeysSeen


def block_applications(spec: ModelSpec, loops: int | None = None) -> int:
    counts = stage_loops(spec, loops or spec.loops)
    return sum(len(stage.order) * count for stage, count in zip(spec.stages, counts, strict=True))


def decoding_flops(spec: ModelSpec, context: int, loops: int | None = None) -> int:
    """For the last token of `context`."""
    loops = loops or spec.loops
    reads = loops if spec.halting.reads_logits else 1
    return forward_flops(spec, loops, reads, lambda window: min(context, window or context))


def training_flops(spec: ModelSpec, context: int, loops: int | None = None, reads: int | None = None) -> int:
    """The mean over a sequence, forward and backward through every loop, with nothing recomputed.

    `reads` is how often logits are read: by default as the design's own objective does.
    """

    def mean_keys(window: int | None) -> float:
        if spec.in_place:
            return context
        span = min(context, window or context)
        return span - span * (span - 1) / (2 * context)

    loops = loops or spec.loops
    if spec.halting.training_free:  # training leaves it out, and so runs the coda once
        spec = spec.model_copy(update={"halting": Fixed()})
    return 3 * forward_flops(spec, loops, reads or training_reads(spec, loops), mean_keys, min(context, DELTA_CHUNK))


def training_reads(spec: ModelSpec, loops: int) -> int:
    """How often training reads logits: a gate that weighs the loops' losses needs each loop's."""
    return loops if spec.halting.predicts_at_every_loop else 1


def forward_flops(spec: ModelSpec, loops: int, reads: int, keys: KeysSeen, chunk: int = 0) -> int:
    """`chunk` is the positions that the delta rule takes at once, or 0 for its recurrence."""
    products: float = visited(spec, loops, reads).multiplied
    for stage, passes in zip(spec.stages, stage_loops(spec, loops, reads), strict=True):
        for block, visits in Counter(stage.visits).items():
            kept = block.mixer.cache()
            products += passes * visits * kept.products(keys, chunk)
            if stage.kv.local_window and isinstance(kept, KeysAndValues):
                local = replace(kept, window=local_window(kept.window, stage.kv.local_window))
                products += (passes - 1) * visits * local.products(keys, chunk)
    return round(2 * products)
