"""Relaxed recursive transformers: blocks share their mean, and each loop keeps a low-rank part of what it lost."""

import functools

import torch
from torch import Tensor

from looplm.checkpoint.model import Model, materialize
from looplm.checkpoint.opening import ModelLike
from looplm.convert.blocks import Precision, block_reader, check_counts, rearranged, unlooped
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
    spec = _tied_spec(source.spec, loops, prelude, coda, max(1, source.spec.width // 8) if rank is None else rank)
    read, first, core, lora = block_reader(source), spec.shape.prelude, spec.shape.core, spec.conditioning

    @functools.lru_cache(maxsize=1)  # a matrix and its two factors are read in a row
    def tied(index: int, part: str) -> tuple[Tensor, list[Tensor]]:
        originals = [read(index + loop * core, part) for loop in range(loops)]
        mean = functools.reduce(torch.add, (original.float() for original in originals)) / loops
        return mean.to(source.dtype), originals

    @functools.lru_cache(maxsize=1)
    def factors(index: int, matrix: str) -> dict[str, Tensor]:
        assert isinstance(lora, axes.Lora)
        mean, originals = tied(index, f"{matrix}.weight")
        lefts, rights = zip(*(low_rank(original.float() - mean, lora.rank) for original in originals), strict=True)
        return {"a.weight": torch.cat(rights), "b.weight": torch.cat(lefts, 1)}

    def in_block(index: int, part: str) -> Tensor:
        if not first <= index < first + core:
            return read(index if index < first else index + (loops - 1) * core, part)
        matrix, is_factor, factor = part.partition(".lora_")
        if is_factor:
            return factors(index, matrix)[factor]
        mean, originals = tied(index, part)
        return torch.stack(originals) if "norm" in part and isinstance(lora, axes.Lora) else mean

    return materialize(rearranged(source, spec, in_block))


def _tied_spec(spec: ModelSpec, loops: int, prelude: int | None, coda: int | None, rank: int) -> ModelSpec:
    if isinstance(spec.mlp, axes.Experts):
        raise LooplmError("experts cannot be tied: those of different blocks do not correspond; upcycle or retrofit")
    if rank > spec.width:
        raise LooplmError(f"rank {rank} is more than the width of {spec.width}, which already loses nothing")
    # The first and last blocks differ most from the rest, so by default they stay their own.
    ends = [int(spec.blocks >= loops + 2) if count is None else count for count in (prelude, coda)]
    core, spare = divmod(spec.blocks - sum(ends), loops)
    if core < 1 or (spare and None not in (prelude, coda)):
        between = f"{max(0, spec.blocks - sum(ends))} blocks between a prelude of {ends[0]} and a coda of {ends[1]}"
        raise LooplmError(f"the {between} do not divide into {loops} loops")
    to_prelude = 0 if prelude is not None else spare if coda is not None else -(-spare // 2)
    shape = {"prelude": ends[0] + to_prelude, "core": core, "coda": ends[1] + spare - to_prelude}
    conditioning = {"kind": "lora", "rank": rank} if rank else "none"
    return spec.replace(shape=shape, loops=loops, trained_loops=None, conditioning=conditioning)


def low_rank(difference: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """(U Σ, Vᵀ) of the largest singular values. Vᵀ is orthonormal even where Σ is 0, so both factors can learn."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        # Randomised, since a full SVD of a large matrix takes minutes. It is exact where the sketch has full rank.
        u, s, v = torch.svd_lowrank(difference, min(2 * rank + 16, *difference.shape), _POWER_STEPS)
    missing = rank - min(rank, len(s))
    pad = torch.nn.functional.pad
    return pad(u[:, :rank] * s[:rank], (0, missing)), pad(v[:, :rank], (0, missing)).T
