"""What the conversions share: finding a block's parameters under another arrangement of the blocks."""

import re
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from looplm.checkpoint.families.common import block_names
from looplm.checkpoint.model import checked_dtype
from looplm.checkpoint.opening import ModelLike, open_source
from looplm.checkpoint.source import ModelSource
from looplm.spec import ModelSpec
from looplm.spec.untied import is_plain
from looplm.util.errors import LooplmError

type Precision = torch.dtype | str | None


def unlooped(model: ModelLike, dtype: Precision) -> ModelSource:
    """A plain stack of blocks, to be stored in `dtype`."""
    source = open_source(model)
    if not is_plain(source.spec):
        raise LooplmError("this model is looped already; converting starts from a plain one, such as Llama or Qwen3")
    if source.spec.pooled_blocks:
        raise LooplmError("this model's residuals are pooled, so its blocks cannot be rearranged")
    return replace(source, dtype=checked_dtype(dtype, source.dtype))


def with_like_blocks(spec: ModelSpec) -> ModelSpec:
    """The same design, said once for all blocks, so that blocks may be dropped or folded together."""
    block, *others = set(spec.block_specs)
    if others:
        raise LooplmError("this model's blocks differ, as by their mixers; this method needs blocks that are all alike")
    return spec.replace(mixers=[block.mixer], mlp=block.mlp, norms=block.norms, positions=block.positions, overrides=())


def block_reader(source: ModelSource) -> Callable[[int, str], Tensor]:
    """Reads by a block's place among the stored blocks, and the parameter's name within it."""
    names = block_names(source.spec)
    return lambda index, part: source.read(f"{names[index]}.{part}")


def rearranged(
    source: ModelSource,
    spec: ModelSpec,
    in_block: Callable[[int, str], Tensor],
    outside: Callable[[str], Tensor] | None = None,
) -> ModelSource:
    """`in_block` gives the blocks' parameters, as `block_reader` does. The rest are by default the source's."""
    places = {name: index for index, name in enumerate(block_names(spec))}

    def read(name: str) -> Tensor:
        found = re.fullmatch(r"(stages\.\d+\.blocks\.\d+)\.(.+)", name)
        if found:
            return in_block(places[found[1]], found[2])
        return (outside or source.read)(name)

    return replace(source, spec=spec, read=read, origin=None)


def check_counts(**counts: tuple[int | None, int]) -> None:
    """Each is (a value or None, the least that it may be)."""
    for name, (value, least) in counts.items():
        if value is not None and (isinstance(value, bool) or not isinstance(value, int) or value < least):
            raise LooplmError(f"{name} must be a whole number from {least} up, not {value!r:.40}")
