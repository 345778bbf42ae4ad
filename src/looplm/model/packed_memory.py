"""`Memory` for whole sequences at once, [batch, position, ...], one loop after another."""

import torch
import torch.nn.functional as F
from torch import Tensor

from looplm.ops import reference
from looplm.spec import StageSpec
from looplm.spec.axes import OVERWRITING_KV, Attention, PlainKv
from looplm.spec.cache import stores


class PackedMemory:
    def __init__(self, stage: StageSpec, position: Tensor, real: Tensor | None) -> None:
        """`real` marks the tokens that are not padding."""
        self.stage, self.position, self.real = stage, position, real
        if stage.kv.kind in OVERWRITING_KV:  # overwriting is defined token by token, so only the engine does it
            stage = StageSpec(stage.mixers, kv=PlainKv())
        self.stores = {(block, store.local): store for store in stores(stage) for block in store.sizes}
        self.loop = 0
        self.active = real  # the rows that run this loop; None for all
        self._deepest: dict[int, tuple[Tensor, Tensor]] = {}

    def attend(self, block: int, q: Tensor, k: Tensor, v: Tensor, local: bool = False) -> Tensor:
        store, mixer = self.stores[block, local], self.stage.mixers[block]
        assert isinstance(mixer, Attention)
        if store.track(self.loop) is None:
            return torch.zeros_like(q)
        if not store.writes(self.loop):
            k, v = self._deepest[block]
        elif store.fills_holes:
            if self.loop and self.active is not None:
                kept_k, kept_v = self._deepest[block]
                k, v = k.where(self.active[..., None], kept_k), v.where(self.active[..., None], kept_v)
            self._deepest[block] = k, v
        present = self.real if store.fills_holes else self.active
        return reference.attend(q, k.to(q.dtype), v.to(q.dtype), mixer.head_dim, self._visible(store.window, present))

    def _visible(self, window: int | None, present: Tensor | None) -> Tensor | None:
        length = self.position.shape[-1]
        if present is None and (window is None or window >= length):
            return None
        itself = torch.eye(length, dtype=torch.bool, device=self.position.device)
        visible = torch.ones_like(itself).tril()
        if window is not None:
            visible = visible & (self.position.unsqueeze(-2) > self.position.unsqueeze(-1) - window)
        return visible if present is None else visible & present.unsqueeze(-2) | itself  # no softmax over nothing

    def recur(self, block: int, qkv: Tensor, taps: Tensor, strength: Tensor, log_decay: Tensor) -> Tensor:
        if self.active is None:
            return reference.delta_rule(qkv, taps, strength, log_decay)
        order = _marked_first(self.active)  # so the recurrence passes over the other rows
        qkv, strength, log_decay = (x.take_along_dim(order, 1) for x in (qkv, strength, log_decay))
        return reference.delta_rule(qkv, taps, strength, log_decay).take_along_dim(order.argsort(1), 1)

    def previous(self, hidden: Tensor) -> Tensor:
        if self.real is None:
            return F.pad(hidden, (0, 0, 1, -1))
        order = _marked_first(self.real)
        return F.pad(hidden.take_along_dim(order, 1), (0, 0, 1, -1)).take_along_dim(order.argsort(1), 1)


def _marked_first(marked: Tensor) -> Tensor:
    return marked.argsort(dim=1, descending=True, stable=True).unsqueeze(-1)
