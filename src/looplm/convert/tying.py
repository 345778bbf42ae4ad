"""Relaxed recursive transformers: blocks share their mean, and each loop keeps a low-rank part of what it lost."""

import functools

import torch
from torch import Tensor

from looplm.checkpoint.families.common import block_names
from looplm.checkpoint.model import Model, materialize
from looplm.checkpoint.opening import ModelLike
from looplm.checkpoint.source import parameter_shapes
from looplm.convert.blocks import Precision, block_reader, check_counts, rearranged, unlooped, with_like_blocks
from looplm.spec import ModelSpec, axes
from looplm.util.errors import LooplmError

_POWER_STEPS = 4


def tie(
    model: ModelLike,
    loops: int = 2,
    *,
    prelude: int | None = None,
    coda: int | None = None,
    rank: int | None = None,
    dtype: Precision = None,
) -> Model:
    """Fold the middle blocks into one core that runs `loops` times, so the depth stays and the parameters shrink.

    `rank` is by default an eighth of the width. At the width it loses nothing, and at 0 there is no LoRA.
    """
    check_counts(loops=(loops, 2), prelude=(prelude, 0), coda=(coda, 0), rank=(rank, 0))
    source = unlooped(model, dtype)
    if rank is None:
        rank = max(1, source.spec.width // 8)
    spec = _tied_spec(with_like_blocks(source.spec), loops, prelude, coda, rank)
    read = block_reader(source)
    first = spec.shape.prelude
    core = spec.shape.core
    shapes = parameter_shapes(spec)
    names = block_names(spec)

    @functools.lru_cache(maxsize=1)  # a matrix and its two factors are read in a row
    def tied(index: int, part: str) -> tuple[Tensor, list[Tensor]]:
        originals = [read(index + loop * core, part) for loop in range(loops)]
        mean = functools.reduce(torch.add, (original.float() for original in originals)) / loops
        return mean.to(source.dtype), originals

    @functools.lru_cache(maxsize=1)
    def factors(index: int, matrix: str) -> dict[str, Tensor]:
        mean, originals = tied(index, f"{matrix}.weight")
        lefts, rights = zip(*(low_rank(original.float() - mean, rank) for original in originals), strict=True)
        return {"a.weight": torch.cat(rights), "b.weight": torch.cat(lefts, 1)}

    def in_block(index: int, part: str) -> Tensor:
        if index < first:
            return read(index, part)
        if index >= first + core:
            return read(index + (loops - 1) * core, part)
        matrix, is_factor, factor = part.partition(".lora_")
        if is_factor:
            return factors(index, matrix)[factor]
        mean, originals = tied(index, part)
        # With a LoRA, each loop has its own norms and biases.
        is_shared = shapes[f"{names[index]}.{part}"] == mean.shape
        return mean if is_shared else torch.stack(originals)

    return materialize(rearranged(source, spec, in_block))


def _tied_spec(spec: ModelSpec, loops: int, prelude: int | None, coda: int | None, rank: int) -> ModelSpec:
    if isinstance(spec.mlp, axes.Experts):
        raise LooplmError("experts cannot be tied: those of different blocks do not correspond; upcycle or retrofit")
    if rank > spec.width:
        raise LooplmError(f"rank {rank} is more than the width of {spec.width}, which already loses nothing")
    shape = _tied_shape(spec.blocks, loops, prelude, coda)
    conditioning = {"kind": "lora", "rank": rank} if rank else "none"
    return spec.replace(shape=shape, loops=loops, trained_loops=None, conditioning=conditioning)


def _tied_shape(blocks: int, loops: int, prelude: int | None, coda: int | None) -> dict[str, int]:
    """Blocks that do not divide into the loops go to whichever ends were left open."""
    # The first and last blocks differ most from the rest, so by default they stay their own.
    usual = 1 if blocks >= loops + 2 else 0
    before = usual if prelude is None else prelude
    after = usual if coda is None else coda
    between = max(0, blocks - before - after)
    core, spare = divmod(between, loops)
    if core < 1 or (spare and prelude is not None and coda is not None):
        middle = f"the {between} blocks between a prelude of {before} and a coda of {after}"
        raise LooplmError(f"{middle} do not divide into {loops} loops")
    if prelude is not None:
        to_coda = spare
    elif coda is not None:
        to_coda = 0
    else:
        to_coda = spare // 2
    return {"prelude": before + spare - to_coda, "core": core, "coda": after + to_coda}


def low_rank(difference: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """(U Σ, Vᵀ) of the largest singular values. Vᵀ is orthonormal even where Σ is 0, so both factors can learn."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        # Randomised, since a full SVD of a large matrix takes minutes. It is exact where the sketch has full rank.
        u, s, v = torch.svd_lowrank(difference, min(2 * rank + 16, *difference.shape), _POWER_STEPS)
    missing = rank - min(rank, len(s))
    pad = torch.nn.functional.pad
    return pad(u[:, :rank] * s[:rank], (0, missing)), pad(v[:, :rank], (0, missing)).T
