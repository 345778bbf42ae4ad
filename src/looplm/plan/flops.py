"""The arithmetic of one token that runs every loop: matrix products only, with a multiply-add as two operations."""

from collections import Counter
from collections.abc import Callable

from looplm.plan.parameters import Count, around_loop, each_loop
from looplm.spec import ModelSpec, axes
from looplm.spec.cache import local_window, stage_loops

DELTA_CHUNK = 64  # positions that DeltaNet takes at once in training


def block_applications(spec: ModelSpec, loops: int | None = None) -> int:
    counts = stage_loops(spec, loops or spec.loops)
    return sum(len(stage.mixers) * count for stage, count in zip(spec.stages, counts, strict=True))


def decoding_flops(spec: ModelSpec, context: int, loops: int | None = None) -> int:
    """For the last token of `context`."""
    loops = loops or spec.loops
    return forward_flops(spec, loops, _reads(spec, loops), lambda window: min(context, window or context))


def training_flops(spec: ModelSpec, context: int, loops: int | None = None) -> int:
    """The mean over a sequence, forward and backward through every loop, with nothing recomputed."""

    def mean_keys(window: int | None) -> float:
        span = min(context, window or context)
        return span - span * (span - 1) / (2 * context)

    loops = loops or spec.loops
    return 3 * forward_flops(spec, loops, training_reads(spec, loops), mean_keys, min(context, DELTA_CHUNK))


def training_reads(spec: ModelSpec, loops: int) -> int:
    """How often training reads logits: a gate that weighs the loops' losses needs each loop's."""
    return loops if spec.halting.kind in ("gate", "ponder") else _reads(spec, loops)


def visited(spec: ModelSpec, loops: int, reads: int) -> Count:
    """The parameters that a token meets, each as often as it meets them."""
    count = Count(matrices=reads * spec.vocab_size * spec.width)
    for stage, passes in zip(spec.stages, stage_loops(spec, loops), strict=True):
        count += each_loop(spec, stage) * passes + around_loop(spec, stage)
    return count


def forward_flops(spec: ModelSpec, loops: int, reads: int, keys: Callable[[int | None], float], chunk: int = 0) -> int:
    """`keys` gives the number that a token attends to, from the window. `chunk` is 0 for DeltaNet's recurrence."""
    products: float = visited(spec, loops, reads).multiplied
    for stage, passes in zip(spec.stages, stage_loops(spec, loops), strict=True):
        for mixer, blocks in Counter(stage.mixers).items():
            inner = blocks * mixer.heads * mixer.head_dim
            if isinstance(mixer, axes.DeltaNet):
                products += passes * 3 * inner * (mixer.head_dim + chunk)
                continue
            products += passes * 2 * inner * keys(mixer.window)
            if isinstance(stage.kv, axes.SharedWindowKv):
                products += (passes - 1) * 2 * inner * keys(local_window(mixer, stage.kv))
    return round(2 * products)


def _reads(spec: ModelSpec, loops: int) -> int:
    return loops if spec.halting.reads_logits else 1
