"""Batches of rows, each a function of its index alone: resuming, on any number of ranks, needs only a counter."""

from bisect import bisect_right
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from looplm.data.encoder import NO_LOSS, Encoder, Run
from looplm.data.rows import Rows
from looplm.data.shuffle import permuted


class Batch(NamedTuple):
    """Each tensor is [row, position]."""

    ids: Tensor
    targets: Tensor  # the token after each of `ids`, or in a grid its cell's answer, or NO_LOSS
    positions: Tensor | None  # from 0 in each document, padding being one; None where each row is one run of text
    real: Tensor | None  # False at padding


class Split(Protocol):
    context: int
    size: int | None  # rows in an epoch; None if they never repeat

    def rows(self, first: int, count: int) -> Batch: ...
    def count_bytes(self, first: int, count: int) -> int: ...


class TokenSplit:
    def __init__(self, parts: list[Rows], quotas: list[int], encoder: Encoder, context: int, seed: int) -> None:
        """Of every sum(quotas) rows, each part gives its quota, in a shuffled order."""
        self._parts = parts
        self._quotas = quotas
        self._encoder = encoder
        self.context = context
        self._seed = seed
        self._starts = list(accumulate(quotas, initial=0))
        self.packed = any(part.packed for part in parts)
        sizes = [part.size for part in parts if part.size is not None]
        self.size = sum(sizes) if len(sizes) == len(parts) else None

    def _row(self, index: int) -> list[Run]:
        if len(self._parts) == 1:
            return self._parts[0].row(index)
        period, slot = divmod(index, self._starts[-1])
        slot = permuted(slot, self._starts[-1], f"mix {self._seed} {period}")
        part = bisect_right(self._starts, slot) - 1
        return self._parts[part].row(period * self._quotas[part] + slot - self._starts[part])

    def rows(self, first: int, count: int) -> Batch:
        """The rows from `first` on. They never run out: each epoch has another order."""
        ids = np.zeros((count, self.context), np.int64)
        positions = np.zeros_like(ids)
        targets = np.full_like(ids, NO_LOSS)
        real = np.zeros_like(ids, np.bool_)
        counting = np.arange(self.context)
        packed = self.packed
        for row in range(count):
            end = 0
            runs = self._row(first + row)
            packed |= len(runs) > 1  # a stream may hold what its head did not
            for run in runs:
                start = end
                end += run.length
                ids[row, start:end] = run.tokens[:-1]
                targets[row, start:end] = run.targets
                positions[row, start:end] = counting[: run.length]
            real[row, :end] = True
            positions[row, end:] = counting[: self.context - end]
        return Batch(
            torch.from_numpy(ids),
            torch.from_numpy(targets),
            torch.from_numpy(positions) if packed else None,
            torch.from_numpy(real) if packed or not real.all() else None,
        )

    def count_bytes(self, first: int, count: int) -> int:
        """Of the text that the targets of these rows stand for."""
        return self._encoder.count_bytes(self.rows(first, count).targets.numpy())
