"""Fits a run to the machine: the precision, whether to compile, and how much of a batch runs at once."""

import math
from typing import Any

import torch

from looplm.errors import LooplmError
from looplm.machine import in_words
from looplm.plan import training_bytes, training_flops
from looplm.spec import ModelSpec
from looplm.train.compiling import can_compile, gains_from_bfloat16
from looplm.train.ranks import Ranks
from looplm.train.schedule import Schedule
from looplm.train.settings import RunSettings, StageSettings

_MICRO_TOKENS = {"cpu": 2048, "cuda": 32768}  # more run no faster
_FLOPS_WORTH_COMPILING = 2e13  # compiling takes half a minute on a laptop, and saves that much of a run this long


def compute_dtype(run: RunSettings, ranks: Ranks) -> torch.dtype:
    return getattr(torch, run.dtype or ("bfloat16" if gains_from_bfloat16(ranks.device) else "float32"))


def should_compile(run: RunSettings, spec: ModelSpec, schedules: list[Schedule], ranks: Ranks) -> bool:
    if run.compile and not can_compile(ranks.device):
        raise LooplmError("--compile needs a C++ compiler and Python's headers, and this machine lacks one of them")
    work = sum(
        each.steps * each.batch * each.context * training_flops(spec, each.context, each.loops) for each in schedules
    )
    return work > _FLOPS_WORTH_COMPILING and can_compile(ranks.device) if run.compile is None else run.compile


def micro_rows(schedule: Schedule, ranks: Ranks) -> int:
    """The most rows that divide a rank's share of the batch, so that all micro-batches have one shape."""
    share = math.ceil(schedule.batch / ranks.count)
    return next(rows for rows in range(min(share, schedule.micro_batch), 0, -1) if share % rows == 0)


def fitted(
    stage: StageSettings, spec: ModelSpec, run: RunSettings, ranks: Ranks, trainable: int | None
) -> dict[str, Any]:
    """The fastest `micro_batch` and `recompute` that a filled stage allows and the memory holds."""
    assert stage.batch and stage.context and stage.objective
    most = min(
        math.ceil(stage.batch / ranks.count),
        stage.micro_batch or max(1, _MICRO_TOKENS[ranks.device.type] // stage.context),
    )
    sizes = [most] if stage.micro_batch else [most >> halvings for halvings in range(most.bit_length())]
    free = ranks.free_memory()
    for recompute in [False, True] if stage.recompute is None else [stage.recompute]:
        for rows in sizes:
            needed = training_bytes(
                spec,
                rows,
                stage.context,
                stage.loops if stage.depth == "fixed" else stage.max_loops,
                number_bytes=compute_dtype(run, ranks).itemsize,
                recompute=recompute,
                backprop_loops=stage.backprop_loops,
                trainable=trainable,
                muon=run.uses_muon,
                reads_every_loop=stage.objective.reads_every_loop,
                packed=True,
                compiled=run.compile is not False and can_compile(ranks.device),
                shards=ranks.count if run.shard else 1,
            )
            needed += 64 * stage.batch * stage.context // ranks.count  # a step's ids, targets and positions
            if needed <= free:
                return {"micro_batch": rows, "recompute": recompute}
    ways = ["a smaller --micro-batch"] * (rows > 1) + ["--recompute"] * (not recompute) + ["a shorter --context"]
    ways += ["--lora 16"] * (trainable is None) + ["--shard"] * (ranks.count > 1 and not run.shard)
    advice = f"try {', '.join(ways)} or a smaller model"
    raise LooplmError(f"this run needs {in_words(needed)} of memory, and {in_words(free)} is free; {advice}")
