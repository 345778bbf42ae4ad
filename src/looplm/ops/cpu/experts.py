"""Kernels that send rows to experts and bring them back. A pair is one row's visit to one of its experts.

`route` picks the pairs, `sort_pairs` orders them by expert, and `dispatch` copies the rows into that order. The linear
kernel then reads each busy expert's weights once, and `combine` sums each row's results.
"""

import numpy as np

from looplm.ops.cpu.kernel import Floats, Longs
from looplm.ops.cpu.scalar import exp, f32, pointer


def route(
    chosen: Longs, weights: Floats, scores: Floats, ranking: Floats, experts: int, top_k: int, renormalize: int
) -> None:
    """One row's best experts by `ranking`, best first, and their weights by `scores`."""
    for expert in range(experts):  # an insertion sort of the best so far
        rank = min(expert, top_k)
        while rank > 0 and ranking[expert] > ranking[chosen[rank - 1]]:
            if rank < top_k:
                chosen[rank] = chosen[rank - 1]
            rank -= 1
        if rank < top_k:
            chosen[rank] = expert
    best = scores[chosen[0]]
    for i in range(top_k if renormalize else experts):
        best = max(best, scores[chosen[i] if renormalize else i])
    mass = f32(0)
    for i in range(top_k if renormalize else experts):
        mass += exp(scores[chosen[i] if renormalize else i] - best)
    for rank in range(top_k):
        weights[rank] = exp(scores[chosen[rank]] - best) / mass


def sort_pairs(
    places: Longs, segments: Longs, busy: Longs, starts: Longs, chosen: Longs, rows: Longs, experts: int, top_k: int
) -> None:
    """Give each pair a place, such that an expert's pairs stand together, and list the busy experts' segments."""
    for expert in range(experts):
        starts[expert] = 0
    for pair in range(rows[0] * top_k):
        starts[chosen[pair]] += 1
    first = 0
    busy[0] = 0
    for expert in range(experts):
        count = starts[expert]
        starts[expert] = first
        if count:
            segments[3 * busy[0]] = expert
            segments[3 * busy[0] + 1] = first
            segments[3 * busy[0] + 2] = count
            busy[0] += 1
        first += count
    for pair in range(rows[0] * top_k):
        places[pair] = starts[chosen[pair]]
        starts[chosen[pair]] += 1


def dispatch(pairs: int, stride: int, places: Longs, x: Longs, top_k: int) -> None:
    """Copy one row to the places of its pairs."""
    for rank in range(top_k):
        target = pointer(pairs + places[rank] * stride, np.int64)
        for i in range(stride // 8):
            target[i] = x[i]


def combine(out: Floats, pairs: int, stride: int, places: Longs, weights: Floats, top_k: int, width: int) -> None:
    for i in range(width):
        out[i] = 0
    for rank in range(top_k):
        source = pointer(pairs + places[rank] * stride, np.float32)
        weight = weights[rank]
        for i in range(width):
            out[i] += weight * source[i]
