"""Divides a step's rows among the ranks, and each rank's share into micro-batches."""

from collections.abc import Iterator

import torch

from looplm.data import NO_LOSS, Batch, Corpus, Split
from looplm.train.objective import Numbered
from looplm.train.ranks import Ranks


def micro_batches(split: Split, first: int, count: int, rows_at_once: int, ranks: Ranks) -> Iterator[Numbered]:
    """This rank's share of `count` rows. Where they run out it has rows with no targets, to keep in step."""
    end = first + count
    for start in range(first, end, rows_at_once * ranks.count):
        own = start + rows_at_once * ranks.index
        batch = split.rows(own, rows_at_once) if own + rows_at_once <= end else _padded(split, own, end, rows_at_once)
        yield own, Batch._make(None if part is None else part.to(ranks.device) for part in batch)


def step_batches(corpus: Corpus, first: int, count: int, rows_at_once: int, ranks: Ranks) -> list[Numbered]:
    """Of the training rows. Only the first rank reads a stream, so it is fetched once, and breaks for all alike."""
    split = corpus.train
    if corpus.head and ranks.count > 1:
        split = _Received(split, first, ranks.on_first(lambda: corpus.train.rows(first, count)))
    return list(micro_batches(split, first, count, rows_at_once, ranks))


class _Received:
    """Those rows of a split that another rank has read."""

    def __init__(self, split: Split, first: int, batch: Batch) -> None:
        self.context = split.context
        self.size = split.size
        self._split = split
        self._first = first
        self._batch = batch

    def rows(self, first: int, count: int) -> Batch:
        start = first - self._first
        return Batch._make(None if part is None else part[start : start + count] for part in self._batch)

    def count_bytes(self, first: int, count: int) -> int:
        return self._split.count_bytes(first, count)


def _padded(split: Split, first: int, end: int, count: int) -> Batch:
    """The rows from `first` to `end`, which may be none, and then the last one again without its targets."""
    real = max(0, end - first)
    batch = split.rows(min(first, end - 1), max(1, real))
    order = torch.arange(count).clamp(max=len(batch.ids) - 1)
    batch = Batch._make(None if part is None else part[order] for part in batch)
    batch.targets[real:] = NO_LOSS
    return batch
