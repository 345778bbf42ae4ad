"""The terms in which a choice reports what it costs. `looplm.plan` adds them up."""

import operator
from collections.abc import Callable
from dataclasses import dataclass

FLOAT_BYTES = 4  # the weights, the residual stream and the insides of norms are float32 in training, at any precision
NORM_BYTES = 2 * FLOAT_BYTES  # for each channel: a norm keeps its input, and its result before the gain
LEAST_HEAD_BITS = 8  # at 4, rounding the head would cause a quarter or more of the whole error
DELTA_CHUNK = 64  # positions that the delta rule takes at once in training
SHORT_CONTEXT = 512  # up to which compiled attention on a CPU keeps its weights, and does not recompute them

type KeysSeen = Callable[[int | None], float]  # a window -> how many keys a token attends to


@dataclass(frozen=True)
class Count:
    """Parameters, by what is done with them."""

    matrices: int = 0  # each row is multiplied by these
    precise: int = 0  # likewise, but they are never quantised
    idle: int = 0  # the experts that a row does not choose
    others: int = 0  # gains, biases and small tables

    def __add__(self, other: Count) -> Count:
        return Count(*map(operator.add, vars(self).values(), vars(other).values(), strict=True))

    def __sub__(self, other: Count) -> Count:
        return self + other * -1

    def __mul__(self, times: int) -> Count:
        return Count(*(count * times for count in vars(self).values()))

    @property
    def multiplied(self) -> int:
        return self.matrices + self.precise

    @property
    def total(self) -> int:
        return self.multiplied + self.idle + self.others


@dataclass(frozen=True)
class Step:
    """How a training step is run."""

    context: int
    number_bytes: int = 4  # of matrix products
    recompute: bool = False  # keep only the input of each loop, or in sequence order of each block
    backprop_loops: int | None = None
    reads_every_loop: bool | None = None  # whether the objective does; by default the design's own objective
    packed: bool = False  # whether documents share a row, which takes an attention mask
    compiled: bool = False
    on_gpu: bool = False
