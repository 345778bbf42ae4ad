"""TMLT: loops of one block solve problems that need serial steps."""

from collections.abc import Iterator
from functools import partial

from evidence.report import Panel
from evidence.study import Row, Study

PANELS = [Panel(task, "accuracy", "block_applications", doubling=True) for task in ("edit distance", "Sudoku")]


def rows(study: Study, seed: int) -> Iterator[Row]:
    for title, task in study.settings["tasks"].items():
        measure = partial(study.accuracy, task=task["data"])
        for series, variant in study.variants.items():
            depths = [variant["loops"]] if "loops" in variant else study.settings["loops"]
            for loops in depths:
                changes = [variant, {"loops": loops, "train": task}]
                depth = loops * study.spec(*changes).blocks
                for row in study.run(f"{title}, {series}, depth {depth}", seed, measure, *changes):
                    yield row | {"panel": title, "series": series, "at": depth, "block_applications": depth}
