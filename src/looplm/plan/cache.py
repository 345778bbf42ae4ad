"""The bytes of a sequence's cache."""

import functools
from collections import Counter

from looplm.spec import ModelSpec
from looplm.spec.cache import stage_loops, stores

PAGE_SLOTS = 16  # the engine hands out keys and values by the page
STATE_NUMBER_BYTES = 4  # recurrent states are float32 at any precision


def cache_bytes(
    spec: ModelSpec,
    number_bytes: int,
    prompt: int,
    generated: int = 0,
    loops: int | None = None,
    in_flight: int = 0,
    guesses: int = 0,
) -> int:
    """The most that a sequence can hold, with that many prompt tokens in flight and that many guesses."""
    tracks, state = _tracks(spec, loops or spec.loops)
    total = (2 + guesses) * state * STATE_NUMBER_BYTES  # a token's state is written before the last one is freed
    for (window, holds_generated), size in tracks.items():
        slots = prompt + generated * holds_generated
        slots = (min(slots, window + in_flight) if window else slots) + guesses
        total += -(-slots // PAGE_SLOTS) * PAGE_SLOTS * size * number_bytes
    return total


def kv_bytes_per_token(spec: ModelSpec, number_bytes: int = 2, loops: int | None = None) -> int:
    """What each generated token adds to a long sequence. Windows and recurrent states have stopped growing by then."""
    return _tracks(spec, loops or spec.loops)[0][None, True] * number_bytes


@functools.lru_cache(maxsize=64)  # the engine asks at every step while a request waits
def _tracks(spec: ModelSpec, loops: int) -> tuple[Counter[tuple[int | None, bool]], int]:
    """Numbers per token by (window, whether generated tokens take slots), and the numbers of all recurrent states."""
    tracks, state = Counter[tuple[int | None, bool]](), 0
    for stage, count in zip(spec.stages, stage_loops(spec, loops), strict=True):
        for store in stores(stage):
            size = store.size
            for track in store.tracks(count):
                if store.kv:
                    tracks[store.window, not (store.merges_generated and track)] += size
                else:
                    state += size
    return tracks, state
