"""Conversions that run a model's own blocks more often."""

import math

import torch
from torch import Tensor

from looplm.checkpoint.model import Model, materialize
from looplm.checkpoint.opening import ModelLike
from looplm.convert.blocks import Precision, block_reader, check_counts, rearranged, unlooped, with_like_blocks
from looplm.util.errors import LooplmError


def upcycle(
    model: ModelLike, loops: int = 2, *, order: str = "cycle", norm: bool | None = None, dtype: Precision = None
) -> Model:
    """Nanbeige's way: the whole stack again, from its own final norm. In `sequence` order, each block again."""
    source = unlooped(model, dtype)
    if norm and order == "sequence":
        raise LooplmError("in sequence order each block has a loop of its own, so the final norm cannot follow each")
    if norm is None:
        norm = order == "cycle"
    carry = "norm" if norm else "none"
    shape = {"core": source.spec.blocks, "order": order}
    spec = source.spec.replace(shape=shape, loops=loops, trained_loops=None, carry=carry)

    def outside(name: str) -> Tensor:
        return source.read("norm.weight" if name.endswith("carry.norm.weight") else name)

    return materialize(rearranged(source, spec, block_reader(source), outside))


def retrofit(
    model: ModelLike,
    loops: int = 4,
    *,
    prelude: int | None = None,
    core: int | None = None,
    coda: int | None = None,
    dtype: Precision = None,
) -> Model:
    """Huginn's shape. The core is the blocks just before the coda; any between it and the prelude are dropped.

    The adapter starts as [0 | I], so every loop sees only the input, and with no block dropped nothing changes.
    """
    check_counts(loops=(loops, 1), prelude=(prelude, 0), core=(core, 1), coda=(coda, 0))
    source = unlooped(model, dtype)
    blocks = source.spec.blocks
    width = source.spec.width
    prelude = blocks // 4 if prelude is None else prelude
    coda = blocks // 4 if coda is None else coda
    core = core or max(1, blocks - prelude - coda)
    if prelude + core + coda > blocks:
        raise LooplmError(f"prelude {prelude}, core {core} and coda {coda} are more than the model's {blocks} blocks")
    spec = with_like_blocks(source.spec).replace(
        shape={"prelude": prelude, "core": core, "coda": coda},
        loops=loops,
        trained_loops=(1, loops),
        carry={"kind": "adapter", "state_std": math.sqrt(2 / 5 / width)},
    )
    kept = [*range(prelude), *range(blocks - coda - core, blocks)]
    read = block_reader(source)

    def outside(name: str) -> Tensor:
        if name.endswith("carry.adapter.weight"):
            return torch.cat([torch.zeros(width, width), torch.eye(width)], 1)
        return source.read(name)

    return materialize(rearranged(source, spec, lambda index, part: read(kept[index], part), outside))
