"""Huginn: a model trained at random depths gains from more loops, and can run deeper than it was trained."""

import warnings
from collections.abc import Iterator
from functools import partial

from evidence.report import Panel
from evidence.study import Row, Study
from looplm import LooplmWarning

PANELS = [Panel(title, "loss", "loops", doubling=True) for title in ("text", "Sudoku")]


def rows(study: Study, seed: int) -> Iterator[Row]:
    for title, changes in study.settings["panels"].items():
        measure = partial(study.loss, task=study.task(changes), loops=study.settings["test_loops"])
        for series, variant in study.variants.items():
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*was not trained at", LooplmWarning)
                found = study.run(f"{title}, {series}", seed, measure, changes, variant)
            yield from (row | {"panel": title, "series": series, "at": row["loops"]} for row in found)
