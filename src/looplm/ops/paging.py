"""How the cache is laid out, and how rows address it.

A slot is the address of one token's record for the first head of the first block. A page
holds PAGE_SLOTS records for each head in turn. A table lists a sequence's slots by position, with 0 for none.

A head's recurrent state is its matrix [key channel, value channel], then the last taps - 1 inputs of q, k and v.
"""

import ctypes
import struct
from itertools import chain

import numpy as np

TABLE_SLACK = 64  # entries past a table's last position that prefetching may read
TEAM_ROWS = 8  # every backend takes so many

# A row's view of the cache. It reads positions below SETTLED from TABLE, and the rest, up to its own, from the list at
# TAIL. It writes to SLOT, unless that is 0.
TABLE, SETTLED, TAIL, POSITION, SLOT = range(5)
VIEW_WORDS = 5


class Views:
    """What each row of a pass reads and writes. Neighbours that read one table form a team, and share the reading."""

    def __init__(self, max_rows: int) -> None:
        self.rows = np.zeros((max_rows, VIEW_WORDS), np.int64)
        self.team_starts = np.zeros(max_rows + 1, np.int64)
        self.teams = np.zeros(1, np.int64)
        self.tails = np.zeros(max_rows, np.int64)
        self.team_limits: set[int] = set()  # each kernel that reads these may note that it takes more than TEAM_ROWS
        self.differences: Views | None = None  # in a residual cache, the same rows' views of what follows these anchors

    @property
    def by_team(self) -> Views:
        """Those whose teams count. Several loops share a table of anchors, and each has its own of differences."""
        return self.differences or self

    def set(self, rows: list[tuple[int, int, int, int, int]], tails: list[int]) -> None:
        """Each row's TAIL is given as an index into `tails`."""
        count = len(rows)
        # Several times faster than NumPy's own reading of a list of tuples.
        struct.pack_into(f"{count * VIEW_WORDS}q", self.rows, 0, *chain.from_iterable(rows))
        if tails:
            self.tails = np.array(tails, np.int64)
            self.rows[:count, TAIL] = self.tails.ctypes.data + 8 * self.rows[:count, TAIL]
        starts: list[int] = []
        team_table = None
        team_rows = min(self.team_limits, default=TEAM_ROWS)
        for index, row in enumerate(rows):
            if row[TABLE] != team_table or index - starts[-1] == team_rows:
                starts.append(index)
                team_table = row[TABLE]
        self.teams[0] = len(starts)
        self.team_starts[: len(starts) + 1] = [*starts, count]


def host_words(address: int, count: int) -> np.ndarray:
    """The table or the tail that a view points to."""
    return np.frombuffer(memoryview((ctypes.c_char * (8 * count)).from_address(address)), np.int64)
