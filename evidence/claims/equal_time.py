"""Loopie and Nanbeige: at equal training time a looped model beats an unlooped one, and two loops are the best."""

import time
from collections.abc import Iterator
from statistics import median
from typing import Any

from evidence.report import Panel
from evidence.study import Row, Study, Table
from looplm.plan.match import match
from looplm.plan.report import Job
from looplm.train.allocator import keeping_freed_memory
from looplm.train.step_timer import default_dtype, random_step

PANELS = [Panel("Held-out loss, after equal CPU time", "loss")]
_ROUNDS = 30


def rows(study: Study, seed: int) -> Iterator[Row]:
    settings = study.training()
    job = Job(context=settings["context"], memory=1 << 40, dtype=default_dtype(), micro_batch=settings["batch"])
    matched = match(study.spec(), job, settings["batch"]).best.spec
    shared = matched.model_dump(mode="json", include={"width", "mixers", "mlp"})
    designs: dict[str, Table] = {"unlooped reference": {}}
    for name, variant in study.variants.items():
        designs[name] = shared | variant | {"shape": {"core": matched.blocks} | variant.get("shape", {})}
    inputs = [designs, study.base]
    seconds = study.once(study.out / "step-seconds.json", inputs, lambda: _step_seconds(study, designs, job, settings))
    for name, changes in designs.items():
        steps = round(settings["steps"] / study.scale * seconds["unlooped reference"] / seconds[name])
        spec = study.spec(changes)
        for row in study.run(name, seed, study.loss, changes, {"train": {"steps": steps}}):
            yield row | {"width": spec.width, "blocks": spec.blocks, "step_seconds": seconds[name]}


def _step_seconds(study: Study, designs: dict[str, Table], job: Job, settings: dict[str, Any]) -> dict[str, float]:
    """The designs take turns, so that all meet the same load on the machine."""
    batch = settings["batch"]
    compiled = settings["compile"]
    steps = {name: random_step(study.spec(each), job, batch, batch, compiled) for name, each in designs.items()}
    seconds: dict[str, list[float]] = {name: [] for name in designs}
    with keeping_freed_memory():  # as the trainer does; or a deeper model spends more of its step on fresh pages
        for _ in range(max(2, round(_ROUNDS * min(1, study.scale)))):
            for name, step in steps.items():
                began = time.process_time()
                step()
                seconds[name].append(time.process_time() - began)
    return {name: median(times[1:]) for name, times in seconds.items()}  # the first step compiles
