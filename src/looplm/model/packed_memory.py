"""`Memory` for whole sequences at once, [batch, position, ...], one loop after another.

Each pass through a stage has a memory of its own, made from what the pass before it left. So it can be recomputed.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from looplm.model.rows import Blocks, Rows, State
from looplm.ops import reference
from looplm.ops.interface import ScoreBias
from looplm.spec import StageSpec
from looplm.spec.axes.kv import PerLoopKv
from looplm.spec.cache import Store, stores
from looplm.util.errors import LooplmError

type Entries = dict[int, tuple[Tensor, Tensor]]  # visit -> the keys and values that a later loop may read
type Attend = Callable[[Tensor, Tensor, Tensor, int, Tensor | None], Tensor]

_FORGET = -20.0  # a log decay that leaves less of a state than float32 resolves


class Subset(NamedTuple):
    """The tokens that a pass runs, if they are not all that it reads: the others have left, or are in a cache."""

    places: Tensor  # [batch, token], in the whole sequences
    widen: Callable[[Tensor], Tensor]  # from [batch, token, channel] to [batch, position, channel]


class Layout:
    """Where the tokens stand. `real` is False at padding, and `document` numbers the texts that share a row.

    The tokens of a text that `both_ways` marks all see one another.
    """

    def __init__(
        self,
        position: Tensor,
        real: Tensor | None = None,
        document: Tensor | None = None,
        both_ways: Tensor | None = None,
        subset: Subset | None = None,
    ) -> None:
        self.position = position
        self.real = real
        self.document = document
        self.both_ways = both_ways
        self.subset = subset
        self.reach: int | None = position.shape[-1]  # no key lies this far back, if that is known
        self._visible: dict[int | None, Tensor | None] = {}

    def visible(self, window: int | None, present: Tensor | None) -> Tensor | None:
        """[..., query, key], or None for all earlier tokens."""
        if present is not self.real:
            return self._mask(window, present)
        if window not in self._visible:
            self._visible[window] = self._mask(window, present)
        return self._visible[window]

    def _mask(self, window: int | None, present: Tensor | None) -> Tensor | None:
        length = self.position.shape[-1]
        is_causal = self.document is None and self.both_ways is None and self.subset is None
        if present is None and is_causal and (window is None or window >= length):
            return None
        place = torch.arange(length, device=self.position.device)
        own_place = _of_queries(place, self.subset)
        visible = place <= own_place
        if self.both_ways is not None:
            visible = visible | (self.both_ways.unsqueeze(-2) & _of_queries(self.both_ways, self.subset))
        if window is not None:
            visible = visible & (self.position.unsqueeze(-2) > _of_queries(self.position, self.subset) - window)
        if self.document is not None:
            visible = visible & (self.document.unsqueeze(-2) == _of_queries(self.document, self.subset))
        if present is None:
            return visible
        return visible & present.unsqueeze(-2) | (place == own_place)  # no softmax over nothing


def pick(x: Tensor, places: Tensor) -> Tensor:
    """[batch, token], of a value for each position that all rows may share."""
    return x.expand(len(places), -1).gather(1, places)


def pick_rows(x: Tensor, places: Tensor) -> Tensor:
    """From [batch, position, channel] to [batch, token, channel]. It copies whole rows, which `gather` does not."""
    return x.flatten(0, 1).index_select(0, flat_places(places, x.shape[1])).unflatten(0, places.shape)


def flat_places(places: Tensor, length: int) -> Tensor:
    return (places + length * torch.arange(len(places), device=places.device).unsqueeze(1)).flatten()


def _of_queries(x: Tensor, subset: Subset | None) -> Tensor:
    """[..., query, 1], of a value for each position."""
    return (x if subset is None else pick(x, subset.places)).unsqueeze(-1)


def _widened(x: Tensor, subset: Subset | None) -> Tensor:
    return x if subset is None else subset.widen(x)


def _narrowed(x: Tensor, subset: Subset | None) -> Tensor:
    return x if subset is None else pick_rows(x, subset.places)


def prompt_mask(has_target: Tensor, positions: Tensor | None = None) -> Tensor:
    """A text's prompt ends with the first token that has a target. `positions` restarts at 0 with each text."""
    earlier = has_target.cumsum(1) - has_target.long()
    at_start = 0 if positions is None else (earlier * (positions == 0)).cummax(1).values
    return earlier == at_start


