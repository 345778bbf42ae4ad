"""The bytes of a sequence's cache."""

import functools
from collections import Counter

from looplm.ops.records import ANCHOR, DIFFERENCE, PAGE_SLOTS, record_bytes
from looplm.spec import ModelSpec
from looplm.spec.cache import Store, stage_loops, stores

STATE_NUMBER_BYTES = 4  # a recurrent state adds up errors, so it is float32 at any precision


def record_bytes_in(store: Store, number_bytes: float) -> int:
    return record_bytes(store.head_dim, DIFFERENCE if store.part == "differences" else number_bytes)


def bytes_in(store: Store, numbers: int, number_bytes: float) -> int:
    if not store.kv:
        return numbers * STATE_NUMBER_BYTES
    return numbers // (2 * store.head_dim) * record_bytes_in(store, number_bytes)


def cache_bytes(
    spec: ModelSpec,
    number_bytes: float,
    prompt: int,
    generated: int = 0,
    loops: int | None = None,
    in_flight: int = 0,
    guesses: int = 0,
    reads: int = 1,
) -> int:
    """The most that a sequence can hold, with that many prompt tokens in flight and that many guesses."""
    tracks, state = _tracks(spec, loops or spec.loops, number_bytes, reads)
    total = (2 + guesses) * state  # a token's state is written before the last one is freed
    for (window, most_generated), size in tracks.items():
        slots = prompt + (generated if most_generated is None else min(generated, most_generated))
        if window:
            slots = min(slots, window + in_flight)
        slots += guesses
        total += -(-slots // PAGE_SLOTS) * PAGE_SLOTS * size
    return total


def kv_bytes_per_token(spec: ModelSpec, number_bytes: float = 2, loops: int | None = None) -> int:
    """What each generated token adds to a long sequence. Windows and recurrent states have stopped growing by then."""
    return _tracks(spec, loops or spec.loops, number_bytes)[0][None, None]


@functools.lru_cache(maxsize=64)  # the engine asks at every step while a request waits
def _tracks(
    spec: ModelSpec, loops: int, number_bytes: float, reads: int = 1
) -> tuple[Counter[tuple[int | None, int | None]], int]:
    """Bytes per token by (window, the most slots for generated tokens), and the bytes of all recurrent states."""
    tracks = Counter[tuple[int | None, int | None]]()
    state = 0
    for stage, count in zip(spec.stages, stage_loops(spec, loops, reads), strict=True):
        for store in stores(stage, residual=number_bytes == ANCHOR):
            size = bytes_in(store, store.size, number_bytes)
            for track in store.written_tracks(1 if spec.in_place else count):  # in place, each loop uses the same slots
                if store.kv:
                    tracks[store.window, _most_generated(store, track, count)] += size
                else:
                    state += size
    return tracks, state


def _most_generated(store: Store, track: int, loops: int) -> int | None:
    if store.recent_window and track in store.recent_loops(loops):
        # The deepest entry of a token that leaves early stays, in the last loop's stead, and may begin a page.
        return store.recent_window + PAGE_SLOTS
    return 0 if store.merges_generated and track else None
