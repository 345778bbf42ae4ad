"""The inner loop of attention: a few queries against one block of keys and values, with a running softmax.

A query's state is its weighted sum of values, then its largest score and its sum of weights. Every sum has a fixed
order, so a query's result is the same to the bit whichever queries share the tile.
"""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from looplm.ops.cpu.emit import F32, I8, I32, I64, Emitter, filled, vector
from looplm.ops.cpu.target import LANES

BLOCK = 32  # keys
TILE_QUERIES = (4, 2, 1)
STATE_EXTRA = 16  # floats after a state's sum; a whole cache line keeps the next state aligned
type Cells = dict[tuple[int, int], ir.Value]  # (query, key) -> a vector of sums
_SUMS = 16 if LANES == 16 else 8  # vectors that can stay in registers


def _sum_each(e: Emitter, vectors: list[ir.Value]) -> ir.Value:
    """A vector whose lane i is the sum of vectors[i]."""
    lanes = len(vectors)
    width = lanes
    while width > 1:
        low = [lane for lane in range(2 * lanes) if lane % width < width // 2]
        high = [lane + width // 2 for lane in low]
        pairs = zip(vectors[0::2], vectors[1::2], strict=True)
        vectors = [e.b.fadd(e.pick(x, y, low), e.pick(x, y, high)) for x, y in pairs]
        width = width // 2
    return vectors[0]


def _fold(e: Emitter, values: ir.Value, operator: Any) -> ir.Value:
    while values.type.count > 1:
        half = values.type.count // 2
        values = operator(e.pick(values, values, range(half)), e.pick(values, values, range(half, 2 * half)))
    return e.b.extract_element(values, I32(0))


def _emit_tile(e: Emitter, head_dim: int, size: int, count: int, biased: int, args: list[ir.Value]) -> None:
    queries, states, records, keys, upcoming, offset, scores, biases = args
    b = e.b
    lanes = math.gcd(LANES, head_dim)
    state_bytes = 4 * (head_dim + STATE_EXTRA)
    chunks = head_dim // lanes
    floats = vector(F32, lanes)
    block = vector(F32, BLOCK)

    def record(table: ir.Value, key: ir.Value, later: int = 0) -> ir.Value:
        return b.add(e.load(I64, e.step(table, key, 8), 8 * later), offset)

    def numbers(address: ir.Value, at: int) -> ir.Value:
        if size == 1:
            return b.sitofp(e.load(vector(I8, lanes), address, at), floats)
        return e.load_floats(lanes, size, address, at * size)

    def scaled(x: ir.Value, address: ir.Value, part: int) -> ir.Value:
        """By the scale of a record's key (part 0) or value, if it has them."""
        return b.fmul(x, e.splat(e.load(F32, address, 2 * head_dim + 4 * part), lanes)) if size == 1 else x

    # Score each query against each key.
    at_once = lanes // count  # keys, so that their scores fill one vector
    with e.repeat(b.sdiv(b.add(keys, I64(at_once - 1)), I64(at_once))) as index:
        first = b.mul(index, I64(at_once))
        sums: Cells = {}
        for key in range(at_once):
            address = record(records, first, key)
            e.prefetch(record(upcoming, first, key), head_dim * size)
            for chunk in range(chunks):
                k = numbers(address, chunk * lanes)
                for query in range(count):
                    q = e.load(floats, queries, 4 * (query * head_dim + chunk * lanes))
                    sums[query, key] = e.math("fmuladd", q, k, sums[query, key]) if chunk else b.fmul(q, k)
            sums |= {(query, key): scaled(sums[query, key], address, 0) for query in range(count)}
        products = _sum_each(e, [sums[query, key] for query in range(count) for key in range(at_once)])
        for query in range(count):
            own = e.pick(products, products, range(query * at_once, (query + 1) * at_once))
            e.store(own, e.step(scores, first, 4), 4 * BLOCK * query)

    # Turn the scores into weights below the new maximum. What was summed before shrinks to match.
    present = b.icmp_signed("<", vector(I32, BLOCK)(list(range(BLOCK))), e.splat(b.trunc(keys, I32), BLOCK))
    shrinks = []
    for query in range(count):
        at = query * state_bytes + 4 * head_dim
        score = e.load(block, scores, 4 * BLOCK * query)
        if biased:
            score = b.fadd(score, e.load(block, biases, 4 * BLOCK * query), flags=("nsz",))  # never regrouped
        score = b.select(present, score, filled(block, -math.inf))
        old_peak = e.load(F32, states, at)
        peak = e.larger(_fold(e, score, e.larger), old_peak)
        weights = e.exp(b.fsub(score, e.splat(peak, BLOCK)))
        shrinks.append(e.exp(b.fsub(old_peak, peak)))
        e.store(weights, scores, 4 * BLOCK * query)
        e.store(peak, states, at)
        mass = e.math("fmuladd", e.load(F32, states, at + 4), shrinks[-1], _fold(e, weights, b.fadd))
        e.store(mass, states, at + 4)

    # Add the weighted values, for as many channels at a time as the registers hold.
    for start in range(0, chunks, _SUMS // count):
        part = range(start, min(chunks, start + _SUMS // count))
        places = {(query, chunk): query * state_bytes + 4 * chunk * lanes for query in range(count) for chunk in part}
        totals = {
            cell: e.variable(b.fmul(e.load(floats, states, at), e.splat(shrinks[cell[0]], lanes)))
            for cell, at in places.items()
        }
        with e.repeat(keys) as key:
            address = record(records, key)
            scale_bytes = 8 if size == 1 else 0
            e.prefetch(record(upcoming, key), len(part) * lanes * size + scale_bytes, (head_dim + start * lanes) * size)
            weights = [e.splat(e.load(F32, e.step(scores, key, 4), 4 * BLOCK * query), lanes) for query in range(count)]
            weights = [scaled(weight, address, 1) for weight in weights]
            for chunk in part:
                value = numbers(address, head_dim + chunk * lanes)
                for query in range(count):
                    e.accumulate(totals[query, chunk], weights[query], value)
        for cell, at in places.items():
            e.store(b.load(totals[cell]), states, at)


@intrinsic(prefer_literal=True)
def attend_tile(_: Any, head_dim: Any, size: Any, biased: Any, count: Any, arguments: Any) -> Any:
    """Update `count` queries, one of TILE_QUERIES. `size` is the bytes of a cached value.

    `arguments` is (queries, states, BLOCK slots, how many of them count, BLOCK slots to prefetch, the head's offset
    from a slot, room for scores, and what is added to those if `biased`).
    """

    def emit(_context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> None:
        e = Emitter(b)
        values = [b.extract_value(args[4], index) for index in range(len(arguments))]
        for queries in e.cases(args[3], TILE_QUERIES):
            _emit_tile(e, head_dim.literal_value, size.literal_value, queries, biased.literal_value, values)

    return types.void(head_dim, size, biased, types.int64, arguments), emit