class VisitMemory:
    """One visit's part of a pass. It holds no block or loop number, so one compiled graph serves them all."""

    def __init__(self, whole: PackedMemory, visit: int, own: dict[bool, Store]) -> None:
        """`own` has the visit's stores, by whether they are local."""
        layout = whole.layout
        store = own[False]
        self.active = whole.active
        self.document = layout.document
        self.position = layout.position
        self.subset = layout.subset
        self.reach = layout.reach
        self.kernel = whole.kernel
        self.head_dim = store.head_dim
        self.earlier = whole.earlier.get(visit)
        self.writes = store.writes(whole.loop)
        self.keeps = store.fills_holes and (whole.exits or not store.writes(whole.loop + 1))
        self.entry: tuple[Tensor, Tensor] | None = None
        self.visible = {
            local: whole.visible(each.window, each.fills_holes)
            for local, each in own.items()
            if each.kv and each.track(whole.loop) is not None
        }

    def attend(
        self, visit: int, q: Tensor, k: Tensor, v: Tensor, local: bool = False, bias: ScoreBias | None = None
    ) -> Tensor:
        if local not in self.visible:
            if not local:
                raise LooplmError("a mixer calls rows.attend, but its cache method does not return KeysAndValues")
            return torch.zeros_like(q)
        if not local and self.earlier is not None and not self.writes:
            k, v = self.earlier
        else:
            k = _widened(k, self.subset)
            v = _widened(v, self.subset)
            if not local and self.earlier is not None and self.active is not None:
                k = k.where(self.active[..., None], self.earlier[0])
                v = v.where(self.active[..., None], self.earlier[1])
        if not local:
            self.entry = (k, v) if self.keeps else None
        operands = q, k.to(q.dtype), v.to(q.dtype), self.head_dim, self.visible[local]
        if bias is None:
            return self.kernel(*operands)
        bias = bias._replace(profiles=bias.profiles[:, : self.reach])
        distance = _of_queries(self.position, self.subset) - self.position.unsqueeze(-2)
        return reference.biased_attend(*operands, bias, distance)

    def recur(self, visit: int, qkv: Tensor, taps: Tensor, strength: Tensor, log_decay: Tensor) -> Tensor:
        def scan(document: Tensor | None, qkv: Tensor, strength: Tensor, log_decay: Tensor) -> Tensor:
            return _delta_rule(qkv, taps, strength, log_decay, document)

        return self._in_order(scan, qkv, strength, log_decay)

    def history(self, visit: int, x: Tensor, count: int) -> Tensor:
        return self._in_order(lambda document, x: _history(x, count, document), x)

    def _in_order(self, scan: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """`scan(document, *inputs)` goes along the sequences, and must pass over the tokens that are not active."""
        whole = [_widened(x, self.subset) for x in inputs]
        if self.active is None:
            return _narrowed(scan(self.document, *whole), self.subset)
        order = _marked_first(self.active)
        document = None if self.document is None else self.document.take_along_dim(order[..., 0], 1)
        result = scan(document, *(x.take_along_dim(order, 1) for x in whole))
        return _narrowed(result.take_along_dim(order.argsort(1), 1), self.subset)


class PackedMemory:
    def __init__(
        self,
        stage: StageSpec,
        layout: Layout,
        loop: int,
        active: Tensor | None,
        earlier: Entries,
        exits: bool,
        kernel: Attend = reference.attend,
    ) -> None:
        """`active` marks the rows that run this loop, or is None for all. `exits` says whether any may leave early."""
        if stage.kv.overwrites:  # overwriting is defined token by token, so only the engine does it
            stage = replace(stage, kv=PerLoopKv())
        self.layout = layout
        self.loop = loop
        self.active = active
        self.earlier = earlier
        self.exits = exits
        self.kernel = kernel
        self._visible: dict[tuple[int | None, bool], Tensor | None] = {}
        found = stores(stage)[::-1]  # so that keys and values win over the states of the same visit
        self.visits = [
            VisitMemory(self, visit, {store.local: store for store in found if visit in store.sizes})
            for visit in range(len(stage.order))
        ]

    def visible(self, window: int | None, fills_holes: bool) -> Tensor | None:
        """One mask serves all the visits of a pass."""
        if (window, fills_holes) not in self._visible:
            present = self.layout.real if fills_holes else self.active
            self._visible[window, fills_holes] = self.layout.visible(window, present)
        return self._visible[window, fills_holes]

    @property
    def entries(self) -> Entries:
        return {visit: memory.entry for visit, memory in enumerate(self.visits) if memory.entry is not None}

    def attend(
        self, visit: int, q: Tensor, k: Tensor, v: Tensor, local: bool = False, bias: ScoreBias | None = None
    ) -> Tensor:
        return self.visits[visit].attend(visit, q, k, v, local, bias)

    def history(self, visit: int, x: Tensor, count: int) -> Tensor:
        return self.visits[visit].history(visit, x, count)

    def recur(self, visit: int, qkv: Tensor, taps: Tensor, strength: Tensor, log_decay: Tensor) -> Tensor:
        return self.visits[visit].recur(visit, qkv, taps, strength, log_decay)

    def previous(self, hidden: Tensor) -> Tensor:
        layout = self.layout
        hidden = _widened(hidden, layout.subset)
        if layout.real is None:
            shifted = _shift(hidden, 1)
        else:
            order = _marked_first(layout.real)
            shifted = _shift(hidden.take_along_dim(order, 1), 1).take_along_dim(order.argsort(1), 1)
        if layout.document is not None:
            shifted = shifted * (layout.position > 0).unsqueeze(-1)
        return _narrowed(shifted, layout.subset)

    def through_blocks(
        self, active: Tensor, blocks: Blocks, hidden: Tensor, state: State, rows: Rows
    ) -> tuple[Tensor, State]:
        """All rows run, and the caller masks the results. Routers count only those that are `active`."""
        counted = active.expand(hidden.shape[:2]) if rows.real is None else active & rows.real
        return blocks(hidden, state, replace(rows, real=counted))


def _delta_rule(qkv: Tensor, taps: Tensor, strength: Tensor, log_decay: Tensor, document: Tensor | None) -> Tensor:
    """Neither the filter nor the state reaches back into another document."""
    if document is None:
        return reference.delta_rule(qkv, taps, strength, log_decay)
    number = document.unsqueeze(-1)
    backs = enumerate(taps.flip(0))
    filtered = torch.stack([_shift(qkv.float(), n) * (_shift(number, n) == number) * tap for n, tap in backs]).sum(0)
    log_decay = log_decay.masked_fill(_shift(number, 1) != number, _FORGET)
    return reference.delta_rule(filtered, torch.ones_like(taps[:1]), strength, log_decay).to(qkv.dtype)


def _history(x: Tensor, count: int, document: Tensor | None) -> Tensor:
    backs = range(count, 0, -1)
    if document is None:
        return torch.cat([_shift(x, back) for back in backs], -1)
    number = document.unsqueeze(-1)
    return torch.cat([_shift(x, back) * (_shift(number, back) == number) for back in backs], -1)


def _shift(x: Tensor, places: int) -> Tensor:
    return F.pad(x, (0, 0, places, 0))[:, : x.shape[1]]


def _marked_first(marked: Tensor) -> Tensor:
    return marked.argsort(dim=1, descending=True, stable=True).unsqueeze(-1)
