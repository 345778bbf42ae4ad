"""Attention over a paged cache.

A task takes one KV head for one team: neighbouring rows of one sequence. It walks their positions a BLOCK at a time,
gathers that block's slots, and folds it into each query's running softmax, as FlashAttention does. Rows that see the
same slots share the reading. When they are many, as in a prompt, the block is first staged in the form that multiplies
fastest.

`size` is the bytes of a cached number: see `ops.records`.
"""

from collections.abc import Callable

import numpy as np

from looplm.ops.cpu.attention_block import bias, gather, rows_alike, slot_at
from looplm.ops.cpu.attention_tile import (
    BLOCK,
    MASS,
    PEAK,
    STAGED_QUERIES,
    STATE_EXTRA,
    add_staged_values,
    add_values,
    score,
    score_staged,
    stage,
    weigh,
)
from looplm.ops.cpu.kernel import Floats, Longs, helper
from looplm.ops.cpu.residual_cache import mix, unpack
from looplm.ops.cpu.scalar import address_of, ahead, f32, on_stack, pointer, prefetch
from looplm.ops.paging import POSITION, TABLE, TEAM_ROWS, VIEW_WORDS
from looplm.ops.records import ANCHOR, DIFFERENCE, PAGE_SLOTS, mixed_together, record_bytes

_TEAM_QUERIES = 56  # enough to make staging a small part of the work, and few enough to leave tasks for many threads
_WORTH_STAGING = 16  # queries


