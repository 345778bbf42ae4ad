"""Attention over a paged cache.

`write` stores each row's key and value in its slot. `attend` then takes one KV head for one team: up to TEAM_ROWS rows
of one sequence. It walks their positions a BLOCK at a time, gathers that block's slots, and folds it into each query's
running softmax, as FlashAttention does. Where all rows see the same slots, they share the reading.

`size` is the bytes of a cached number: see `ops.records`. Of a residual cache, each block of records is unpacked
on the stack, once for all the queries that read it.
"""

from collections.abc import Callable

import numpy as np

from looplm.ops.cpu.attention_tile import BLOCK, STATE_EXTRA, attend_tile
from looplm.ops.cpu.kernel import Floats, Longs, helper
from looplm.ops.cpu.residual_cache import mix, unpack
from looplm.ops.cpu.scalar import address_of, ahead, bits_of, f32, from_bits, narrow, on_stack, pointer, prefetch
from looplm.ops.paging import POSITION, SETTLED, SLOT, TABLE, TAIL, TEAM_ROWS, VIEW_WORDS
from looplm.ops.records import ANCHOR, DIFFERENCE, PAGE_SLOTS, mixed_together, record_bytes


@helper
def _store_levels(levels: int, scale: int, source: Floats, count: int) -> None:
    largest = np.int32(0)
    for i in range(count):  # ordered as integers, and a NaN wins
        largest = max(largest, np.int32(bits_of(source[i]) & 0x7FFFFFFF))
    step = from_bits(largest) / f32(127)
    inverse = f32(1) / max(step, f32(1e-30))
    pointer(scale, np.float32)[0] = step
    for i in range(count):
        pointer(levels, np.int8)[i] = np.int32(np.rint(source[i] * inverse))


def write(head_dim: int, size: int) -> Callable[..., None]:
    head_bytes = PAGE_SLOTS * record_bytes(head_dim, size)

    def kernel(view: Longs, k: Floats, v: Floats, offset: int, heads: int) -> None:
        for head in range(heads if view[SLOT] else 0):
            record = view[SLOT] + offset + head * head_bytes
            for part in range(2):
                source = ahead(v if part else k, head * head_dim)
                if size == 1:
                    _store_levels(record + part * head_dim, record + 2 * head_dim + 4 * part, source, head_dim)
                    continue
                for i in range(head_dim):
                    if size == 4:
                        pointer(record, np.float32)[part * head_dim + i] = source[i]
                    else:
                        pointer(record, np.uint16)[part * head_dim + i] = narrow(source[i])

    return kernel


@helper
def _slot(view: Longs, position: int) -> int:
    if position < view[SETTLED]:
        return pointer(view[TABLE], np.int64)[position]
    return pointer(view[TAIL], np.int64)[position - view[SETTLED]]


@helper
def _gather(slots: Longs, places: Longs, view: Longs, start: int, window: int) -> int:
    """List the slots that a row sees in the block of positions from `start`, and their places in it. Count them."""
    count = 0
    for position in range(max(start, view[POSITION] + 1 - window), min(start + BLOCK, view[POSITION] + 1)):
        slots[count] = _slot(view, position)
        places[count] = position - start
        count += slots[count] != 0  # with no branch, a hole is overwritten by the next slot
    for spare in range(count, BLOCK):  # the tile reads whole vectors of keys, and masks their scores
        slots[spare] = slots[0]
    return count


def laid_out(profiles: np.ndarray) -> np.ndarray:
    """A bias's profiles as `attend` reads them: the furthest distance first, with a BLOCK of zeros at each end."""
    return np.pad(profiles[:, ::-1], ((0, 0), (BLOCK, BLOCK)))


@helper
def _bias(out: Floats, state: Floats, profiles: Floats, rank: int, extent: int, distance: int) -> None:
    """Of one query, for each position of a block whose first lies `distance` back."""
    for i in range(BLOCK):
        out[i] = 0
    if 0 <= distance < extent + BLOCK:
        for part in range(rank):
            profile = ahead(profiles, part * (extent + 2 * BLOCK) + BLOCK + extent - 1 - distance)
            share = state[part]
            for i in range(BLOCK):
                out[i] += share * profile[i]


