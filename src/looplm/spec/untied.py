"""The plain transformers that stand beside a looped model: with each block run once, or a block for each visit."""

from collections import defaultdict

from looplm.spec.axes import Shape
from looplm.spec.model import ModelSpec, Override

_LOOP_AXES = ("loops", "trained_loops", "carry", "conditioning", "halting", "kv")


def is_plain(spec: ModelSpec) -> bool:
    """Whether each block runs once, with nothing of a loop about it."""
    once = spec.loops == 1 and not spec.shape.inner
    return once and spec.carry.is_identity and spec.conditioning.is_identity and not spec.halting.can_exit


def visits_in_order(spec: ModelSpec, loops: int) -> list[tuple[int, int | None]]:
    """(stored block, loop) for each visit. Blocks outside the loop have None."""
    visits: list[tuple[int, int | None]] = []
    first = 0
    for stage in spec.stages:
        passes: list[int | None] = [*range(loops)] if stage.looped else [None]
        visits += [(first + block, loop) for loop in passes for block in stage.order]
        first += len(stage.blocks)
    return visits


def unlooped(spec: ModelSpec) -> ModelSpec:
    return _plain(spec, list(range(spec.blocks)))


def untied(spec: ModelSpec, loops: int) -> ModelSpec:
    return _plain(spec, [block for block, _ in visits_in_order(spec, loops)])


def _plain(spec: ModelSpec, sources: list[int]) -> ModelSpec:
    """With a copy of each block of `sources`. It is not validated, since it may have more blocks than we can run."""
    mixers = tuple(spec.mixers[block % len(spec.mixers)] for block in sources)
    copies = defaultdict(list)
    for copy, block in enumerate(sources):
        copies[block].append(copy)
    overrides: list[Override] = [
        override.replace(blocks=sorted(copy for block in override.blocks for copy in copies[block]))
        for override in spec.overrides
    ]
    changes = {axis: ModelSpec.model_fields[axis].default for axis in _LOOP_AXES}
    changes["shape"] = Shape(core=len(sources))
    changes["mixers"] = spec.mixers if len(spec.mixers) == 1 else mixers
    changes["overrides"] = tuple(overrides)
    return spec.model_copy(update=changes)
