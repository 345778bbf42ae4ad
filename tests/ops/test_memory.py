"""A dropped slab's memory goes back to the system."""

import psutil
import torch

from looplm.ops.cpu.memory import allocate
from looplm.ops.tensor.backend import TensorBackend

SLAB = 16 << 20


def test_dropped_blocks_leave_the_process_though_a_later_one_stays():
    allocate(SLAB + (4 << 20))  # once it has freed such a block, glibc would serve the next ones from its heap
    blocks = [allocate(SLAB) for _ in range(6)]
    for block in blocks:
        block.fill(1)
    before = psutil.Process().memory_info().rss
    del blocks[:5]
    assert before - psutil.Process().memory_info().rss > 4 * SLAB


def test_the_arena_reuses_gaps_shrinks_and_keeps_what_is_held():
    backend = TensorBackend(torch.device("cpu"))
    slabs = [backend.allocate(1024) for _ in range(20)]
    backend.at(slabs[1].address, 1024).fill_(7)
    kept = slabs[1]
    first = slabs[0].address
    slabs.clear()
    backend.release_memory()
    assert len(backend.arena) < 3 * 1024
    assert backend.allocate(2048).address == kept.address + 1024
    assert backend.allocate(512).address == first
    assert backend.at(kept.address, 1024).eq(7).all()
