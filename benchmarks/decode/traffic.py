"""The limit on decoding speed: the bytes that a token must read, and how fast this machine reads."""

from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import numba
import numpy as np

from looplm.model.network import Network
from looplm.ops.cpu.memory import allocate
from looplm.ops.cpu.packing import PackedMatrix
from looplm.spec import ModelSpec
from looplm.spec.cache import stores


@numba.njit(nogil=True)
def _sum(words: np.ndarray, streams: int) -> int:
    """Reads 512 bytes of each stream in turn. Several streams keep more of the processor's prefetchers busy."""
    total = 0
    lanes = words.reshape(streams, -1, 64)
    for step in range(lanes.shape[1]):
        for stream in range(streams):
            for index in range(64):
                total += lanes[stream, step, index]
    return total


def bandwidth(threads: int) -> float:
    """Bytes per second: the best of a few sweeps over about 1 GB."""
    huge_pages = threads * (1 + 512 // threads)
    parts = allocate(huge_pages << 21).view(np.int64).reshape(threads, -1)
    parts[:] = 1
    best = 0.0
    with ThreadPoolExecutor(threads) as pool:
        for streams in (1, 2, 4, 8) * 3:
            began = perf_counter()
            list(pool.map(_sum, parts, [streams] * threads))
            best = max(best, parts.nbytes / (perf_counter() - began))
    return best


def bytes_per_token(spec: ModelSpec, bits: int, context: float, loops: float) -> float:
    """For plain decoding of one sequence that runs `loops` on average, with a 16-bit cache."""
    network = Network(spec)

    def weights(module) -> float:
        total = 0.0
        for part in module.modules():
            for name in getattr(part, "matrices", ()):
                shape = getattr(part, name).shape
                used = spec.mlp.top_k / spec.mlp.count if len(shape) == 3 else 1
                total += used * PackedMatrix(tuple(shape), max(bits, 16) if part.precise else bits).size
        return total

    total = weights(network.head)
    for stage in network.stages:
        visits = loops if stage.spec.looped else 1
        reads = 1 if stage.spec.carry.from_previous_position else visits  # its loops share one pass
        total += reads * weights(stage)
        for store in stores(stage.spec):
            size = 2 * store.size * min(context, store.window or context) if store.kv else 4 * store.size
            total += size * (visits - 1 if store.local else reads)
    return total
