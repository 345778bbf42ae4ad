"""Fits a run to the machine: the precision, whether to compile, and how much of a batch runs at once."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from looplm.ops.devices import can_compile
from looplm.plan import training_bytes, training_flops
from looplm.spec import ModelSpec
from looplm.train.compiling import gains_from_bfloat16
from looplm.train.ranks import Ranks
from looplm.train.schedule import Schedule
from looplm.train.settings import RunSettings, StageSettings
from looplm.util.errors import LooplmError
from looplm.util.machine import in_words

_MICRO_TOKENS = {"cpu": 2048, "mps": 8192, "cuda": 32768}  # more run no faster
_FLOPS_WORTH_COMPILING = {"cpu": 2e13, "cuda": 2e15}  # compiling takes half a minute, which a run this long repays
_MINUTES_WORTH_COMPILING = 3


def compute_dtype(run: RunSettings, ranks: Ranks) -> torch.dtype:
    return getattr(torch, run.dtype or ("bfloat16" if gains_from_bfloat16(ranks.device) else "float32"))


def should_compile(run: RunSettings, spec: ModelSpec, schedules: list[Schedule], ranks: Ranks) -> bool:
    """As the user says, or else if the run is long enough to repay it."""
    if run.compile is not None:
        return run.compile
    if sum(each.minutes or 0 for each in schedules) >= _MINUTES_WORTH_COMPILING:
        return ranks.device.type in _FLOPS_WORTH_COMPILING
    flops = 0.0
    for each in (each for each in schedules if not each.minutes):
        loops = each.objective.loops_in_a_step(spec, each.loops)
        flops += each.steps * each.batch * each.context * training_flops(spec, each.context, loops)
    return flops / ranks.count > _FLOPS_WORTH_COMPILING.get(ranks.device.type, math.inf)


def micro_rows(schedule: Schedule, ranks: Ranks) -> int:
    """The most rows that divide a rank's share of the batch, so that all micro-batches have one shape."""
    share = math.ceil(schedule.batch / ranks.count)
    return next(rows for rows in range(min(share, schedule.micro_batch), 0, -1) if share % rows == 0)


def validation_micro_rows(schedule: Schedule, ranks: Ranks) -> int:
    """Without gradients a row takes far less memory, so a run with very small batches validates in larger ones."""
    in_training = micro_rows(schedule, ranks)
    return max(in_training, min(8 * in_training, _MICRO_TOKENS["cpu"] // schedule.context))


def fitted(
    stage: StageSettings, spec: ModelSpec, run: RunSettings, ranks: Ranks, trainable: int | None
) -> dict[str, Any]:
    """The fastest `micro_batch`, `recompute` and `regather` that a filled stage allows and the memory holds."""
    deepest = stage.loops if stage.depth == "fixed" else stage.max_loops
    assert stage.batch and stage.context and stage.objective and deepest
    free = ranks.free_memory()
    shards = ranks.count if run.shard else 1
    batch_bytes = 64 * stage.batch * stage.context // ranks.count  # a step's ids, targets and positions
    for regather, recompute, rows in _fastest_first(stage, ranks, shards):
        needed = batch_bytes + training_bytes(
            spec,
            rows,
            spec.scratch + stage.context,
            stage.objective.loops_in_a_step(spec, deepest),
            number_bytes=compute_dtype(run, ranks).itemsize,
            recompute=recompute,
            backprop_loops=stage.backprop_loops,
            trainable=trainable,
            muon=run.uses_muon,
            reads_every_loop=stage.objective.reads_every_loop,
            packed=True,
            compiled=run.compile is not False and can_compile(ranks.device),
            on_gpu=ranks.device.type != "cpu",
            shards=shards,
            regather=regather,
        )
        if needed <= free:
            return {"micro_batch": rows, "recompute": recompute, "regather": regather}

    on_card = ranks.device.type == "cuda"
    would_help = {
        "a smaller --micro-batch": rows > 1,
        "--recompute": not recompute,
        "a shorter --context": True,
        "--lora 16": trainable is None,
        "--shard": ranks.count > 1 and not run.shard,
        "--device cpu": on_card,
    }
    advice = f"try {', '.join(way for way, helps in would_help.items() if helps)} or a smaller model"
    where = f" on {ranks.device}" if on_card else ""
    raise LooplmError(f"this run needs {in_words(needed)} of memory{where}, and {in_words(free)} is free; {advice}")


def _fastest_first(stage: StageSettings, ranks: Ranks, shards: int) -> Iterator[tuple[bool, bool, int]]:
    """Each (regather, recompute, micro-batch) that agrees with what the stage sets."""
    assert stage.batch and stage.context
    fast_rows = max(1, _MICRO_TOKENS[ranks.device.type] // stage.context)
    most = min(math.ceil(stage.batch / ranks.count), stage.micro_batch or fast_rows)
    sizes = [most] if stage.micro_batch else [most >> halvings for halvings in range(most.bit_length())]
    recomputes = [False, True] if stage.recompute is None else [stage.recompute]
    regathers = [False, True] if stage.regather is None and shards > 1 else [bool(stage.regather)]
    return itertools.product(regathers, recomputes, sizes)


def memory_advice(schedule: Schedule, ranks: Ranks) -> str:
    """The next option to try when a step that was thought to fit does not."""
    rows = micro_rows(schedule, ranks)
    if rows > 1:
        return f"--micro-batch {rows // 2} halves the activations, and the run resumes with it"
    return "try a shorter --context" if schedule.recompute else "--recompute keeps one loop's activations"
