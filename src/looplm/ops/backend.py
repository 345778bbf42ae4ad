"""What the engine needs of a device. Its `Array` is NumPy's on the CPU, and a tensor elsewhere."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from looplm.ops.interface import ScoreBias
from looplm.ops.paging import Views
from looplm.ops.symbol import Symbol

type Array = Any
CANDIDATES = 7  # the sampler gives its choice, then its runners-up


class Slab(NamedTuple):
    address: int
    memory: Any  # it lasts as long as this does


class Recorder(Protocol):
    """`Ops` over symbols, and the operations on the cache. Indices are int64 arrays that the host fills."""

    max_rows: int

    def new(self, width: int) -> Symbol: ...

    def fed(self, array: np.ndarray) -> Symbol:
        """Stands for what the host has put in `array`, [max_rows, width], before each run."""

    def pin(self, value: Any) -> Array:
        """Its memory, [max_rows, width], to fill before a run or to read after one."""

    def attend(
        self,
        q: Any,
        k: Any,
        v: Any,
        head_dim: int,
        window: int,
        views: Views,
        offset: int,
        size: float,
        bias: ScoreBias | None = None,
    ) -> Symbol:
        """Write every row's key and value, `size` bytes a number, at `offset` from its slot. Then attend."""

    def delta_rule(
        self, qkv: Any, taps: Tensor, strength: Any, log_decay: Any, links: np.ndarray, offset: int
    ) -> Symbol:
        """Row by row, from the state at one address of `links` to the other. A source of 0 is the empty state."""

    def history(self, x: Any, count: int, links: np.ndarray, offset: int) -> Symbol:
        """The `count` inputs before each row's, oldest first. They pass along `links`, like the delta rule's states."""

    def sample(self, logits: Any, rules: np.ndarray, keys: np.ndarray) -> Array:
        """[max_rows, 2 * CANDIDATES]: each row's best tokens, as floats, then their scores. -1 stands for no token."""

    def seal(self) -> None: ...

    def run(self, rows: int) -> None: ...

    def run_for_cache(self, rows: int) -> None:
        """As `run`, but it may stop after its last write to the cache, and leave the result unwritten."""

    def run_with_pauses(self, rows: int) -> Iterator[bool]:
        """As `run`, but it yields True between each write to the cache and the attention that follows.

        Other runs may come meanwhile, so the host feeds it again before it goes on.
        """


class Backend(Protocol):
    device: torch.device
    kernels: str  # which are in use, in words
    keeps_rows_apart: bool  # whether a row's result is the same to the bit whatever shares the call
    prompts_differ_from: int  # the position from which a prompt's rows are rounded otherwise than generated ones

    def recorder(self, max_rows: int) -> Recorder: ...

    def matrix(self, shape: tuple[int, ...], bits: int) -> Any:
        """An empty matrix in the form that the recorder's `linear` and `experts` take. It has a `size` in bytes."""

    def packed(self, weight: Tensor, bits: int) -> Any:
        """Such a matrix, filled."""

    def warm_up(self) -> None:
        """Create the graphs and workspaces of every sealed recorder, so that the memory still free is the cache's."""

    def allocate(self, size: int) -> Slab: ...

    def release_memory(self) -> None:
        """Hand the memory of dropped slabs back to the system. It may wait for the device."""

    def at(self, address: int, size: int) -> Array:
        """A view of so many bytes of a slab."""

    def move(self, target: int, source: int, size: int) -> None: ...

    def copy(self, x: Array) -> Array: ...

    def stack(self, rows: Sequence[Array]) -> Array: ...

    def upload(self, x: np.ndarray) -> Array: ...

    def download(self, x: Array) -> np.ndarray:
        """The only call that waits for the device. The result may share `x`'s memory."""

    def mark(self) -> Any:
        """The moment when the device has done all that it has been given so far."""

    def seconds(self, start: Any, end: Any) -> float | None:
        """Between two marks, or None if the device has not got there yet."""
