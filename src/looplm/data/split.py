"""Batches of rows, each a function of its index alone: resuming, on any number of ranks, needs only a counter."""

from bisect import bisect_right
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from looplm.data.encoder import NO_LOSS, Encoder, Run
from looplm.data.rows import Rows
from looplm.data.shuffle import permuted


class Batch(NamedTuple):
    """Each tensor is [row, position]."""

    ids: Tensor
    targets: Tensor  # the token after each of `ids`, or NO_LOSS
    positions: Tensor | None  # from 0 in each document, padding being one; None where each row is one run of text
    real: Tensor | None  # False at padding


class Split:
    def __init__(self, parts: list[Rows], quotas: list[int], encoder: Encoder, context: int, seed: int) -> None:
        """Of every sum(quotas) rows, each part gives its quota, in a shuffled order."""
        self._parts, self._quotas, self._encoder, self.context, self._seed = parts, quotas, encoder, context, seed
        self._starts = list(accumulate(quotas, initial=0))
        self.packed = any(part.packed for part in parts)
        sizes = [part.size for part in parts if part.size is not None]
        self.size = sum(sizes) if len(sizes) == len(parts) else None  # rows in an epoch; None with an endless task

    def _row(self, index: int) -> list[Run]:
        if len(self._parts) == 1:
            return self._parts[0].row(index)
        period, slot = divmod(index, self._starts[-1])
        slot = permuted(slot, self._starts[-1], f"mix {self._seed} {period}")
        part = bisect_right(self._starts, slot) - 1
        return self._parts[part].row(period * self._quotas[part] + slot - self._starts[part])

    def rows(self, first: int, count: int) -> Batch:
        """The rows from `first` on. They never run out: each epoch has another order."""
        ids, positions = np.zeros((2, count, self.context), np.int64)
        targets, real = np.full_like(ids, NO_LOSS), np.zeros_like(ids, np.bool_)
        counting = np.arange(self.context)
        for row in range(count):
            end = 0
            for run in self._row(first + row):
                place, end = (row, slice(end, end + run.length)), end + run.length
                ids[place], targets[place], positions[place] = run.tokens[:-1], run.targets, counting[: run.length]
            real[row, :end], positions[row, end:] = True, counting[: self.context - end]
        return Batch(
            torch.from_numpy(ids),
            torch.from_numpy(targets),
            torch.from_numpy(positions) if self.packed else None,
            torch.from_numpy(real) if self.packed or not real.all() else None,
        )

    @cached_property
    def bytes_per_token(self) -> float:
        """Over the targets of the first rows, so it is exact for a small split and an estimate for a large one."""
        rows = max(1, (1 << 16) // self.context)
        targets = self.rows(0, min(rows, self.size or 8)).targets.numpy()
        return max(1, self._encoder.count_bytes(targets)) / int((targets != NO_LOSS).sum())
