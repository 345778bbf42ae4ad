"""The inner loops of attention, for a few queries and one block: score the keys, weigh the scores, add the values.

A query's state is its weighted sum of values, then the numbers of its running softmax. Every sum has one fixed order,
so a query's result is the same to the bit whichever queries share the tile, and whether or not the block is staged.

A staged block is in float32: the keys as [channel, key], then the values as [key, channel].
"""

import math
from collections.abc import Callable
from itertools import batched, product
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from looplm.ops.cpu.emit import F32, I8, I32, I64, Emitter, addresses_of, filled, vector
from looplm.ops.cpu.target import LANES

BLOCK = 32  # keys
# A running softmax: the largest score so far, the sum of weights, and what the newest block multiplies older sums by.
PEAK, MASS, SHRINK = range(3)
STATE_EXTRA = 16  # floats after a state's sum; a whole cache line keeps the next state aligned
_SUMS = 16 if LANES == 16 else 8  # vectors that can stay in registers
_TILE_QUERIES = (4, 2, 1)
STAGED_QUERIES = _SUMS // 2
type Cells = dict[tuple[int, int], ir.Value]  # (query, key) -> a vector of sums


class _Records(NamedTuple):
    """A block where it lies in the cache. The last four fields are what a kernel passes as `block`."""

    e: Emitter
    head_dim: int
    size: int  # bytes of a number
    slots: ir.Value  # BLOCK of them
    keys: ir.Value  # how many of those count
    upcoming: ir.Value  # BLOCK slots to prefetch
    offset: ir.Value  # of the head's record from a slot

    def address(self, table: ir.Value, key: ir.Value, later: int = 0) -> ir.Value:
        return self.e.b.add(self.e.load(I64, self.e.step(table, key, 8), 8 * later), self.offset)

    def numbers(self, address: ir.Value, at: int) -> ir.Value:
        lanes = _lanes(self.head_dim)
        if self.size == 1:
            return self.e.b.sitofp(self.e.load(vector(I8, lanes), address, at), vector(F32, lanes))
        return self.e.load_floats(lanes, self.size, address, at * self.size)

    def prefetch(self, key: ir.Value, later: int, start: int, end: int) -> None:
        """Those numbers of an upcoming record. An int8 record's steps follow its last."""
        steps = 8 if self.size == 1 and end == 2 * self.head_dim else 0
        self.e.prefetch(self.address(self.upcoming, key, later), (end - start) * self.size + steps, start * self.size)


def _records(b: ir.IRBuilder, head_dim: Any, size: Any, block: ir.Value) -> _Records:
    fields = [b.extract_value(block, index) for index in range(4)]
    return _Records(Emitter(b), head_dim.literal_value, size.literal_value, *fields)


def _lanes(head_dim: int) -> int:
    return math.gcd(LANES, head_dim)


