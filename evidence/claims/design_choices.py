"""Nanbeige and PLT: loop from the start rather than upcycle, and a window repairs what sharing the cache loses."""

from collections.abc import Iterator

from evidence.report import Panel
from evidence.study import Row, Study
from looplm import convert
from looplm.creating import creating
from looplm.plan import kv_bytes_per_token

PANELS = [Panel("Held-out loss, after equal tokens", "loss")]


def rows(study: Study, seed: int) -> Iterator[Row]:
    first, second = ({"train": study.settings[half]} for half in ("first_half", "second_half"))
    second["train"] = second["train"] | {"seed": seed + (1 << 32)}  # or it would read the first half's rows again
    for name, variant in study.variants.items():
        source, spec = study.settings["upcycled_from"].get(name, name), study.spec(variant)
        before = study.train(f"{source}, first half", seed, study.variants[source], first)
        start = half_way = study.folder(f"{source}, first half", seed)
        if source != name and not (start := half_way.with_name(f"{half_way.name}-{spec.loops}-loops")).exists():
            with creating(start, folder=True) as partial:
                convert.upcycle(str(half_way), spec.loops).save(partial)
        (row,) = study.run(name, seed, study.loss, variant, second, start=start)
        both = {key: before[key] + row[key] for key in ("steps", "training_tokens", "training_seconds")}
        yield row | both | {"kv_bytes_per_token": kv_bytes_per_token(spec, 2, spec.loops)}
