"""The whole model: embedding, stages and head."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from looplm.model.forward import Output, Readout, Run
from looplm.model.head import Head, final_norm
from looplm.model.layers import Assembly, Norm, constant, fan_in, table_column
from looplm.model.noise import position_key, state_noise
from looplm.model.pooling import PooledStage
from looplm.model.rows import Rows
from looplm.model.stage import Stage
from looplm.ops import reference
from looplm.ops.interface import Ops
from looplm.spec import ModelSpec
from looplm.spec.choice import MAX_LOOPS
from looplm.spec.costs import LEAST_HEAD_BITS
from looplm.util.errors import LooplmError


class Network(Assembly):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.embedding = self.declare("embedding", (spec.vocab_size, spec.width), fan_in(spec.width))
        if spec.positions.has_table:
            table_rows = spec.positions.table_rows(spec.scratch + spec.context)
            self.positions = self.declare("positions", (table_rows, spec.width), fan_in(spec.width))
        if spec.scratch:
            self.scratch = self.declare("scratch", (spec.width,), constant(0))
        self.norm = final_norm(spec)
        self.embed_norm = Norm(spec.width, spec.norm_eps) if spec.embed_norm else None
        kind = PooledStage if spec.pooled_blocks else Stage
        self.stages = nn.ModuleList(kind(spec, stage, self.norm) for stage in spec.stages)
        self.head = Head(spec)
        self.head.least_bits = LEAST_HEAD_BITS
        if spec.tied_head:
            self.head.weight = self.embedding
        self.logit_rule = spec.halting.logit_rule()

    def embed(self, tokens: Tensor, rows: Rows) -> Tensor:
        return self.from_vectors(rows.ops.lookup(self.embedding, tokens), rows)

    def from_vectors(self, x: Tensor, rows: Rows) -> Tensor:
        """The first stage's input, from rows of the embedding."""
        if self.embed_norm:
            x = self.embed_norm(x, rows)
        if self.spec.scratch:  # the first of those positions has a learned vector, and the others are empty
            is_cell = table_column(rows, rows.position, [0.0] * self.spec.scratch + [1.0])
            x = x * is_cell + table_column(rows, rows.position, [1.0, 0.0]) * self.scratch
        if self.spec.embed_scale != 1:
            x = x * self.spec.embed_scale
        if self.spec.positions.has_table:
            vectors = self.spec.positions.vectors(self.positions, self.spec.context)
            x = x + rows.ops.lookup(vectors, rows.position).to(x.dtype)
        return x

    def normed(self, x: Tensor, rows: Rows) -> Tensor:
        return self.norm(x, rows) if self.norm else x

    def logits(self, x: Tensor, rows: Rows) -> Tensor:
        return self.head(self.normed(x, rows), rows)

    def forward(
        self,
        input_ids: Tensor,
        loops: int | None = None,
        *,
        exit_threshold: float | None = None,
        attention_mask: Tensor | None = None,
        positions: Tensor | None = None,
        prompt_mask: Tensor | None = None,
        initial_state: Tensor | None = None,
        seed: int | None = None,
        keep_states: bool = False,
    ) -> Output:
        """Run whole sequences. `attention_mask` is 0 at padding, on either side.

        `positions` packs documents in a row: it restarts at 0 with each, and none sees another.
        `prompt_mask` is 1 on the prompt, which in a `prefix_lm` attends both ways. Without it no token looks ahead.
        A random initial state is keyed by `seed` and position as in the engine. Without a seed it is that of seed 0,
        or in training a fresh draw.
        """
        self._check(
            input_ids, initial_state, attention_mask=attention_mask, positions=positions, prompt_mask=prompt_mask
        )
        depth = self.spec.checked_loops(loops)
        run = Run(self, input_ids, attention_mask, depth, exit_threshold, positions=positions, prompt=prompt_mask)
        x = run.embed()
        noise = self.noise(x, run.layout.position, seed) if initial_state is None else initial_state.to(x)
        states = []
        for readout in run.readouts(x, noise):
            if keep_states:
                states.append(readout.state)
        logits = readout.logits()
        balance = torch.stack(run.balance_losses).mean() if run.balance_losses else None
        return Output(logits, readout.loops, run.exit_weights(), balance, states)

    def readouts(
        self,
        input_ids: Tensor,
        depths: Iterable[int],
        *,
        exit_threshold: float | None = None,
        seed: int | None = None,
        ops: Ops = reference,
        prompt_mask: Tensor | None = None,
    ) -> Iterator[Readout]:
        """What `forward` gives at each of `depths`, in rising order, on the model's device.

        They come from one pass, which goes on only as each is asked for. In sequence order each takes its own.
        """
        self._check(input_ids, None, prompt_mask=prompt_mask)
        device = self.embedding.device
        prompt = None if prompt_mask is None else prompt_mask.to(device)
        wanted = sorted(set(depths))
        if not wanted or not all(isinstance(depth, int) and 1 <= depth <= MAX_LOOPS for depth in wanted):
            raise LooplmError(f"depths must be whole numbers from 1 to {MAX_LOOPS}, not {wanted!r:.60}")
        passes = [wanted] if self.spec.shape.order == "cycle" else [[depth] for depth in wanted]
        for waiting in passes:
            run = Run(self, input_ids.to(device), None, waiting[-1], exit_threshold, ops=ops, prompt=prompt)
            x = run.embed()
            for readout in run.readouts(x, self.noise(x, run.layout.position, seed)):
                if readout.depth == waiting[0]:
                    waiting.pop(0)
                    yield readout
            for _ in waiting:  # every token has left, so a deeper run would give the same
                yield readout

    def noise(self, x: Tensor, position: Tensor, seed: int | None) -> Tensor:
        """The state that the loop starts from, if it does not start from its input."""
        std = self.spec.state_std
        if not std:
            return x.new_zeros(()).expand_as(x)
        if seed is None and self.training:
            return std * nn.init.trunc_normal_(torch.empty_like(x), a=-3, b=3)
        distinct, places = position.unique(return_inverse=True)
        table = [state_noise(position_key(seed or 0, 0, index), self.spec.width) for index in distinct.tolist()]
        return (std * torch.from_numpy(np.stack(table))).to(x)[places].expand_as(x)

    def check_ids(self, ids: Tensor) -> None:
        spec = self.spec
        if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.is_floating_point() or not ids.numel():
            raise LooplmError("input_ids must be a tensor of integers, [batch, position], and not empty")
        if ids.shape[1] > spec.context:
            raise LooplmError(f"{ids.shape[1]} tokens are more than the model's context of {spec.context}")
        spec.check_tokens(int(ids.min()), int(ids.max()))

    def _check(self, ids: Tensor, state: Tensor | None, **per_token: Tensor | None) -> None:
        spec = self.spec
        self.check_ids(ids)
        for name, given in per_token.items():
            if given is not None and spec.in_place:
                raise LooplmError(f"this model answers in place, so each row is one whole grid, and takes no {name}")
            if given is not None and given.shape != ids.shape:
                raise LooplmError(f"{name} has shape {list(given.shape)}, but input_ids has {list(ids.shape)}")
        if state is not None and spec.state_std is None:
            raise LooplmError(
                f"this model takes no initial_state: with carry '{spec.carry.kind}' it starts from its input"
            )
        if state is not None and (not isinstance(state, Tensor) or state.shape != (*ids.shape, spec.width)):
            raise LooplmError(f"initial_state must be a tensor of shape {[*ids.shape, spec.width]}")
