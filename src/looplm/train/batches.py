"""Divides a step's rows among the ranks, and each rank's share into micro-batches."""

from collections.abc import Iterator

import torch

from looplm.data import NO_LOSS, Batch, Split
from looplm.train.objective import Numbered
from looplm.train.ranks import Ranks


def micro_batches(split: Split, first: int, count: int, rows_at_once: int, ranks: Ranks) -> Iterator[Numbered]:
    """This rank's share of `count` rows. Where they run out it has rows with no targets, to keep in step."""
    end = first + count
    for start in range(first, end, rows_at_once * ranks.count):
        own = start + rows_at_once * ranks.index
        batch = split.rows(own, rows_at_once) if own + rows_at_once <= end else _padded(split, own, end, rows_at_once)
        yield own, Batch._make(None if part is None else part.to(ranks.device) for part in batch)


def _padded(split: Split, first: int, end: int, count: int) -> Batch:
    """The rows from `first` to `end`, which may be none, and then the last one again without its targets."""
    real = max(0, end - first)
    batch = split.rows(min(first, end - 1), max(1, real))
    order = torch.arange(count).clamp(max=len(batch.ids) - 1)
    batch = Batch._make(None if part is None else part[order] for part in batch)
    batch.targets[real:] = NO_LOSS
    return batch
