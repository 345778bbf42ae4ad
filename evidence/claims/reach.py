"""LT2: each loop carries a fact further, so a cheap mixer recalls from further back."""

from collections.abc import Iterator
from functools import partial

from evidence.report import Panel
from evidence.study import Row, Study

PANELS = [Panel(mixer, "accuracy", "pairs_back") for mixer in ("sliding window", "DeltaNet")]


def rows(study: Study, seed: int) -> Iterator[Row]:
    for name, variant in study.variants.items():
        measure = partial(_by_distance, study, study.settings["tasks"][name])
        for loops in study.settings["loops"]:
            for row in study.run(f"{name} x {loops}", seed, measure, variant, {"loops": loops}):
                yield row | {"panel": name, "series": f"{loops} loops" if loops > 1 else "1 loop"}


def _by_distance(study: Study, task: str, model: str) -> list[Row]:
    return [
        row | {"at": distance, "pairs_back": distance}
        for distance in study.settings["distances"]
        for row in study.accuracy(model, f"{task},distance={distance}")
    ]
