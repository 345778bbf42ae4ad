"""`Memory` for whole sequences at once, [batch, position, ...], one loop after another.

Each pass through a stage has a memory of its own, made from what the pass before it left. So it can be recomputed.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from looplm.ops import reference
from looplm.ops.interface import ScoreBias
from looplm.spec import StageSpec
from looplm.spec.axes.kv import PerLoopKv
from looplm.spec.cache import Store, stores
from looplm.util.errors import LooplmError

type Entries = dict[int, tuple[Tensor, Tensor]]  # visit -> the keys and values that a later loop may read
type Attend = Callable[[Tensor, Tensor, Tensor, int, Tensor | None], Tensor]

_FORGET = -20.0  # a log decay that leaves less of a state than float32 resolves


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
    ) -> None:
        self.position = position
        self.real = real
        self.document = document
        self.both_ways = both_ways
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
        is_causal = self.document is None and self.both_ways is None
        if present is None and is_causal and (window is None or window >= length):
            return None
        itself = torch.eye(length, dtype=torch.bool, device=self.position.device)
        visible = torch.ones_like(itself).tril()
        if self.both_ways is not None:
            visible = visible | (self.both_ways.unsqueeze(-2) & self.both_ways.unsqueeze(-1))
        if window is not None:
            visible = visible & (self.position.unsqueeze(-2) > self.position.unsqueeze(-1) - window)
        if self.document is not None:
            visible = visible & (self.document.unsqueeze(-2) == self.document.unsqueeze(-1))
        return visible if present is None else visible & present.unsqueeze(-2) | itself  # no softmax over nothing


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
        self.kernel = whole.kernel
        self.head_dim = store.head_dim
        self.earlier = whole.earlier.get(visit)
        self.writes = store.writes(whole.loop)
        self.keeps = store.fills_holes and (whole.exits or not store.writes(whole.loop + 1))
        self.entry: tuple[Tensor, Tensor] | None = None
        self.visible = {
            local: layout.visible(each.window, layout.real if each.fills_holes else whole.active)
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
        if not local:
            if self.earlier is not None and not self.writes:
                k, v = self.earlier
            elif self.earlier is not None and self.active is not None:
                k = k.where(self.active[..., None], self.earlier[0])
                v = v.where(self.active[..., None], self.earlier[1])
            self.entry = (k, v) if self.keeps else None
        operands = q, k.to(q.dtype), v.to(q.dtype), self.head_dim, self.visible[local]
        if bias is None:
            return self.kernel(*operands)
        bias = bias._replace(profiles=bias.profiles[:, : q.shape[1]])  # no key lies further back
        return reference.biased_attend(*operands, bias, self.position.unsqueeze(-1) - self.position.unsqueeze(-2))

    def recur(self, visit: int, qkv: Tensor, taps: Tensor, strength: Tensor, log_decay: Tensor) -> Tensor:
        if self.active is None:
            return _delta_rule(qkv, taps, strength, log_decay, self.document)
        order = _marked_first(self.active)  # so the recurrence passes over the other rows
        qkv, strength, log_decay = (x.take_along_dim(order, 1) for x in (qkv, strength, log_decay))
        document = None if self.document is None else self.document.take_along_dim(order[..., 0], 1)
        return _delta_rule(qkv, taps, strength, log_decay, document).take_along_dim(order.argsort(1), 1)

    def history(self, visit: int, x: Tensor, count: int) -> Tensor:
        if self.active is None:
            return _history(x, count, self.document)
        order = _marked_first(self.active)
        document = None if self.document is None else self.document.take_along_dim(order[..., 0], 1)
        return _history(x.take_along_dim(order, 1), count, document).take_along_dim(order.argsort(1), 1)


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
        found = stores(stage)[::-1]  # so that keys and values win over the states of the same visit
        self.visits = [
            VisitMemory(self, visit, {store.local: store for store in found if visit in store.sizes})
            for visit in range(len(stage.order))
        ]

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
        if self.layout.real is None:
            shifted = _shift(hidden, 1)
        else:
            order = _marked_first(self.layout.real)
            shifted = _shift(hidden.take_along_dim(order, 1), 1).take_along_dim(order.argsort(1), 1)
        return shifted if self.layout.document is None else shifted * (self.layout.position > 0).unsqueeze(-1)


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
