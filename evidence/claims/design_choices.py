"""Nanbeige and PLT: loop from the start rather than upcycle, and a window repairs what sharing the cache loses."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from evidence.report import Panel
from evidence.study import Row, Study, Table
from looplm import convert
from looplm.plan import kv_bytes_per_token
from looplm.util.atomic import creating

PANELS = [Panel("text", "loss"), Panel("Sudoku", "accuracy")]


def rows(study: Study, seed: int) -> Iterator[Row]:
    for title, changes in study.settings["panels"].items():
        for series in study.variants:
            yield _in_halves(study, seed, title, changes, series) | {"panel": title, "series": series}


def _in_halves(study: Study, seed: int, title: str, changes: Table, series: str) -> Row:
    first_half = {"train": study.settings["first_half"]}
    # An upcycled model has no record of the rows that it has read, so every second half shuffles by another seed.
    second_half = {"train": study.settings["second_half"] | {"seed": seed + (1 << 32)}}
    source = study.settings["upcycled_from"].get(series, series)
    variant = study.variants[series]
    spec = study.spec(changes, variant)
    before = study.train(f"{title}, {source}, first half", seed, changes, study.variants[source], first_half)
    start = study.folder(before["variant"], seed)
    if source != series:
        start = _upcycled(start, spec.loops)
    task = study.task(changes)
    measure = partial(study.accuracy, task=task) if task else study.loss
    (row,) = study.run(f"{title}, {series}", seed, measure, changes, variant, second_half, start=start)
    both = {key: before[key] + row[key] for key in ("steps", "training_tokens", "training_seconds")}
    return row | both | {"kv_bytes_per_token": kv_bytes_per_token(spec, 2, spec.loops)}


def _upcycled(model: Path, loops: int) -> Path:
    folder = model.with_name(f"{model.name}-{loops}-loops")
    if not folder.exists():
        with creating(folder, folder=True) as unfinished:
            convert.upcycle(str(model), loops).save(unfinished)
    return folder
