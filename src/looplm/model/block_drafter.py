"""A block drafter (DFlash, DSpark): a few layers that guess several tokens in one pass, from the target's states.

The target has run the positions before the *anchor*, its newest token. Their tapped states become the *context*, whose
keys and values are the drafter's whole cache. The *block* is the anchor and then mask tokens. Each of its rows sees all
the context and the whole block, and predicts one token. DSpark's Markov head then corrects each prediction by the
token drafted before it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from looplm.model.layers import Assembly, Linear, Norm, Part, constant, device_of, fan_in, normal, split
from looplm.model.rope import Rotary
from looplm.model.rows import Rows
from looplm.spec import ModelSpec
from looplm.spec.axes import Rope

MAX_BLOCK = 32  # rows


@dataclass(frozen=True, kw_only=True)
class BlockDrafterSpec:
    vocab_size: int  # the target's
    width: int  # the target's
    target_visits: int
    taps: tuple[int, ...]  # ascending; tap t is the input of the target's visit t + 1, counted from 0 over all loops
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    norm_eps: float
    rope: Rope
    context: int  # the most positions that it was made for
    block_size: int
    mask_token: int
    first_row: int = 0  # the row that predicts the token after the anchor; any before it predict nothing
    markov_rank: int = 0  # 0 for no Markov head
    has_confidence: bool = False
    confidence_reads_markov: bool = True
    has_embedding: bool = False  # if not, the target's is used, unscaled
    has_head: bool = False  # if not, the target's is used, without its final norm
    has_mask_embedding: bool = False  # a learned vector in place of the mask token's

    @property
    def drafts(self) -> int:
        """How many tokens a block guesses."""
        return self.block_size - self.first_row

    def mismatches(self, target: ModelSpec) -> Iterator[str]:
        """What shows that it was made for another model."""
        if self.vocab_size != target.vocab_size:
            yield f"its vocabulary has {self.vocab_size} tokens, and the model's has {target.vocab_size}"
        if self.width != target.width:
            yield f"its width is {self.width}, and the model's is {target.width}"
        if self.target_visits != target.visits:
            yield f"it reads a model of {self.target_visits} layers over all loops, and this one has {target.visits}"


class DrafterLayer(Part):
    """Qwen3's layer. Keys and values have a map of their own, since the context needs no queries."""

    def __init__(self, spec: BlockDrafterSpec) -> None:
        super().__init__()
        self.rotary = Rotary(spec.rope, spec.head_dim)
        self.kv_width = spec.kv_heads * spec.head_dim
        self.attention_norm = Norm(spec.width, spec.norm_eps)
        self.q = Linear(spec.width, spec.heads * spec.head_dim)
        self.kv = Linear(spec.width, 2 * self.kv_width)
        self.q_norm = Norm(spec.head_dim, spec.norm_eps)
        self.k_norm = Norm(spec.head_dim, spec.norm_eps)
        self.out = Linear(spec.heads * spec.head_dim, spec.width)
        self.mlp_norm = Norm(spec.width, spec.norm_eps)
        self.up = Linear(spec.width, 2 * spec.mlp_width)  # the gate's rows come first
        self.down = Linear(spec.mlp_width, spec.width)

    def entries(self, x: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        k, v = split(self.kv(x, rows), self.kv_width)
        return self.rotary(self.k_norm(k, rows), rows), v

    def forward(self, x: Tensor, index: int, rows: Rows) -> Tensor:
        normed = self.attention_norm(x, rows)
        q = self.rotary(self.q_norm(self.q(normed, rows), rows), rows)
        k, v = self.entries(normed, rows)
        x = x + self.out(rows.memory.attend(index, q, k, v), rows)
        return x + self.down(rows.ops.swiglu(self.up(self.mlp_norm(x, rows), rows)), rows)


class BlockDrafter(Assembly):
    def __init__(self, spec: BlockDrafterSpec) -> None:
        super().__init__()
        self.spec = spec
        if spec.has_embedding:
            self.embedding = self.declare("embedding", (spec.vocab_size, spec.width), fan_in(spec.width))
        if spec.has_mask_embedding:
            self.mask_embedding = self.declare("mask_embedding", (spec.width,), fan_in(spec.width))
        self.fuse = Linear(len(spec.taps) * spec.width, spec.width)
        self.context_norm = Norm(spec.width, spec.norm_eps)
        self.layers = nn.ModuleList(DrafterLayer(spec) for _ in range(spec.layers))
        self.norm = Norm(spec.width, spec.norm_eps)
        self.head = Linear(spec.width, spec.vocab_size) if spec.has_head else None
        if spec.markov_rank:
            shape = (spec.vocab_size, spec.markov_rank)
            self.markov_table = self.declare("markov_table", shape, normal(1.0))
            self.markov_head = Linear(spec.markov_rank, spec.vocab_size, constant(0))
        if spec.has_confidence:
            inputs = spec.width + spec.markov_rank * spec.confidence_reads_markov
            self.confidence_head = Linear(inputs, 1, constant(0), precise=True, bias=True)

    def context(self, tapped: Tensor, rows: Rows) -> Tensor:
        """From a position's tapped states, side by side."""
        return self.context_norm(self.fuse(tapped, rows), rows)

    def entries(self, layer: int, context: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        """A layer's keys and values for context rows."""
        found = self.layers[layer]
        assert isinstance(found, DrafterLayer)
        return found.entries(context, rows)

    def embed(self, tokens: Tensor, place: Tensor, target_embedding: Tensor, rows: Rows) -> Tensor:
        """The block's input. `place` is 0 for an anchor, and above it for a mask token."""
        embedded = rows.ops.lookup(self.embedding if self.spec.has_embedding else target_embedding, tokens)
        if not self.spec.has_mask_embedding:
            return embedded
        is_mask = rows.ops.lookup(torch.tensor([[0.0], [1.0]], device=device_of(rows)), place)
        return embedded * (1 - is_mask) + is_mask * self.mask_embedding

    def block(self, embedded: Tensor, rows: Rows) -> Tensor:
        """What the head sees. `rows.memory` decides what each row attends to."""
        x = embedded
        for index, layer in enumerate(self.layers):
            x = layer(x, index, rows)
        return self.norm(x, rows)

    def markov(self, previous: Tensor, rows: Rows) -> Tensor:
        """The vector of the token before the one that a row predicts."""
        return rows.ops.lookup(self.markov_table, previous)

    def markov_logits(self, markov: Tensor, rows: Rows) -> Tensor:
        """To be added to the head's logits."""
        return self.markov_head(markov, rows)

    def confidence(self, hidden: Tensor, markov: Tensor, rows: Rows) -> Tensor:
        """The chance that a row's draft is accepted if those before it are, as a column."""
        features = rows.ops.concat(hidden, markov) if self.spec.confidence_reads_markov else hidden
        return rows.ops.apply("sigmoid", self.confidence_head(features, rows))