def attend(
    head_dim: int, size: float, group: int, heads: int = 0, rank: int = 0, extent: int = 0
) -> Callable[..., None]:
    """One KV head for one team. `group` query heads share each KV head.

    With a `rank` the scores have a bias, whose states and then sinks follow the queries of all `heads` in `q`.
    """
    biased = int(rank > 0)
    bias_floats = heads * head_dim
    sink_floats = heads * (head_dim + rank)
    state_floats = head_dim + STATE_EXTRA
    scale = head_dim**-0.5
    head_bytes = PAGE_SLOTS * record_bytes(head_dim, size)
    all_query_floats = TEAM_ROWS * group * head_dim
    all_state_floats = TEAM_ROWS * group * state_floats
    score_floats = 4 * BLOCK
    is_packed = size == ANCHOR
    tile_size = 4 if is_packed else size
    unpacked_floats = BLOCK * 2 * head_dim if is_packed else 1
    anchor_bytes = record_bytes(head_dim, size)
    difference_bytes = record_bytes(head_dim, DIFFERENCE) if is_packed else 0
    mixed_channels = mixed_together(head_dim)

    def kernel(
        task: int,
        views: Longs,
        team_starts: Longs,
        teams: Longs,
        q: int,
        q_stride: int,
        out: int,
        out_stride: int,
        block_offset: int,
        window: int,
        profiles: Floats,
        differences: Longs,
    ) -> None:
        head = task // teams[0]
        team = task % teams[0]
        first = team_starts[team]
        rows = team_starts[team + 1] - team_starts[team]
        offset = block_offset + head * head_bytes
        difference_offset = offset // anchor_bytes * difference_bytes
        column = 4 * head * group * head_dim
        queries = on_stack(all_query_floats, np.float32)
        states = on_stack(all_state_floats, np.float32)
        scores = on_stack(score_floats, np.float32)
        slots = on_stack(BLOCK, np.int64)
        places = on_stack(BLOCK, np.int64)
        by_place = on_stack(BLOCK, np.float32)
        biases = on_stack(score_floats, np.float32)
        unpacked = on_stack(unpacked_floats, np.float32)

        # All rows see the same slots from common_start to common_end; some row sees one from `earliest` to `latest`.
        common_start = 0
        common_end = 1 << 62
        earliest = 1 << 62
        latest = 0
        for row in range(rows):
            view = ahead(views, (first + row) * VIEW_WORDS)
            oldest = max(0, view[POSITION] + 1 - window)
            common_start = max(common_start, oldest)
            common_end = min(common_end, view[SETTLED], view[POSITION] + 1)
            earliest = min(earliest, oldest)
            latest = max(latest, view[POSITION])
            source = pointer(q + (first + row) * q_stride + column, np.float32)
            for i in range(group * head_dim):
                queries[row * group * head_dim + i] = source[i] * f32(scale)
        if is_packed:
            mix(queries, rows * group * head_dim, mixed_channels)
        for i in range(rows * group * state_floats):
            states[i] = 0
        for query in range(rows * group):
            states[query * state_floats + head_dim] = -3e38  # the largest score so far
            if biased:  # the sink is the first key
                own = pointer(q + (first + query // group) * q_stride, np.float32)
                states[query * state_floats + head_dim] = own[sink_floats + head * group + query % group]
                states[query * state_floats + head_dim + 1] = 1

        # With its last block it fetches the next team's first, which a short context would otherwise wait for.
        next_table = views[team_starts[(team + 1) % teams[0]] * VIEW_WORDS + TABLE]
        for start in range(earliest // BLOCK * BLOCK, latest + 1, BLOCK):
            together = rows if common_start <= start and start + BLOCK <= common_end else 1
            for row in range(0, rows, together):
                view = ahead(views, (first + row) * VIEW_WORDS)
                keys = _gather(slots, places, view, start, window)
                upcoming = view[TABLE] + 8 * (start + BLOCK) if start + BLOCK <= latest else next_table
                if is_packed:
                    later = ahead(differences, (first + row) * VIEW_WORDS)
                    for key in range(keys):
                        prefetch(pointer(upcoming, np.int64)[key] + offset, anchor_bytes)
                        difference = 0
                        if later[TABLE]:
                            prefetch(
                                pointer(later[TABLE], np.int64)[start + BLOCK + key] + difference_offset,
                                difference_bytes,
                            )
                            difference = _slot(later, start + places[key])
                        record = address_of(unpacked) + key * 8 * head_dim
                        unpack(head_dim, record, slots[key] + offset, difference and difference + difference_offset)
                        slots[key] = record - offset
                    for spare in range(keys, BLOCK):
                        slots[spare] = slots[0]
                    upcoming = address_of(slots)
                query = row * group
                end = (row + together) * group
                while keys and query < end:
                    count = 4 if end - query >= 4 else 2 if end - query >= 2 else 1
                    for each in range(query, query + count * biased):
                        own = pointer(q + (first + each // group) * q_stride, np.float32)
                        bias_state = ahead(own, bias_floats + (head * group + each % group) * rank)
                        distance = views[(first + each // group) * VIEW_WORDS + POSITION] - start
                        _bias(by_place, bias_state, profiles, rank, extent, distance)
                        for key in range(keys):
                            biases[(each - query) * BLOCK + key] = by_place[places[key]]
                    tile = address_of(queries) + 4 * query * head_dim, address_of(states) + 4 * query * state_floats
                    arguments = (
                        *tile,
                        address_of(slots),
                        keys,
                        upcoming,
                        offset,
                        address_of(scores),
                        address_of(biases),
                    )
                    attend_tile(head_dim, tile_size, biased, count, arguments)
                    query += count

        # Divide each weighted sum by its sum of weights.
        for query in range(rows * group):
            state = ahead(states, query * state_floats)
            target = pointer(out + (first + query // group) * out_stride + column, np.float32)
            share = f32(1) / state[head_dim + 1] if state[head_dim + 1] != 0 else f32(0)
            if is_packed:
                mix(state, head_dim, mixed_channels)
            for i in range(head_dim):
                target[query % group * head_dim + i] = state[i] * share

    return kernel
