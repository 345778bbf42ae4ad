"""What rows see of one BLOCK of positions: which slots, who shares them, and the bias on their scores."""

import numpy as np

from looplm.ops.cpu.attention_tile import BLOCK
from looplm.ops.cpu.kernel import Floats, Longs, helper
from looplm.ops.cpu.scalar import ahead, pointer
from looplm.ops.paging import POSITION, SETTLED, TABLE, TAIL, VIEW_WORDS


@helper
def slot_at(view: Longs, position: int) -> int:
    if position < view[SETTLED]:
        return pointer(view[TABLE], np.int64)[position]
    return pointer(view[TAIL], np.int64)[position - view[SETTLED]]


@helper
def _seen(view: Longs, start: int, window: int) -> tuple[int, int]:
    """The range of positions that a row sees in the block from `start`."""
    return max(start, view[POSITION] + 1 - window), min(start + BLOCK, view[POSITION] + 1)


@helper
def rows_alike(view: Longs, rows: int, start: int, window: int) -> int:
    """How many of the `rows` from `view` on see just what the first one does. They have one table."""
    first, end = _seen(view, start, window)
    for row in range(1, rows):
        other = ahead(view, row * VIEW_WORDS)
        if _seen(other, start, window) != (first, end):
            return row
        for position in range(max(first, min(view[SETTLED], other[SETTLED])), end):
            if slot_at(view, position) != slot_at(other, position):
                return row
    return rows


@helper
def gather(slots: Longs, places: Longs, view: Longs, start: int, window: int) -> int:
    """List the slots that a row sees in the block, and their places in it. Count them."""
    first, end = _seen(view, start, window)
    count = 0
    for position in range(first, end):
        slots[count] = slot_at(view, position)
        places[count] = position - start
        count += slots[count] != 0  # with no branch, a hole is overwritten by the next slot
    for spare in range(count, BLOCK):  # the tiles read whole vectors of keys, and mask their scores
        slots[spare] = slots[0]
    return count


def laid_out(profiles: np.ndarray) -> np.ndarray:
    """A bias's profiles as `bias` reads them: the furthest distance first, with a BLOCK of zeros at each end."""
    return np.pad(profiles[:, ::-1], ((0, 0), (BLOCK, BLOCK)))


@helper
def bias(out: Floats, state: Floats, profiles: Floats, rank: int, extent: int, distance: int) -> None:
    """Of one query, for each position of a block whose first lies `distance` back."""
    for i in range(BLOCK):
        out[i] = 0
    if 0 <= distance < extent + BLOCK:
        for part in range(rank):
            profile = ahead(profiles, part * (extent + 2 * BLOCK) + BLOCK + extent - 1 - distance)
            share = state[part]
            for i in range(BLOCK):
                out[i] += share * profile[i]
