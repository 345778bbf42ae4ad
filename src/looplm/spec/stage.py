"""A design, resolved: its stages, and the choices of each of their blocks."""

import functools
from dataclasses import dataclass
from typing import Literal

from looplm.spec.axes import Carry, Conditioning, Halting, InnerLoop, Kv, Mixer, Mlp, Positions
from looplm.spec.axes.carries import NoCarry
from looplm.spec.axes.conditioning import NoConditioning
from looplm.spec.axes.halting import Fixed
from looplm.spec.axes.kv import PerLoopKv
from looplm.spec.axes.shape import visit_order

# Where a block's norms stand. With f the mixer or the MLP:
Norms = Literal[
    "before",  # x + f(N x)
    "around-branch",  # x + N f(N x)
    "around-sum",  # N(x + f(N x))
    "after-branch",  # x + N f(x)
    "after-sum",  # N(x + f(x))
    "sphere",  # x + rate (U f(x) - x), with x = U x first; U scales to unit length, and has no gain
]


@dataclass(frozen=True)
class BlockSpec:
    mixer: Mixer
    mlp: Mlp
    norms: Norms
    positions: Positions
    branch_taps: int | None = None  # of a short filter on each branch
    width: int = 0  # of the branches

    @property
    def history_size(self) -> int:
        """The numbers that a visit keeps for all its filters."""
        return self.mixer.history_size + (2 * self.width * (self.branch_taps - 1) if self.branch_taps else 0)

    @property
    def on_sphere(self) -> bool:
        return self.norms == "sphere"

    @property
    def norms_input(self) -> bool:
        return self.norms == "before" or self.norms.startswith("around")

    @property
    def norms_branch(self) -> bool:
        return self.norms.endswith("branch")

    @property
    def norms_sum(self) -> bool:
        return self.norms.endswith("sum")

    @property
    def norm_count(self) -> int:
        return 4 if self.on_sphere or self.norms.startswith("around") else 2


@dataclass(frozen=True)
class Pooling:
    """A stage's place among pooled residuals. Its blocks form groups, whose sums are sources for later blocks."""

    group: int  # blocks; a stage's last group may have fewer
    sources: int  # that the stage starts with: the embedding, and the sums of earlier stages
    is_last: bool

    def groups(self, blocks: int) -> int:
        return -(-blocks // self.group)

    def sources_at(self, block: int) -> int:
        """Those that the block's mixer reads."""
        return self.sources + self.groups(block)


@dataclass(frozen=True)
class StageSpec:
    """A run of blocks. A stage that does not loop keeps the defaults of every loop axis."""

    blocks: tuple[BlockSpec, ...]
    looped: bool = False
    carry: Carry = NoCarry()  # noqa: RUF009
    conditioning: Conditioning = NoConditioning()  # noqa: RUF009
    halting: Halting = Fixed()  # noqa: RUF009
    kv: Kv = PerLoopKv()  # noqa: RUF009
    inner: tuple[InnerLoop, ...] = ()
    pooling: Pooling | None = None

    @property
    def mixers(self) -> tuple[Mixer, ...]:
        return tuple(block.mixer for block in self.blocks)

    @functools.cached_property
    def order(self) -> tuple[int, ...]:
        """The block of each visit in one pass. Only inner loops visit a block twice."""
        return tuple(visit_order(range(len(self.blocks)), self.inner))

    @property
    def visits(self) -> list[BlockSpec]:
        return [self.blocks[block] for block in self.order]
