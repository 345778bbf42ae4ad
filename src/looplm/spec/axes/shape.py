"""Which blocks loop, and in what order."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from looplm.spec.axes.carries import Carry, NoCarry
from looplm.spec.choice import MAX_BLOCKS, WITH_OWN_FIELDS, Frozen, Loops, Size, one_of, unused


class InnerLoop(Frozen):
    """Some of the core's blocks, repeated within each of its loops. Every visit has cache entries of its own."""

    start: NonNegativeInt = 0  # counts the core's blocks, also in a loop within this one
    blocks: Size
    loops: Loops
    carry: Annotated[Carry, one_of(Carry), WITH_OWN_FIELDS] = NoCarry()
    inner: tuple[InnerLoop, ...] = Field(default=(), exclude_if=unused)
    once_more: bool = Field(default=False, exclude_if=unused)  # its blocks then run again, outside it, as in TRM
    backprop_loops: Loops | None = Field(default=None, exclude_if=unused)  # gradients pass through only the last ones

    @property
    def span(self) -> range:
        return range(self.start, self.start + self.blocks)

    @property
    def tracked_loops(self) -> int:
        return min(self.loops, self.backprop_loops or self.loops)


class Shape(Frozen):
    """How many blocks run once before the loop, in it, and once after it."""

    prelude: NonNegativeInt = 0
    core: Size
    coda: NonNegativeInt = 0
    order: Literal["cycle", "sequence"] = "cycle"  # blocks 1 2 1 2, or 1 1 2 2
    inner: tuple[InnerLoop, ...] = Field(default=(), exclude_if=unused)

    def objections(self) -> Iterator[str]:
        if self.prelude + self.core + self.coda > MAX_BLOCKS:
            yield f"a model has at most {MAX_BLOCKS} blocks"
        if self.inner and self.order == "sequence":
            yield "an inner loop needs one loop around the core, but in sequence order each block has its own"
        yield from _misplaced(range(self.core), self.inner)
        repeats = sum(
            entries * (loop.loops - 1 + loop.once_more) * loop.blocks for loop, entries in inner_loops(self.inner)
        )
        if self.core + repeats > MAX_BLOCKS:
            yield f"with its inner loops, one loop of the core makes more than {MAX_BLOCKS} visits"


def inner_loops(inner: tuple[InnerLoop, ...], entries: int = 1) -> Iterator[tuple[InnerLoop, int]]:
    """Those at every level, each with how often one loop of the core enters it."""
    for loop in inner:
        yield loop, entries
        yield from inner_loops(loop.inner, entries * loop.loops)


def steps(blocks: range, inner: tuple[InnerLoop, ...]) -> Iterator[int | InnerLoop]:
    """The blocks in order, with each inner loop in place of its own."""
    start = blocks.start
    for loop in inner:
        yield from range(start, loop.start)
        yield loop
        start = loop.start if loop.once_more else loop.span.stop
    yield from range(start, blocks.stop)


def visit_order(blocks: range, inner: tuple[InnerLoop, ...], tracked_only: bool = False) -> list[int]:
    """The block of each visit, or only of those that gradients pass through."""
    order: list[int] = []
    for step in steps(blocks, inner):
        if isinstance(step, InnerLoop):
            loops = step.tracked_loops if tracked_only else step.loops
            order += visit_order(step.span, step.inner, tracked_only) * loops
        else:
            order.append(step)
    return order


def _misplaced(blocks: range, inner: tuple[InnerLoop, ...]) -> Iterator[str]:
    start = blocks.start
    for loop in inner:
        if loop.start < start or loop.span.stop > blocks.stop:
            rule = f"in order, without overlap, within blocks {blocks.start} to {blocks.stop - 1} of the core"
            yield f"the inner loop over blocks {loop.start} to {loop.span.stop - 1} is out of place: they stand {rule}"
        yield from _misplaced(loop.span, loop.inner)
        start = loop.span.stop
