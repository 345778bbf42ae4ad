"""The one forward pass, for a call as transformers makes it: padded or packed, and perhaps after cached tokens.

Whatever crosses positions joins the new tokens to the earlier ones, in an order that is the same in every call. So each
such tensor has a layer of an ordinary `DynamicCache`, and beam search and assisted decoding can reorder and crop it.
A recurrent mixer's inputs are kept, not its state, so it reads them all again for each token, as attention does.
"""

import math
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import Cache, DynamicLayer

from looplm.model.forward import Run, Visit
from looplm.model.network import Network
from looplm.model.packed_memory import Entries, Layout, PackedMemory, Subset
from looplm.model.rows import State
from looplm.model.stage import Stage
from looplm.util.errors import LooplmError


class _Past:
    """One call's way through the layers of a cache."""

    def __init__(self, cache: Cache) -> None:
        if any(type(layer) is not DynamicLayer for layer in cache.layers) or cache.offloading:
            raise LooplmError("this model needs a plain DynamicCache; leave out cache_implementation")
        self.cache = cache
        self.used = 0

    def join(self, x: Tensor) -> Tensor:
        """From [batch, new token, channel] to the same for all tokens."""
        if self.used == len(self.cache.layers):
            self.cache.layers.append(DynamicLayer())
        as_keys = x.unsqueeze(1)
        joined, _ = self.cache.update(as_keys, as_keys[..., :0], self.used)
        self.used += 1
        return joined.squeeze(1)


class Call(Run):
    def __init__(
        self,
        network: Network,
        ids: Tensor,
        loops: int,
        threshold: float | None,
        *,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        prompt_mask: Tensor | None,
        cache: Cache | None,
        recompute: bool,
    ) -> None:
        """The masks start at the first cached token, and `position_ids` at the first new one."""
        spec = network.spec
        new = ids.shape[1]
        cached = 0 if cache is None else cache.get_seq_length()
        if cached + new > spec.context:
            raise LooplmError(f"{cached + new} tokens are more than the model's context of {spec.context}")
        if attention_mask is not None and attention_mask.shape != (len(ids), cached + new):
            shape = list(attention_mask.shape)
            raise LooplmError(f"attention_mask has shape {shape}, and the tokens have {[len(ids), cached + new]}")
        real = None if attention_mask is None or attention_mask.all() else attention_mask[:, cached:].bool()
        if spec.in_place and (real is not None or position_ids is not None):
            raise LooplmError("this model answers in place, so each row is one whole grid, with no padding")
        if prompt_mask is not None:  # generated tokens lie past its end
            prompt_mask = F.pad(prompt_mask, (0, cached + new - prompt_mask.shape[1]))[:, cached:]
        super().__init__(network, ids, real, loops, threshold, prompt=prompt_mask)
        self.recompute = recompute
        self.past = None if cache is None else _Past(cache)
        self.skips = self.past is None and not spec.in_place
        if position_ids is not None:
            self.layout.position = position_ids.expand_as(ids)
        if self.past is not None:
            self._continue(self.past, has_positions=position_ids is not None)
        self.rows = replace(self.rows, position=self.layout.position[..., -self.ids.shape[1] :], real=self.real)
        if position_ids is not None:
            self.layout.document = _documents(self.layout)

    def _continue(self, past: _Past, has_positions: bool) -> None:
        """Lays the new tokens out after the cached ones."""
        ids = self.ids
        own = self.layout
        self.lockstep = True  # later tokens read what a token leaves in every loop, even one that it does not run
        self.real = torch.ones_like(ids, dtype=torch.bool) if self.real is None else self.real
        both_ways = torch.zeros_like(ids) if own.both_ways is None else own.both_ways
        plan = torch.full_like(ids, self.loops if self.cutoff == math.inf else -self.loops)  # what orders the layers
        facts = [each.expand_as(ids).long() for each in (own.position, self.real, both_ways, plan)]
        position, real, both_ways, plans = past.join(torch.stack(facts, -1)).unbind(-1)
        if (plans != plan[:, :1]).any():
            raise LooplmError("this cache was filled at other loops, or with another exit_threshold; start a new one")
        if not has_positions:
            position = (real.cumsum(1) - 1).clamp(min=0)
        length = real.shape[1]
        places = torch.arange(length - ids.shape[1], length, device=ids.device).expand_as(ids)
        prompt = both_ways.bool() if self.network.spec.prefix_lm else None
        self.layout = Layout(position, real.bool(), both_ways=prompt, subset=Subset(places, past.join))

    def memory(self, stage: Stage, loop: int, active: Tensor | None, earlier: Entries) -> PackedMemory:
        if self.past is not None and active is not None:
            active = self.layout.real if active is self.real else self.past.join(active.unsqueeze(-1)).squeeze(-1)
        return super().memory(stage, loop, active, earlier)

    def compute(self, index: int, state: State, loop: int, active: Tensor | None, earlier: Entries) -> Visit:
        visit = partial(super().compute, index, state, loop, active, earlier)
        return checkpoint(visit, use_reentrant=False) if self.recompute else visit()


def _documents(layout: Layout) -> Tensor | None:
    """As in transformers, texts are packed in a row where the positions start again. Padding may have position 0."""
    starts = layout.position == 0
    if layout.real is not None:
        starts = starts & layout.real
    document = starts.cumsum(1)
    return document if document.max() > 1 else None
