"""Runs a loop's blocks on the tokens that are still in it, and spends nothing on those that have left.

Each sequence's active tokens move to its front, in their order, and the batch is cut to the most that any has. Tokens
that have left fill up the shorter ones, and are masked. The carry and the halting rule still see whole sequences.
"""

import math
from dataclasses import replace
from functools import partial

from torch import Tensor

from looplm.model.packed_memory import Attend, Entries, Layout, PackedMemory, Subset, flat_places, pick, pick_rows
from looplm.model.rows import Blocks, Rows, State
from looplm.spec import StageSpec
from looplm.spec.cache import stores

_LENGTHS = 32  # that a batch may be cut to. PyTorch makes a kernel for each shape of product that it meets


def places_to_run(active: Tensor) -> Tensor | None:
    """[batch, token], or None if some sequence is so full that nothing would be saved."""
    length = active.shape[1]
    step = max(2, length // _LENGTHS)
    most = max(1, int(active.sum(1).max()))  # an empty loop runs too, since all ranks must make the same calls
    kept = step * math.ceil(most / step)
    if kept >= length:
        return None
    return active.argsort(dim=1, descending=True, stable=True)[:, :kept].contiguous()


class SkippingMemory(PackedMemory):
    def __init__(
        self,
        stage: StageSpec,
        layout: Layout,
        loop: int,
        active: Tensor,
        earlier: Entries,
        kernel: Attend,
        places: Tensor,
    ) -> None:
        self.places = places
        marks = layout.real, layout.document, layout.both_ways
        if any(store.fills_holes for store in stores(stage)):  # the tokens that have left are still read
            subset = Subset(places, partial(_among_zeros, places, active.shape[1]))
            own_layout = Layout(layout.position, *marks, subset)
        else:
            real, document, both_ways = (_picked(each, places) for each in marks)
            own_layout = Layout(pick(layout.position, places), real, document, both_ways)
            own_layout.reach = layout.reach
            active = pick(active, places)
        super().__init__(stage, own_layout, loop, active, earlier, exits=True, kernel=kernel)

    def through_blocks(
        self, active: Tensor, blocks: Blocks, hidden: Tensor, state: State, rows: Rows
    ) -> tuple[Tensor, State]:
        places = self.places
        own_rows = replace(rows, position=pick(rows.position, places), real=_picked(rows.real, places), rotations={})
        before = {name: pick_rows(value, places) for name, value in state.items()}
        result, after = super().through_blocks(
            pick(active, places), blocks, pick_rows(hidden, places), before, own_rows
        )
        changed = {name: _put(value, places, state[name]) for name, value in after.items() if value is not before[name]}
        return _put(result, places, hidden), state | changed


def _picked(x: Tensor | None, places: Tensor) -> Tensor | None:
    return None if x is None else pick(x, places)


def _put(x: Tensor, places: Tensor, whole: Tensor) -> Tensor:
    """`whole`, with the rows of `x` at their places."""
    flat = whole.flatten(0, 1).to(x.dtype)
    return flat.index_copy(0, flat_places(places, whole.shape[1]), x.flatten(0, 1)).view(whole.shape)


def _among_zeros(places: Tensor, length: int, x: Tensor) -> Tensor:
    return _put(x, places, x.new_zeros(len(x), length, x.shape[-1]))
