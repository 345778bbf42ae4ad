"""Fits a run to the machine: the precision, whether to compile, and how much of a batch runs at once."""

import itertools
import math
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


def compute_dtype(run: RunSettings, ranks: Ranks) -> torch.dtype:
    return getattr(torch, run.dtype or ("bfloat16" if gains_from_bfloat16(ranks.device) else "float32"))


def should_compile(run: RunSettings, spec: ModelSpec, schedules: list[Schedule], ranks: Ranks) -> bool:
    if run.compile and not can_compile(ranks.device):
        needs = "a C++ compiler" if ranks.device.type == "cpu" else "a CUDA card, Triton, a C compiler"
        raise LooplmError(f"--compile needs {needs} and Python's headers, and this machine lacks one of them")
    work = sum(
        each.steps * each.batch * each.context * training_flops(spec, each.context, each.loops) for each in schedules
    )
    worth = work / ranks.count > _FLOPS_WORTH_COMPILING.get(ranks.device.type, math.inf)
    return worth and can_compile(ranks.device) if run.compile is None else run.compile


def micro_rows(schedule: Schedule, ranks: Ranks) -> int:
    """The most rows that divide a rank's share of the batch, so that all micro-batches have one shape."""
    share = math.ceil(schedule.batch / ranks.count)
    return next(rows for rows in range(min(share, schedule.micro_batch), 0, -1) if share % rows == 0)


def fitted(
    stage: StageSettings, spec: ModelSpec, run: RunSettings, ranks: Ranks, trainable: int | None
) -> dict[str, Any]:
    """The fastest `micro_batch`, `recompute` and `regather` that a filled stage allows and the memory holds."""
    assert stage.batch and stage.context and stage.objective
    most = min(
        math.ceil(stage.batch / ranks.count),
        stage.micro_batch or max(1, _MICRO_TOKENS[ranks.device.type] // stage.context),
    )
    sizes = [most] if stage.micro_batch else [most >> halvings for halvings in range(most.bit_length())]
    free, shards = ranks.free_memory(), ranks.count if run.shard else 1
    regathers = [False, True][: 1 + (shards > 1)] if stage.regather is None else [stage.regather]
    recomputes = [False, True] if stage.recompute is None else [stage.recompute]
    for regather, recompute in itertools.product(regathers, recomputes):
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
                on_gpu=ranks.device.type != "cpu",
                shards=shards,
                regather=regather,
            )
            needed += 64 * stage.batch * stage.context // ranks.count  # a step's ids, targets and positions
            if needed <= free:
                return {"micro_batch": rows, "recompute": recompute, "regather": regather}
    ways = ["a smaller --micro-batch"] * (rows > 1) + ["--recompute"] * (not recompute) + ["a shorter --context"]
    ways += ["--lora 16"] * (trainable is None) + ["--shard"] * (ranks.count > 1 and not run.shard)
    where, on_cpu = f" on {ranks.device}" * (ranks.device.type == "cuda"), ["--device cpu"]
    advice = f"try {', '.join(ways + on_cpu * bool(where))} or a smaller model"
    raise LooplmError(f"this run needs {in_words(needed)} of memory{where}, and {in_words(free)} is free; {advice}")


def thriftier(schedule: Schedule, ranks: Ranks) -> str:
    """The next option to try when a step that was thought to fit does not."""
    if (rows := micro_rows(schedule, ranks)) > 1:
        return f"--micro-batch {rows // 2} halves the activations, and the run resumes with it"
    return "try a shorter --context" if schedule.recompute else "--recompute keeps one loop's activations"
