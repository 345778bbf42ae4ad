"""The plain transformer that does a looped model's work, with a block of its own for each visit."""

from looplm.spec import axes
from looplm.spec.model import ModelSpec

_LOOP_AXES = ("loops", "trained_loops", "carry", "conditioning", "halting", "kv")


def is_plain(spec: ModelSpec) -> bool:
    """Whether each block runs once, with nothing of a loop about it."""
    return spec.loops == 1 and (spec.carry.kind, spec.conditioning.kind, spec.halting.kind) == ("none", "none", "fixed")


def visits_in_order(spec: ModelSpec, loops: int) -> list[tuple[int, int | None]]:
    """(stored block, loop) for each visit. Blocks outside the loop have None."""
    visits: list[tuple[int, int | None]] = []
    first = 0
    for stage in spec.stages:
        blocks = range(first, first := first + len(stage.mixers))
        passes: list[int | None] = [*range(loops)] if stage.looped else [None]
        visits += [(block, loop) for loop in passes for block in blocks]
    return visits


def untied(spec: ModelSpec, loops: int) -> ModelSpec:
    """With `loops` 1 it is the unlooped model. It is not validated, since it may have more blocks than we can run."""
    mixers = tuple(spec.mixers[block % len(spec.mixers)] for block, _ in visits_in_order(spec, loops))
    plain = {axis: ModelSpec.model_fields[axis].default for axis in _LOOP_AXES}
    shape = axes.Shape(core=len(mixers))
    return spec.model_copy(update=plain | {"shape": shape, "mixers": mixers[:1] if len(spec.mixers) == 1 else mixers})
