"""The cache's memory. It comes from the device in slabs, which are cut into pages, which hold slots.

A page is known by its address. The lowest free one is taken first, so that other slabs empty and can be given back.
"""

import heapq
from bisect import bisect_right, insort
from collections import Counter

from looplm.ops.backend import Array, Backend, Slab
from looplm.ops.cpu.memory import round_up
from looplm.ops.records import ANCHOR, PAGE_SLOTS
from looplm.plan.cache import bytes_in, record_bytes_in
from looplm.spec import ModelSpec
from looplm.spec.cache import Store, stores

SLAB_BYTES = 16 << 20
SPARE_BYTES = 128 << 20  # of free pages, kept for the next requests, since fresh memory is slow to touch
DRAFTER_SLACK = 160  # slots of a second model for guesses, and positions that it may look past a sequence's last


class Pages:
    """The memory of one store, for all sequences and loops."""

    def __init__(self, store: Store, number_bytes: float, backend: Backend) -> None:
        self.store = store
        self.number_bytes = number_bytes
        self.slots = PAGE_SLOTS if store.kv else 1
        self.slot_stride = record_bytes_in(store, number_bytes) if store.kv else 1
        self.page_bytes = self.slots * bytes_in(store, store.size, number_bytes)
        self.slot_shape = (
            self.page_bytes // self.slots // self.slot_stride,
            self.slot_stride,
        )  # records, and their bytes
        self.is_overwritten = store.window is not None or store.kv is None  # as a sequence goes on
        self.slab_bytes = round_up(SLAB_BYTES, self.page_bytes)
        self._backend = backend
        self.clear()

    def clear(self) -> None:
        """Give all memory back, whoever holds it."""
        self.in_use = 0
        self.slabs: dict[int, Slab] = {}  # by address
        self._starts: list[int] = []  # those addresses, sorted
        self._taken = Counter[int]()  # slab -> how many of its pages are in use
        self._free: list[int] = []  # a heap
        self._holders: dict[int, int] = {}  # page -> how many hold it

    @property
    def spare_bytes(self) -> int:
        return len(self._free) * self.page_bytes

    def block_offset(self, block: int) -> int:
        return self.slots * bytes_in(self.store, self.store.offset(block), self.number_bytes)

    def slots_of(self, page: int) -> range:
        return range(page, page + self.slots * self.slot_stride, self.slot_stride)

    def memory_of(self, slot: int) -> Array:
        """A view of its bytes, in `slot_shape`."""
        within = (slot - self._slab_of(slot)) % self.page_bytes
        page = self._backend.at(slot - within, self.page_bytes)
        return page.reshape(-1, self.slots, self.slot_stride)[:, within // self.slot_stride]

    def take(self) -> int:
        if not self._free:
            slab = self._backend.allocate(self.slab_bytes)
            self.slabs[slab.address] = slab
            insort(self._starts, slab.address)
            self._free = list(range(slab.address, slab.address + self.slab_bytes, self.page_bytes))
        page = heapq.heappop(self._free)
        self._holders[page] = 1
        self._taken[self._slab_of(page)] += 1
        self.in_use += 1
        return page

    def copy(self, target: int, source: int) -> None:
        self._backend.move(target, source, self.page_bytes)

    def share(self, pages: list[int]) -> None:
        """Each must then be given back once more."""
        for page in pages:
            self._holders[page] += 1

    def give_back(self, pages: list[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                self._taken[self._slab_of(page)] -= 1
                self.in_use -= 1
                heapq.heappush(self._free, page)

    def drop_empty_slabs(self, most_bytes: int) -> int:
        """Give the device back about that much, if whole slabs are empty. Returns how much it was."""
        empty = [start for start in reversed(self._starts) if not self._taken[start]]
        dropped = set(empty[: -(-most_bytes // self.slab_bytes)])
        if dropped:
            self._forget_free_pages(dropped)
            self._forget_slabs(dropped)
        return len(dropped) * self.slab_bytes

    def compact(self) -> dict[int, int]:
        """Move the pages in use into as few slabs as hold them. Returns their new addresses, by their old ones."""
        needed = -(-self.in_use * self.page_bytes // self.slab_bytes)
        fullest_first = sorted(self._starts, key=lambda start: -self._taken[start])
        dropped = set(fullest_first[needed:])
        self._forget_free_pages(dropped)
        moves = {}
        for page in [page for page in self._holders if self._slab_of(page) in dropped]:
            moves[page] = self.take()
            self.copy(moves[page], page)
            self._holders[moves[page]] = self._holders.pop(page)
            self.in_use -= 1
        self._forget_slabs(dropped)
        return moves

    def _slab_of(self, page: int) -> int:
        return self._starts[bisect_right(self._starts, page) - 1]

    def _forget_free_pages(self, slabs: set[int]) -> None:
        self._free = sorted(page for page in self._free if self._slab_of(page) not in slabs)

    def _forget_slabs(self, slabs: set[int]) -> None:
        self._starts = [start for start in self._starts if start not in slabs]
        for start in slabs:
            del self.slabs[start]
            self._taken.pop(start, None)


class Cache:
    """The pages of each store of each stage."""

    def __init__(self, spec: ModelSpec, number_bytes: float, backend: Backend) -> None:
        self.spec = spec
        self.number_bytes = number_bytes
        self.backend = backend
        kept = [stores(stage, residual=number_bytes == ANCHOR) for stage in spec.stages]
        self.stages = [[Pages(store, number_bytes, backend) for store in stage] for stage in kept]
        self.all_pages = [pages for stage in self.stages for pages in stage]
        self.drafter_stores: dict[Pages, int] = {}  # a second model's, each with how many loops it runs

    def add_for_drafter(self, store: Store, loops: int) -> Pages:
        """Pages that each sequence has tracks in, beside the model's own. No sequence or prefix may exist yet."""
        pages = Pages(store, self.number_bytes, self.backend)
        self.drafter_stores[pages] = loops
        self.all_pages.append(pages)
        return pages

    def remove_drafter(self) -> None:
        self.all_pages = [pages for pages in self.all_pages if pages not in self.drafter_stores]
        self.drafter_stores = {}

    def drafter_bytes(self, positions: int) -> int:
        """The most that a second model holds for a sequence of that length."""
        page_count = -(-(positions + DRAFTER_SLACK) // PAGE_SLOTS)
        stores = self.drafter_stores.items()
        return page_count * sum(pages.page_bytes * len(pages.store.tracks(loops)) for pages, loops in stores)

    @property
    def bytes_in_use(self) -> int:
        return sum(pages.in_use * pages.page_bytes for pages in self.all_pages)

    @property
    def bytes_allocated(self) -> int:
        return sum(len(pages.slabs) * pages.slab_bytes for pages in self.all_pages)

    @property
    def excess_bytes(self) -> int:
        """Of free pages, beyond those that are worth keeping."""
        return max(0, sum(pages.spare_bytes for pages in self.all_pages) - SPARE_BYTES)

    def drop_empty_slabs(self) -> None:
        if self.excess_bytes and sum(pages.drop_empty_slabs(self.excess_bytes) for pages in self.all_pages):
            self.backend.release_memory()

    def clear(self) -> None:
        for pages in self.all_pages:
            pages.clear()
        self.backend.release_memory()
