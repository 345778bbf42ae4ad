"""A window: the run of blocks that `repeat` loops."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from looplm.convert.blocks import check_counts
from looplm.spec import ModelSpec
from looplm.spec.axes.carries import Carry, NoCarry, PartialCarry
from looplm.util.errors import LooplmError

_MOST_STARTS = 16  # of each length, where several lengths are tried. Neighbouring windows differ little


class Window(NamedTuple):
    start: int  # blocks count from 0
    length: int
    damped: bool

    @property
    def end(self) -> int:
        return self.start + self.length

    def __str__(self) -> str:
        blocks = f"block {self.start}" if self.length == 1 else f"blocks {self.start} to {self.end - 1}"
        return f"{blocks}, {'damped' if self.damped else 'plain'}"

    def contains(self, other: Window) -> bool:
        return self.damped == other.damped and self.start <= other.start and other.end <= self.end

    def carry(self, loops: int) -> Carry:
        return PartialCarry(step=1 / loops) if self.damped else NoCarry()

    def looping(self, plain: ModelSpec, loops: int) -> ModelSpec:
        """One plain loop is the source itself, but one damped loop is only part of a step."""
        return plain.replace(
            shape={"prelude": self.start, "core": self.length, "coda": plain.blocks - self.end},
            loops=loops,
            trained_loops=None if self.damped else (1, loops),
            carry=self.carry(loops),
        )


def placed(blocks: int, prelude: int | None, core: int | None, coda: int | None) -> range | None:
    """The blocks that these counts leave to the core, or None if they leave a choice."""
    check_counts(prelude=(prelude, 0), core=(core, 1), coda=(coda, 0))
    given = {name: count for name, count in (("prelude", prelude), ("core", core), ("coda", coda)) if count is not None}
    spare = blocks - sum(given.values())
    if spare < (core is None) or (len(given) == 3 and spare):
        counts = ", ".join(f"{name} {count}" for name, count in given.items())
        raise LooplmError(f"the model's {blocks} blocks cannot be divided with {counts} and a core of at least 1")
    if len(given) < 2:
        return None
    start = spare if prelude is None else prelude
    return range(start, start + (core or spare))


def candidates(
    blocks: int, prelude: int | None, core: int | None, coda: int | None, damped: bool | None
) -> Iterator[Window]:
    """The windows that agree with what is given, the shortest first."""
    span = placed(blocks, prelude, core, coda)
    lengths = [core] if core else _lengths(blocks - (prelude or 0) - (coda or 0))
    stride = 1 if core else math.ceil(blocks / _MOST_STARTS)
    for length in lengths if span is None else [len(span)]:
        if prelude is not None:
            starts = [prelude]
        elif coda is not None:
            starts = [blocks - coda - length]
        else:
            starts = list(range(0, blocks - length + 1, stride))
        for kind in (False, True) if damped is None else (damped,):
            yield from (Window(start, length, kind) for start in starts)


def _lengths(longest: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12, 16..."""
    steps = {factor << power for power in range(longest.bit_length()) for factor in (1, 3)}
    return sorted(length for length in steps if length <= longest)
