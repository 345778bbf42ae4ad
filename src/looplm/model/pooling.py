"""Pooled residuals, which are also called attention residuals.

There is no one residual stream. Blocks form groups, and each group sums its own branches. The sources are the
embedding, the sum of each finished group, and the open group's sum so far. Every branch reads a pool of them: their
mean, weighted by a softmax against a learned query. Stages hand on all sources, side by side.

A loop's carry acts on its last sum. With carry `messages`, each block also reads pools of the loop before.
"""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

from looplm.model.block import Block
from looplm.model.layers import Part, PlainNorm, constant, loop_table, split, split_into
from looplm.model.rows import Rows, State
from looplm.model.stage import Stage
from looplm.spec import ModelSpec, StageSpec
from looplm.spec.site import Site

_SOURCE_EPS = 1e-6
_LEAST_GATE_BITS = 8  # the gates are small, and every channel of a block's input passes through them


class Pool(Part):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = self.declare("query", (width,), constant(0))

    def forward(self, sources: Sequence[Tensor], rows: Rows) -> Tensor:
        ops = rows.ops
        query = self.query.float() * len(self.query) ** -0.5
        scores = ops.concat(*(ops.total(source * query) for source in sources))
        weights = ops.apply("exp", scores - ops.largest(scores))
        shares = split_into(weights / ops.total(weights), [1] * len(sources))
        first, *others = (source * share for source, share in zip(sources, shares, strict=True))
        return sum(others, first)


class MessageGate(Part):
    """Forgets some of an input, and adds some of a pool of the loop before. In the first loop it is shut."""

    def __init__(self, site: Site, rank: int) -> None:
        super().__init__()
        self.norm = PlainNorm(site.width, site.norm_eps)
        self.pool = Pool(site.width)
        self.down = site.linear(2 * site.width, rank)
        self.up = site.linear(rank, 2 * site.width)  # what to forget, then what to add
        self.down.least_bits = _LEAST_GATE_BITS
        self.up.least_bits = _LEAST_GATE_BITS

    def forward(self, x: Tensor, rows: Rows) -> Tensor:
        message = self.pool(rows.last_sums, rows)
        both = self.norm(rows.ops.concat(x, message), rows)
        code = self.down(both, rows) * loop_table(rows, [0.0, 1.0])
        forgotten, added = split(rows.ops.apply("tanh", self.up(code, rows)), x.shape[-1])
        return x - forgotten * x + added * message


class Reader(nn.Module):
    """Makes the inputs of a mixer or an MLP: a pool, then a message, then a norm."""

    def __init__(self, site: Site, inputs: int, pools: int, sources: int, message_rank: int) -> None:
        super().__init__()
        self.pools = nn.ModuleList(Pool(site.width) for _ in range(pools) if sources > 1)
        self.gates = nn.ModuleList(MessageGate(site, message_rank) for _ in range(inputs) if message_rank)
        self.norms = nn.ModuleList(site.norm(site.width) for _ in range(pools))

    def forward(self, x: Tensor, sources: Sequence[Tensor], rows: Rows) -> list[Tensor]:
        """`x` is the last source before its norm. If it is the only one, it is read as it is."""
        pooled = [pool(sources, rows) for pool in self.pools] or [x]
        inputs = []
        for index in range(max(len(self.norms), len(self.gates))):
            value = pooled[index % len(pooled)]
            if self.gates:
                value = self.gates[index](value, rows)
            inputs.append(self.norms[index % len(self.norms)](value, rows))
        return inputs


class PooledBlock(Block):
    def __init__(self, model: ModelSpec, stage: StageSpec, index: int) -> None:
        spec = stage.blocks[index]
        super().__init__(model, stage, spec)
        assert stage.pooling
        site = model.site(stage, spec)
        rank = stage.carry.message_rank
        self.opens_group = index % stage.pooling.group == 0
        self.as_source = PlainNorm(model.width, _SOURCE_EPS)
        del self.norms_before  # the readers have them
        self.mixer_reader = Reader(site, spec.mixer.inputs, spec.mixer.pools, stage.pooling.sources_at(index), rank)
        self.mlp_reader = Reader(site, 1, 1, stage.pooling.sources_at(index + 1), rank)

    def forward(self, x: Tensor, rows: Rows) -> Tensor:
        """From the open sum to the open sum. A block that opens a group is given the last of `rows.sources`."""
        sources = rows.sources if self.opens_group else (*rows.sources, self.as_source(x, rows))
        first, *others = self.mixer_reader(x, sources, rows)
        branch = self.filtered(0, self.mixer(first, rows, *others), rows)
        x = branch if self.opens_group else x + branch
        (own,) = self.mlp_reader(x, (*rows.sources, self.as_source(x, rows)), rows)
        return x + self.filtered(1, self.mlp(own, rows), rows)


class PooledStage(Stage):
    """Its state has the sources before the stage's last input as "earlier", and those that a pass adds as "closed"."""

    def __init__(self, model: ModelSpec, spec: StageSpec, final_norm: Part | None) -> None:
        super().__init__(model, spec, final_norm)
        assert spec.pooling
        self.width = model.width
        self.input_width = spec.pooling.sources * model.width
        self.group = spec.pooling.group
        self.groups = spec.pooling.groups(len(spec.blocks))
        self.as_source = PlainNorm(model.width, _SOURCE_EPS)
        self.output = Pool(model.width) if spec.pooling.is_last else None

    def block(self, model: ModelSpec, index: int) -> Block:
        return PooledBlock(model, self.spec, index)

    def begin(self, x: Tensor, noise: Tensor, rows: Rows) -> State:
        sources = {}
        if self.input_width > self.width:
            sources["earlier"], x = split(x, self.input_width - self.width)
        sources["closed"] = rows.ops.concat(*[x * 0.0] * self.groups)
        return super().begin(x, noise, rows) | sources

    def through_blocks(self, hidden: Tensor, state: State, rows: Rows) -> tuple[Tensor, State]:
        earlier = self._sources(state, "earlier")
        if self.spec.carry.message_rank:  # the first that a pass closes is its input
            rows = replace(rows, last_sums=(*self._sources(state, "closed")[1:], self.as_source(state["hidden"], rows)))
        closed = []
        for visit, block in enumerate(self.blocks):
            if visit % self.group == 0:
                closed.append(self.as_source(hidden, rows))
            hidden = block(hidden, replace(rows, visit=visit, sources=(*earlier, *closed)))
            if rows.outputs is not None:
                rows.outputs.append(hidden)
        return hidden, state | {"closed": rows.ops.concat(*closed)}

    def finish(self, state: State, rows: Rows) -> Tensor:
        x = super().finish(state, rows)
        sources = (*self._sources(state, "earlier"), *self._sources(state, "closed"))
        return self.output((*sources, self.as_source(x, rows)), rows) if self.output else rows.ops.concat(*sources, x)

    def _sources(self, state: State, name: str) -> tuple[Tensor, ...]:
        return split_into(state[name], [self.width] * (state[name].shape[-1] // self.width)) if name in state else ()
