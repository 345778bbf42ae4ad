"""The reverse of tying: a block for every visit, so that engines which know no loops can run the model."""

import math
from dataclasses import replace

from torch import Tensor

from looplm.checkpoint.model import Model, checked_dtype, materialize
from looplm.checkpoint.opening import ModelLike, open_source
from looplm.checkpoint.source import ModelSource
from looplm.convert.blocks import Precision, block_reader, rearranged
from looplm.model.network import Network
from looplm.spec import ModelSpec, axes
from looplm.spec.untied import untied, visits_in_order
from looplm.util.errors import LooplmError


def unroll(model: ModelLike, loops: int | None = None, *, dtype: Precision = None) -> Model:
    """A plain model with the same output, and as many blocks as this one has visits."""
    source = open_source(model)
    return materialize(unrolled(replace(source, dtype=checked_dtype(dtype, source.dtype)), loops))


def unrolled(source: ModelSource, loops: int | None = None) -> ModelSource:
    spec, read, knowing = source.spec, block_reader(source), source.spec.conditioning
    if reason := obstacle(spec):
        raise LooplmError(f"this model cannot be unrolled: a plain stack has no place for its {reason}")
    visits = visits_in_order(spec, loops := spec.checked_loops(loops))
    plain = untied(spec, loops).replace()  # validated, which limits the blocks
    relaxed = {name.split(".", 4)[-1] for name, _ in Network(spec).named_parameters() if ".lora_a." in name}

    def in_block(index: int, part: str) -> Tensor:
        block, loop = visits[index]
        value = read(block, part)
        if loop is None:
            return value
        if isinstance(knowing, axes.ResidualScale) and part.removesuffix(".weight") in _branch_ends(spec):
            return value.float() * (knowing.strength / (spec.loops * math.sqrt(spec.shape.core)))
        if not isinstance(knowing, axes.Lora):
            return value
        own = min(loop, spec.loops - 1)
        if "norm" in part:
            return value[own]
        if (a := part.replace(".weight", ".lora_a.weight")) not in relaxed:
            return value
        ranks = slice(own * knowing.rank, (own + 1) * knowing.rank)
        left, right = read(block, a.replace("lora_a", "lora_b"))[:, ranks], read(block, a)[ranks]
        return value.float().addmm(left.float(), right.float())

    return rearranged(source, plain, in_block)


def obstacle(spec: ModelSpec) -> str | None:
    """What happens between or across loops, if anything does."""
    plain = {
        "carry": ("none",),
        "conditioning": ("none", "lora", "residual-scale"),
        "halting": ("fixed",),
        "kv": ("per-loop", "active"),
    }
    found = (f"{axis} '{kind}'" for axis, kinds in plain.items() if (kind := getattr(spec, axis).kind) not in kinds)
    return next(found, None)


def _branch_ends(spec: ModelSpec) -> tuple[str, ...]:
    return ("norms_after.0", "norms_after.1") if spec.norms.endswith("branch") else ("mixer.out", "mlp.down")
