"""Nanbeige and PLT: loop from the start rather than upcycle, and a window repairs what sharing the cache loses."""

from collections.abc import Iterator
from functools import partial

from evidence.report import Panel
from evidence.study import Row, Study, Table
from looplm import convert
from looplm.plan import kv_bytes_per_token
from looplm.util.creating import creating

PANELS = [Panel("text", "loss"), Panel("Sudoku", "accuracy")]


def rows(study: Study, seed: int) -> Iterator[Row]:
    for title, changes in study.settings["panels"].items():
        for series in study.variants:
            yield _in_halves(study, seed, title, changes, series) | {"panel": title, "series": series}


def _in_halves(study: Study, seed: int, title: str, changes: Table, series: str) -> Row:
    first, second = ({"train": study.settings[half]} for half in ("first_half", "second_half"))
    second["train"] = second["train"] | {"seed": seed + (1 << 32)}  # or it would read the first half's rows again
    source, variant = study.settings["upcycled_from"].get(series, series), study.variants[series]
    before = study.train(f"{title}, {source}, first half", seed, changes, study.variants[source], first)
    start = half_way = study.folder(before["variant"], seed)
    spec, task = study.spec(changes, variant), changes.get("train", {}).get("data")
    if source != series and not (start := half_way.with_name(f"{half_way.name}-{spec.loops}-loops")).exists():
        with creating(start, folder=True) as unfinished:
            convert.upcycle(str(half_way), spec.loops).save(unfinished)
    measure = partial(study.accuracy, task=task) if task else study.loss
    (row,) = study.run(f"{title}, {series}", seed, measure, changes, variant, second, start=start)
    both = {key: before[key] + row[key] for key in ("steps", "training_tokens", "training_seconds")}
    return row | both | {"kv_bytes_per_token": kv_bytes_per_token(spec, 2, spec.loops)}
