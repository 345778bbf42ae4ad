"""Stands in for a float32 activation while a model is recorded. Any use that cannot be recorded raises."""

from dataclasses import dataclass, replace
from functools import partialmethod
from typing import Any, Self

import torch

ADD, SUBTRACT, MULTIPLY, DIVIDE, AT_LEAST, MINIMUM = range(6)


@dataclass(frozen=True, eq=False)
class Symbol:
    """Channels `start` to `start + width` of each row of `storage`, which only the recorder looks into."""

    recorder: Any
    storage: Any
    width: int
    start: int = 0
    dtype = torch.float32

    @property
    def shape(self) -> tuple[int, int]:
        return self.recorder.max_rows, self.width

    def __getitem__(self, key: tuple[Any, slice]) -> Self:
        start, end, step = key[1].indices(self.width)
        assert key[0] is ... and step == 1
        return replace(self, width=end - start, start=self.start + start)

    def to(self, _dtype: torch.dtype) -> Self:
        return self

    def __bool__(self) -> bool:
        raise TypeError("an activation has no truth value while it is recorded")

    def __neg__(self) -> Any:
        return self._combine(MULTIPLY, False, -1.0)

    def _combine(self, operator: int, reflected: bool, other: Any) -> Any:
        if reflected:
            return self.recorder.binary(operator, other, self)
        return self.recorder.binary(operator, self, other)

    __add__ = partialmethod(_combine, ADD, False)
    __radd__ = __add__
    __mul__ = partialmethod(_combine, MULTIPLY, False)
    __rmul__ = __mul__
    __sub__ = partialmethod(_combine, SUBTRACT, False)
    __rsub__ = partialmethod(_combine, SUBTRACT, True)
    __truediv__ = partialmethod(_combine, DIVIDE, False)
    __rtruediv__ = partialmethod(_combine, DIVIDE, True)
    __ge__ = partialmethod(_combine, AT_LEAST, False)
