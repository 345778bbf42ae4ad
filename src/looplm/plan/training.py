"""The memory of a training step."""

from looplm.plan.flops import block_applications
from looplm.plan.parameters import parameters
from looplm.spec import ModelSpec


def activation_bytes(
    spec: ModelSpec,
    rows: int,
    context: int,
    loops: int | None = None,
    *,
    number_bytes: int = 4,
    recompute: bool = False,
    backprop_loops: int | None = None,
) -> int:
    loops = loops or spec.loops
    kept = 1 if recompute else min(loops, backprop_loops or loops)
    return rows * context * number_bytes * block_applications(spec, kept) * (12 * spec.width + 4 * spec.mlp.width)


def training_bytes(
    spec: ModelSpec,
    rows: int,
    context: int,
    loops: int | None = None,
    *,
    number_bytes: int = 4,
    recompute: bool = False,
    backprop_loops: int | None = None,
    trainable: int | None = None,
    shards: int = 1,
) -> int:
    total = parameters(spec).total
    held = (4 * total + 12 * (total if trainable is None else trainable)) // shards
    options = {"number_bytes": number_bytes, "recompute": recompute, "backprop_loops": backprop_loops}
    return held + activation_bytes(spec, rows, context, loops, **options)  # type: ignore[arg-type]
