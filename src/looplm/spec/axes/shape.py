"""Which blocks loop, and in what order."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from looplm.spec.axes.carries import Carry, NoCarry
from looplm.spec.choice import MAX_BLOCKS, MAX_LOOPS, WITH_OWN_FIELDS, Frozen, Size, one_of, unused


class InnerLoop(Frozen):
    """Some of the core's blocks, repeated within each of its loops. Every visit has cache entries of its own."""

    start: NonNegativeInt = 0  # counts the core's blocks, also in a loop within this one
    blocks: Size
    loops: Annotated[int, Field(ge=2, le=MAX_LOOPS)]
    carry: Annotated[Carry, one_of(Carry), WITH_OWN_FIELDS] = NoCarry()
    inner: tuple[InnerLoop, ...] = Field(default=(), exclude_if=unused)

    @property
    def span(self) -> range:
        return range(self.start, self.start + self.blocks)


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
        repeats = sum(entries * (loop.loops - 1) * loop.blocks for loop, entries in inner_loops(self.inner))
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
        start = loop.span.stop
    yield from range(start, blocks.stop)


def visit_order(blocks: range, inner: tuple[InnerLoop, ...]) -> list[int]:
    order: list[int] = []
    for step in steps(blocks, inner):
        order += visit_order(step.span, step.inner) * step.loops if isinstance(step, InnerLoop) else [step]
    return order


def _misplaced(blocks: range, inner: tuple[InnerLoop, ...]) -> Iterator[str]:
    start = blocks.start
    for loop in inner:
        if loop.start < start or loop.span.stop > blocks.stop:
            rule = f"in order, without overlap, within blocks {blocks.start} to {blocks.stop - 1} of the core"
            yield f"the inner loop over blocks {loop.start} to {loop.span.stop - 1} is out of place: they stand {rule}"
        if loop.carry.starts_from_noise or loop.carry.from_previous_position:
            yield f"carry '{loop.carry.kind}' is for the outer loop alone"
        yield from _misplaced(loop.span, loop.inner)
        start = loop.span.stop
