"""A track: one sequence's slots in one store, for one loop.

A certain token's keys and values go straight into the track's table. A guess holds its slots itself, until it turns
out right and the table takes them, or wrong and they are freed. Neither copies anything.
"""

from collections import deque

import numpy as np

from looplm.engine.cache.pages import Pages


class Track:
    def __init__(self, pages: Pages) -> None:
        self.pages = pages
        self.held: list[int] = []  # its own pages
        self.free: deque[int] = deque()  # their unused slots; the next to be used is last

    @property
    def slots_in_use(self) -> int:
        return len(self.held) * self.pages.slots - len(self.free)

    def new_slot(self) -> int:
        if not self.free:
            page = self.pages.take()
            self.held.append(page)
            self.free.extendleft(self.pages.slots_of(page))
        return self.free.pop()


class KvTrack(Track):
    """Keys and values: a table from position to slot, with 0 for none."""

    def __init__(self, pages: Pages, table: np.ndarray, address: int) -> None:
        super().__init__(pages)
        self.table = table
        self.address = address  # of the table, for the kernels
        self.entries = table.data  # the same memory, which is faster to index one entry at a time
        self.window = pages.store.window
        self.aging: deque[tuple[int, int]] = deque()  # (position, slot) of what the window will leave behind

    def enter(self, position: int, slot: int) -> None:
        """Put one of its own slots in the table."""
        self.entries[position] = slot
        if self.window:
            self.aging.append((position, slot))

    def add(self, position: int) -> int:
        """Give a position a slot of its own. Every row of a pass comes here, so the usual case makes no call."""
        slot = self.free.pop() if self.free else self.new_slot()
        if self.window:
            self.enter(position, slot)
        else:
            self.entries[position] = slot
        return slot

    def visible(self, positions: range) -> np.ndarray:
        """What the token after `positions` reads of them; 0 stands for nothing."""
        slots = self.table[positions.start : positions.stop].copy()
        if self.window:
            slots[: max(0, len(positions) + 1 - self.window)] = 0
        return slots

    def slide(self, position: int) -> None:
        """Free the slots that no token after `position` can see."""
        assert self.window
        while self.aging and self.aging[0][0] <= position + 1 - self.window:
            _, slot = self.aging.popleft()
            self.free.appendleft(slot)  # as a ring, so that a window spans few pages

    def shrink(self) -> None:
        """Give back the pages that hold nothing."""
        free = set(self.free)
        empty = [page for page in self.held if free.issuperset(self.pages.slots_of(page))]
        gone = {slot for page in empty for slot in self.pages.slots_of(page)}
        self.held = [page for page in self.held if page not in gone]
        self.free = deque(slot for slot in self.free if slot not in gone)
        self.pages.give_back(empty)


class StateTrack(Track):
    """A recurrent state. A prompt updates it in place, and a generated token has a snapshot until it is committed."""

    def __init__(self, pages: Pages) -> None:
        super().__init__(pages)
        self.latest = 0  # the slot of the state after the last committed token

    def advance_to(self, slot: int) -> None:
        if self.latest:
            self.free.append(self.latest)
        self.latest = slot