def _sum_each(e: Emitter, vectors: list[ir.Value]) -> ir.Value:
    """A vector whose lane i is the sum of vectors[i]. Each round adds the upper half of the lanes to the lower."""
    lanes = len(vectors)
    width = lanes
    while width > 1:
        low = [lane for lane in range(2 * lanes) if lane % width < width // 2]
        high = [lane + width // 2 for lane in low]
        pairs = zip(vectors[0::2], vectors[1::2], strict=True)
        vectors = [e.sum(e.pick(x, y, low), e.pick(x, y, high)) for x, y in pairs]
        width = width // 2
    return vectors[0]


def _fold(e: Emitter, values: ir.Value, operator: Any) -> ir.Value:
    while values.type.count > 1:
        half = values.type.count // 2
        values = operator(e.pick(values, values, range(half)), e.pick(values, values, range(half, 2 * half)))
    return e.b.extract_element(values, I32(0))


def _add_product(e: Emitter, sums: Cells, cell: tuple[int, int], q: ir.Value, k: ir.Value) -> None:
    sums[cell] = e.math("fmuladd", q, k, sums[cell]) if cell in sums else e.product(q, k)


def _emit_scores(records: _Records, count: int, queries: ir.Value, scores: ir.Value) -> None:
    """Each lane sums its own channels, and then the lanes are summed."""
    e = records.e
    b = e.b
    head_dim = records.head_dim
    lanes = _lanes(head_dim)
    at_once = lanes // count  # keys, so that their scores fill one vector
    with e.repeat(b.sdiv(b.add(records.keys, I64(at_once - 1)), I64(at_once))) as index:
        first = b.mul(index, I64(at_once))
        sums: Cells = {}
        for key in range(at_once):
            address = records.address(records.slots, first, key)
            records.prefetch(first, key, 0, head_dim)
            for channel in range(0, head_dim, lanes):
                k = records.numbers(address, channel)
                for query in range(count):
                    q = e.load(k.type, queries, 4 * (query * head_dim + channel))
                    _add_product(e, sums, (query, key), q, k)
        products = _sum_each(e, [sums[cell] for cell in sorted(sums)])
        for query in range(count):
            own = e.pick(products, products, range(query * at_once, (query + 1) * at_once))
            e.store(own, e.step(scores, first, 4), 4 * BLOCK * query)


def _emit_stage(records: _Records, staged: ir.Value) -> None:
    e = records.e
    head_dim = records.head_dim
    lanes = _lanes(head_dim)
    with e.repeat(BLOCK // lanes) as index, e.repeat(head_dim // lanes) as chunk:
        first = e.b.mul(index, I64(lanes))
        addresses = [records.address(records.slots, first, key) for key in range(lanes)]
        square = [records.numbers(e.step(address, chunk, lanes * records.size), 0) for address in addresses]
        corner = e.step(e.step(staged, chunk, 4 * lanes * BLOCK), first, 4)
        for channel, keys in enumerate(e.transposed(square)):
            e.store(keys, corner, 4 * BLOCK * channel)
    with e.repeat(records.keys) as key:
        records.prefetch(key, 0, 0, 2 * head_dim)
        address = records.address(records.slots, key)
        for channel in range(0, head_dim, lanes):
            value = records.numbers(address, head_dim + channel)
            e.store(value, e.step(staged, key, 4 * head_dim), 4 * (BLOCK * head_dim + channel))


def _emit_staged_scores(e: Emitter, head_dim: int, staged: ir.Value, queries: ir.Value, scores: ir.Value) -> None:
    """Here a lane is a key. The channels that `_emit_scores` gives to one lane are summed in one turn of a loop."""
    turns = _lanes(head_dim)
    floats = vector(F32, LANES)
    cells = list(product(range(STAGED_QUERIES), (0, LANES)))
    partial = e.b.ptrtoint(e.room(vector(F32, turns * len(cells) * LANES)), I64)  # [cell, turn, key]
    with e.repeat(BLOCK // (2 * LANES)) as part:
        with e.repeat(turns) as turn:
            keys = e.step(e.step(staged, part, 8 * LANES), turn, 4 * BLOCK)
            sums: Cells = {}
            for channel in range(0, head_dim, turns):
                k = {key: e.load(floats, keys, 4 * (channel * BLOCK + key)) for key in (0, LANES)}
                for query in range(STAGED_QUERIES):
                    q = e.splat(e.load(F32, e.step(queries, turn, 4), 4 * (query * head_dim + channel)), LANES)
                    for key in k:
                        _add_product(e, sums, (query, key), q, k[key])
            for index, cell in enumerate(cells):
                e.store(sums[cell], e.step(partial, turn, 4 * LANES), 4 * LANES * turns * index)
        for index, (query, key) in enumerate(cells):
            terms = [e.load(floats, partial, 4 * LANES * (turns * index + turn)) for turn in range(turns)]
            while half := len(terms) // 2:  # in the order of `_sum_each`
                terms = [e.sum(terms[i], terms[i + half]) for i in range(half)]
            e.store(terms[0], e.step(scores, part, 8 * LANES), 4 * (BLOCK * query + key))


def _emit_weights(e: Emitter, keys: ir.Value, scores: ir.Value, softmax: ir.Value) -> None:
    """Turn one query's scores into weights below the new maximum. What was summed before must shrink to match."""
    b = e.b
    block = vector(F32, BLOCK)
    present = b.icmp_signed("<", vector(I32, BLOCK)(list(range(BLOCK))), e.splat(b.trunc(keys, I32), BLOCK))
    own = b.select(present, e.load(block, scores), filled(block, -math.inf))
    old_peak = e.load(F32, softmax, 4 * PEAK)
    peak = e.larger(_fold(e, own, e.larger), old_peak)
    weights = e.exp(b.fsub(own, e.splat(peak, BLOCK)))
    shrink = e.variable(F32(1))
    with b.if_then(b.fcmp_unordered("!=", peak, old_peak)):  # which is rare in a long context
        b.store(e.exp(b.fsub(old_peak, peak)), shrink)
    mass = e.math("fmuladd", e.load(F32, softmax, 4 * MASS), b.load(shrink), _fold(e, weights, e.sum))
    e.store(weights, scores)
    e.store(peak, softmax, 4 * PEAK)
    e.store(mass, softmax, 4 * MASS)
    e.store(b.load(shrink), softmax, 4 * SHRINK)


def _emit_values(
    e: Emitter,
    head_dim: int,
    count: int,
    keys: ir.Value,
    read: Callable[[ir.Value, tuple[int, ...]], list[ir.Value]],
    weights: ir.Value,
    states: ir.Value,
) -> None:
    """For as many channels at a time as the registers hold. `read` gives those of a key's value, in vectors."""
    lanes = _lanes(head_dim)
    state_bytes = 4 * (head_dim + STATE_EXTRA)
    for channels in batched(range(0, head_dim, lanes), _SUMS // count, strict=False):
        totals: Cells = {}
        for query, channel in product(range(count), channels):
            shrink = e.splat(e.load(F32, states, query * state_bytes + 4 * (head_dim + SHRINK)), lanes)
            old = e.load(shrink.type, states, query * state_bytes + 4 * channel)
            totals[query, channel] = e.variable(e.product(old, shrink))
        with e.repeat(keys) as key:
            values = read(key, channels)
            for query in range(count):
                weight = e.splat(e.load(F32, e.step(weights, key, 4), 4 * BLOCK * query), lanes)
                for channel, value in zip(channels, values, strict=True):
                    e.accumulate(totals[query, channel], weight, value)
        for (query, channel), total in totals.items():
            e.store(e.b.load(total), states, query * state_bytes + 4 * channel)


@intrinsic(prefer_literal=True)
def score(_: Any, head_dim: Any, size: Any, block: Any, count: Any, queries: Any, scores: Any) -> Any:
    """Write BLOCK scores for each of `count` queries: 4, 2 or 1."""

    def emit(_context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> None:
        records = _records(b, head_dim, size, args[2])
        for each in records.e.cases(args[3], _TILE_QUERIES):
            _emit_scores(records, each, *addresses_of(b, args[4:]))

    return types.void(head_dim, size, block, types.int64, queries, scores), emit


@intrinsic(prefer_literal=True)
def stage(_: Any, head_dim: Any, size: Any, block: Any, staged: Any) -> Any:
    def emit(_context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> None:
        _emit_stage(_records(b, head_dim, size, args[2]), b.ptrtoint(args[3], I64))

    return types.void(head_dim, size, block, staged), emit


@intrinsic(prefer_literal=True)
def score_staged(_: Any, head_dim: Any, staged: Any, queries: Any, scores: Any) -> Any:
    def emit(_context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> None:
        _emit_staged_scores(Emitter(b), head_dim.literal_value, *addresses_of(b, args[1:]))

    return types.void(head_dim, staged, queries, scores), emit


@intrinsic
def weigh(_: Any, keys: Any, scores: Any, softmax: Any) -> Any:
    def emit(_context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> None:
        _emit_weights(Emitter(b), args[0], *addresses_of(b, args[1:]))

    return types.void(types.int64, scores, softmax), emit


@intrinsic(prefer_literal=True)
def add_values(_: Any, head_dim: Any, size: Any, block: Any, count: Any, weights: Any, states: Any) -> Any:
    def emit(_context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> None:
        records = _records(b, head_dim, size, args[2])
        dim = records.head_dim

        def read(key: ir.Value, channels: tuple[int, ...]) -> list[ir.Value]:
            records.prefetch(key, 0, dim + channels[0], dim + channels[-1] + _lanes(dim))
            address = records.address(records.slots, key)
            return [records.numbers(address, dim + channel) for channel in channels]

        for each in records.e.cases(args[3], _TILE_QUERIES):
            _emit_values(records.e, dim, each, records.keys, read, *addresses_of(b, args[4:]))

    return types.void(head_dim, size, block, types.int64, weights, states), emit


@intrinsic(prefer_literal=True)
def add_staged_values(_: Any, head_dim: Any, staged: Any, keys: Any, weights: Any, states: Any) -> Any:
    def emit(_context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> None:
        e = Emitter(b)
        dim = head_dim.literal_value

        def read(key: ir.Value, channels: tuple[int, ...]) -> list[ir.Value]:
            address = e.step(b.ptrtoint(args[1], I64), key, 4 * dim)
            return [e.load(vector(F32, _lanes(dim)), address, 4 * (BLOCK * dim + channel)) for channel in channels]

        _emit_values(e, dim, STAGED_QUERIES, args[2], read, *addresses_of(b, args[3:]))

    return types.void(head_dim, staged, types.int64, weights, states), emit
