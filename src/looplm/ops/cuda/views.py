"""A pass's views of the cache, as the kernels read them."""

import numpy as np
from torch import Tensor

from looplm.ops import paging
from looplm.ops.cuda.long_prompts import Tile, tiles
from looplm.ops.cuda.numbers import TEAM_FIRST, TEAM_SIZE, WORDS
from looplm.ops.paging import Views, host_words
from looplm.ops.tensor.backend import TensorBackend

_NO_WINDOW = 1 << 30


class DeviceViews:
    def __init__(self, views: Views, window: int) -> None:
        self._views = views
        self._window = window
        self.sees_all = window >= _NO_WINDOW
        self.rows = np.zeros((len(views.rows), WORDS.value), np.int64)
        self._entries: Tensor | None = None

    def refresh(self, count: int, backend: TensorBackend) -> list[Tile]:
        """Send what these rows read of their tables, which is far less than the keys that it points to.

        Returns the rows that are left to PyTorch's attention.
        """
        views = self._views
        rows = self.rows[:count]
        rows[:, : paging.VIEW_WORDS] = views.rows[:count]
        rows[:, paging.VIEW_WORDS :] = 0
        starts = views.by_team.team_starts[: views.by_team.teams[0] + 1]
        in_prompt = rows[:, paging.SETTLED] > rows[:, paging.POSITION]
        position = rows[:, paging.POSITION]
        far = in_prompt & (position >= backend.prompts_differ_from) & self.sees_all
        rows[: len(starts) - 1, TEAM_FIRST.value] = starts[:-1]
        all_far = np.logical_and.reduceat(far, starts[:-1])  # our kernel skips such a team
        rows[: len(starts) - 1, TEAM_SIZE.value] = np.where(all_far, 0, np.diff(starts))

        # Join the tails and the tables' used parts, and point each row at the device's copy.
        tables = views.rows[:count, paging.TABLE]
        parts = [views.tails]
        size = len(views.tails)
        for table in set(tables.tolist()):
            readers = tables == table
            end = rows[readers, paging.SETTLED].max()
            oldest = min(end, max(0, rows[readers, paging.POSITION].min() + 1 - self._window))
            parts.append(host_words(table, end)[oldest:])
            rows[readers, paging.TABLE] = 8 * (size - oldest)
            size = size + end - oldest
        self._entries = backend.upload(np.concatenate(parts))
        rows[:, paging.TABLE] += self._entries.data_ptr()
        rows[:, paging.TAIL] += self._entries.data_ptr() - views.tails.ctypes.data
        return tiles(views, far, backend)
