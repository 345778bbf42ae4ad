"""The reverse of tying: a block for every visit, so that engines which know no loops can run the model."""

from dataclasses import replace

from torch import Tensor

from looplm.checkpoint.model import Model, checked_dtype, materialize
from looplm.checkpoint.opening import ModelLike, open_source
from looplm.checkpoint.source import ModelSource
from looplm.convert.blocks import Precision, block_reader, rearranged
from looplm.model.block import Block
from looplm.model.layers import Norm, RelaxedLinear
from looplm.model.network import Network
from looplm.spec import ModelSpec, axes
from looplm.spec.axes.shape import inner_loops
from looplm.spec.untied import untied, visits_in_order
from looplm.util.errors import LooplmError


def unroll(model: ModelLike, loops: int | None = None, *, dtype: Precision = None) -> Model:
    """A plain model with the same output, and as many blocks as this one has visits."""
    source = open_source(model)
    return materialize(unrolled(replace(source, dtype=checked_dtype(dtype, source.dtype)), loops))


def unrolled(source: ModelSource, loops: int | None = None) -> ModelSource:
    """What a loop's conditioning does to a block is merged into that visit's weights."""
    spec = source.spec
    reason = obstacle(spec)
    if reason:
        raise LooplmError(f"this model cannot be unrolled: a plain stack has no place for its {reason}")
    loops = spec.checked_loops(loops)
    visits = visits_in_order(spec, loops)
    plain = untied(spec, loops).replace()  # validated, which limits the blocks
    blocks = [module for module in Network(spec).modules() if isinstance(module, Block)]
    read = block_reader(source)
    scale = spec.conditioning.branch_scale(spec)
    rank = spec.conditioning.lora_rank

    def in_block(index: int, part: str) -> Tensor:
        block, loop = visits[index]
        value = read(block, part)
        if loop is None:
            return value
        owner, _, attribute = part.rpartition(".")
        if scale is not None:
            return value.float() * scale if part in _branch_ends(blocks[block]) else value
        module = blocks[block].get_submodule(owner)
        own_loop = min(loop, spec.loops - 1)  # later loops reuse the last one's part
        if (rank and isinstance(module, Norm)) or (isinstance(module, RelaxedLinear) and attribute == "bias"):
            return value[own_loop]
        if isinstance(module, RelaxedLinear) and attribute == "weight":
            ranks = slice(own_loop * rank, (own_loop + 1) * rank)
            left = read(block, f"{owner}.lora_b.weight")[:, ranks]
            right = read(block, f"{owner}.lora_a.weight")[ranks]
            return value.float().addmm(left.float(), right.float())
        return value

    return rearranged(source, plain, in_block)


def obstacle(spec: ModelSpec) -> str | None:
    """What happens between or across loops, if anything does."""
    if spec.pooled_blocks:
        return "pooled residuals"
    for loop, _ in inner_loops(spec.shape.inner):
        if not loop.carry.is_identity:
            return f"inner loop's carry '{loop.carry.kind}'"
    fits = {
        "carry": spec.carry.is_identity,
        "conditioning": spec.conditioning.is_identity or type(spec.conditioning) in (axes.Lora, axes.ResidualScale),
        "halting": not spec.halting.can_exit,
        "kv": not (spec.kv.shared or spec.kv.is_engine_only),
    }
    return next((f"{axis} '{getattr(spec, axis).kind}'" for axis in fits if not fits[axis]), None)


def _branch_ends(block: Block) -> set[str]:
    """The parameters that, scaled together, scale what the block adds to the state."""
    if not block.norms_branch and not block.steps and not (block.mixer.output_weights() and block.mlp.output_weights()):
        raise LooplmError("this model cannot be unrolled: a mixer or an MLP names no output weights to scale")
    ends = {id(parameter) for parameter in block.branch_ends()}
    weights = {name for name, parameter in block.named_parameters() if id(parameter) in ends}
    return weights | {name.removesuffix("weight") + "bias" for name in weights}
