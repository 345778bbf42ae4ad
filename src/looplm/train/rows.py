"""Which rows a stage reads, such that it repeats none that an earlier stage or an earlier run has read.

A corpus is an endless sequence of rows, shuffled by a seed. A stage on a corpus that has been read goes on where the
reading stopped. A stage that has only some sources in common with an earlier one cannot do that, so it shuffles anew.
So does one that reads a stream at another context, since nothing tells which row the reading has reached.
"""

import math
import random

from looplm.data import Corpus
from looplm.train.record import RowSpan, RunRecord, stage_settings


def next_span(earlier: list[RowSpan], corpus: Corpus, seed: int, count: int) -> RowSpan:
    context = corpus.train.context
    span = RowSpan(
        data=corpus.fingerprint,
        sources=list(corpus.sources),
        seed=seed,
        order=seed,
        context=context,
        first=0,
        count=count,
    )
    last = _last_on_the_same_data(earlier, span)
    if last and (corpus.head is None or context == last["context"]):
        span["order"] = last["order"]
        span["first"] = last["first"] + last["count"]
        if corpus.train.size is None and context < last["context"]:  # generated problems are numbered by position
            span["first"] = math.ceil(span["first"] * last["context"] / context)
    elif any(each["order"] == seed and _may_share_sources(each, corpus) for each in earlier):
        span["order"] = random.Random(f"{seed} {len(earlier)}").getrandbits(63)
    return span


def resize(record: RunRecord, corpora: list[Corpus], index: int, steps: int) -> None:
    """Give a stage of this run another length. Those after it then begin at other rows."""
    spans = record["stage_rows"]
    record["identity"][f"stage {index + 1}.steps"] = steps
    spans[index]["count"] = steps * record["identity"][f"stage {index + 1}.batch"]
    for later in range(index + 1, len(spans)):
        span = spans[later]
        span["first"] = next_span(record["rows"] + spans[:later], corpora[later], span["seed"], span["count"])["first"]


def _last_on_the_same_data(spans: list[RowSpan], span: RowSpan) -> RowSpan | None:
    same = [each for each in spans if each["data"] == span["data"] and each["seed"] == span["seed"]]
    return same[-1] if same else None


def _may_share_sources(span: RowSpan, corpus: Corpus) -> bool:
    return span["sources"] is None or not set(span["sources"]).isdisjoint(corpus.sources)


def stage_spans(record: RunRecord) -> list[RowSpan]:
    """Those of a run's own stages. A run of RL has none."""
    if "stage_rows" in record:
        return record["stage_rows"]
    # 0.2.1 stored none: each corpus was read from its first row, in the order of the run's seed.
    seed = record["identity"]["seed"]
    spans: list[RowSpan] = []
    for number in range(1, len(record["defaults"]) + 1):
        stage = stage_settings(record, number)
        if "objective" not in stage:
            return []
        count = stage["steps"] * stage["batch"]
        span = RowSpan(
            data=stage["data"], sources=None, seed=seed, order=seed, context=stage["context"], first=0, count=count
        )
        last = _last_on_the_same_data(spans, span)
        if last:
            span["first"] = last["first"] + last["count"]
        spans.append(span)
    return spans


def rows_read(record: RunRecord, steps: int) -> list[RowSpan]:
    """All that the model of a run has been trained on after `steps`, in that run and in those before it.

    0 means that the training state has been deleted to save room. The run is then taken to have finished.
    """
    spans = list(record.get("rows", []))
    if not steps:
        return spans + stage_spans(record)
    for number, span in enumerate(stage_spans(record), 1):
        if steps <= 0:
            break
        stage = stage_settings(record, number)
        spans.append(span | {"count": min(steps, stage["steps"]) * stage["batch"]})
        steps -= stage["steps"]
    return spans