def team_rows(group: int) -> int:
    return max(TEAM_ROWS, _TEAM_QUERIES // group)


@helper
def _tile_queries(left: int) -> int:
    return 4 if left >= 4 else 2 if left >= 2 else 1


@helper
def _scale_scores(scores: Floats, queries: int, slots: Longs, offset: int) -> None:
    """By the step that each int8 record has at `offset`."""
    steps = on_stack(BLOCK, np.float32)
    for key in range(BLOCK):
        steps[key] = pointer(slots[key] + offset, np.float32)[0]
    for query in range(queries):
        for key in range(BLOCK):
            scores[query * BLOCK + key] *= steps[key]


def attend(
    head_dim: int, size: float, group: int, heads: int = 0, rank: int = 0, extent: int = 0
) -> Callable[..., None]:
    """One KV head for one team. `group` query heads share each KV head.

    With a `rank` the scores have a bias, whose states and then sinks follow the queries of all `heads` in `q`.
    """
    bias_floats = heads * head_dim
    sink_floats = heads * (head_dim + rank)
    state_floats = head_dim + STATE_EXTRA
    scale = head_dim**-0.5
    head_bytes = PAGE_SLOTS * record_bytes(head_dim, size)
    all_query_floats = team_rows(group) * group * head_dim
    all_state_floats = team_rows(group) * group * state_floats
    all_score_floats = team_rows(group) * group * BLOCK
    block_floats = BLOCK * 2 * head_dim
    is_packed = size == ANCHOR
    tile_size = 4 if is_packed else size
    unpacked_floats = block_floats if is_packed else 1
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
        offsets: Longs,  # of this visit's records from a slot, and of its differences
        window: int,
        profiles: Floats,
        differences: Longs,
    ) -> None:
        head = task // teams[0]
        team = task % teams[0]
        first = team_starts[team]
        rows = team_starts[team + 1] - team_starts[team]
        offset = offsets[0] + head * head_bytes
        difference_offset = offsets[1] + head * PAGE_SLOTS * difference_bytes
        column = 4 * head * group * head_dim
        queries = on_stack(all_query_floats, np.float32)
        states = on_stack(all_state_floats, np.float32)
        scores = on_stack(all_score_floats, np.float32)
        slots = on_stack(BLOCK, np.int64)
        places = on_stack(BLOCK, np.int64)
        biases = on_stack(BLOCK, np.float32)
        staged = on_stack(block_floats, np.float32)
        unpacked = on_stack(unpacked_floats, np.float32)

        earliest = 1 << 62  # of the positions that some row sees
        latest = 0
        for row in range(rows):
            position = views[(first + row) * VIEW_WORDS + POSITION]
            earliest = min(earliest, max(0, position + 1 - window))
            latest = max(latest, position)
            source = pointer(q + (first + row) * q_stride + column, np.float32)
            for i in range(group * head_dim):
                queries[row * group * head_dim + i] = source[i] * f32(scale)
        if is_packed:
            mix(queries, rows * group * head_dim, mixed_channels)
        for i in range(rows * group * state_floats):
            states[i] = 0
        for query in range(rows * group):
            state = ahead(states, query * state_floats)
            state[head_dim + PEAK] = -3e38
            if rank:  # the sink is the first key
                own = pointer(q + (first + query // group) * q_stride, np.float32)
                state[head_dim + PEAK] = own[sink_floats + head * group + query % group]
                state[head_dim + MASS] = 1

        # With its last block it fetches the next team's first, which a short context would otherwise wait for.
        next_table = views[team_starts[(team + 1) % teams[0]] * VIEW_WORDS + TABLE]
        for start in range(earliest // BLOCK * BLOCK, latest + 1, BLOCK):
            end_row = 0
            while end_row < rows:
                row = end_row
                view = ahead(views, (first + row) * VIEW_WORDS)
                end_row += rows_alike(view, rows - row, start, window)
                keys = gather(slots, places, view, start, window)
                if not keys:
                    continue
                upcoming = view[TABLE] + 8 * (start + BLOCK) if start + BLOCK <= latest else next_table
                if is_packed:  # the slots then point to float32 records on the stack
                    later = ahead(differences, (first + row) * VIEW_WORDS)
                    for key in range(keys):
                        prefetch(pointer(upcoming, np.int64)[key] + offset, anchor_bytes)
                        difference = 0
                        if later[TABLE]:
                            next_difference = pointer(later[TABLE], np.int64)[start + BLOCK + key]
                            prefetch(next_difference + difference_offset, difference_bytes)
                            difference = slot_at(later, start + places[key])
                        record = address_of(unpacked) + key * 8 * head_dim
                        unpack(head_dim, record, slots[key] + offset, difference and difference + difference_offset)
                        slots[key] = record - offset
                    for spare in range(keys, BLOCK):
                        slots[spare] = slots[0]
                    upcoming = address_of(slots)
                block = address_of(slots), keys, upcoming, offset
                count = (end_row - row) * group
                own_queries = ahead(queries, row * group * head_dim)
                own_states = ahead(states, row * group * state_floats)
                in_staged_tiles = count - count % STAGED_QUERIES if count >= _WORTH_STAGING else 0

                if in_staged_tiles:
                    stage(head_dim, tile_size, block, staged)
                for query in range(0, in_staged_tiles, STAGED_QUERIES):
                    score_staged(head_dim, staged, ahead(own_queries, query * head_dim), ahead(scores, query * BLOCK))
                query = in_staged_tiles
                while query < count:
                    tile = _tile_queries(count - query)
                    tile_queries = ahead(own_queries, query * head_dim)
                    score(head_dim, tile_size, block, tile, tile_queries, ahead(scores, query * BLOCK))
                    query += tile

                if size == 1:
                    _scale_scores(scores, count, slots, offset + 2 * head_dim)
                for query in range(count if rank else 0):
                    own_row = first + row + query // group
                    own = pointer(q + own_row * q_stride, np.float32)
                    bias_state = ahead(own, bias_floats + (head * group + query % group) * rank)
                    bias(biases, bias_state, profiles, rank, extent, views[own_row * VIEW_WORDS + POSITION] - start)
                    for key in range(keys):
                        scores[query * BLOCK + key] += biases[places[key]]
                for query in range(count):
                    weigh(keys, ahead(scores, query * BLOCK), ahead(own_states, query * state_floats + head_dim))
                if size == 1:
                    _scale_scores(scores, count, slots, offset + 2 * head_dim + 4)

                for query in range(0, in_staged_tiles, STAGED_QUERIES):
                    tile_states = ahead(own_states, query * state_floats)
                    add_staged_values(head_dim, staged, keys, ahead(scores, query * BLOCK), tile_states)
                query = in_staged_tiles
                while query < count:
                    tile = _tile_queries(count - query)
                    tile_states = ahead(own_states, query * state_floats)
                    add_values(head_dim, tile_size, block, tile, ahead(scores, query * BLOCK), tile_states)
                    query += tile

        # Divide each weighted sum by its sum of weights.
        for query in range(rows * group):
            state = ahead(states, query * state_floats)
            target = pointer(out + (first + query // group) * out_stride + column, np.float32)
            mass = state[head_dim + MASS]
            share = f32(1) / mass if mass != 0 else f32(0)
            if is_packed:
                mix(state, head_dim, mixed_channels)
            for i in range(head_dim):
                target[query % group * head_dim + i] = state[i] * share

    return kernel
