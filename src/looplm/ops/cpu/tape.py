"""A recorded list of kernel calls over rows, to be replayed for any number of rows.

While recording, a value is only a `Storage`. `seal` gives each one memory, and encodes the calls as the pool's
instructions. An instruction reads its number of rows from memory, so `run` only has to set that.
"""

import ctypes
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from looplm.ops.cpu.memory import allocate, round_up
from looplm.ops.cpu.pool import HEADER, INSTRUCTION_WORDS, Pool

_WORDS = ctypes.POINTER(ctypes.c_int64)


@dataclass(eq=False)
class Storage:
    """Room for one value per row. It gets its memory when the tape is sealed."""

    stride: int  # bytes
    pinned: bool = False  # the host reads or writes it, so no other value may share its memory
    memory: np.ndarray | None = None

    @classmethod
    def of(cls, size: int) -> Storage:
        # Whole vectors may be written past the end. The odd line keeps rows out of each other's cache sets.
        return cls(round_up(size, 128) + 64)


class Each(NamedTuple):
    """An argument that moves on by `step` with each task."""

    start: Storage | np.ndarray | int
    step: int
    offset: int = 0


TASK = Each(0, 1)
type Argument = Each | Storage | np.ndarray | int | float


class _Call(NamedTuple):
    kernel: Any
    per: np.ndarray  # holds a count at run time
    tasks: int  # for each of that count
    arguments: list[Each]


class Tape:
    def __init__(self, pool: Pool, max_rows: int) -> None:
        self.max_rows = max_rows
        self.all_rows = np.zeros(3, np.int64)  # as a segment of the linear kernel
        self.rows = self.all_rows[2:]
        self.once = np.ones(1, np.int64)
        self._pool = pool
        self._calls: list[_Call] = []
        self._pauses: list[int] = []  # each before the call of that index

    def __len__(self) -> int:
        return len(self._calls)

    def add(self, kernel: Any, *arguments: Argument, per: np.ndarray | None = None, tasks: int = 1) -> None:
        """Call `kernel` for `tasks` times the count in `per`, which is the number of rows unless given."""
        assert len(arguments) == len(kernel.ctypes.argtypes)
        values = [np.array([x], np.float32) if isinstance(x, float) else x for x in arguments]
        moving = [x if isinstance(x, Each) else Each(x, 0) for x in values]
        self._calls.append(_Call(kernel, self.rows if per is None else per, tasks, moving))

    def allow_pause(self) -> None:
        """Between the last call and the next."""
        self._pauses.append(len(self._calls))

    def pin(self, storage: Storage) -> np.ndarray:
        """The bytes of a value that the host reads or writes: [max_rows, stride]."""
        if storage.memory is None:
            storage.pinned = True
            storage.memory = allocate(self.max_rows * storage.stride)
        return storage.memory.reshape(self.max_rows, storage.stride)

    def seal(self) -> None:
        """Give each value memory, reusing that of dead values so that a pass stays in the processor's cache."""
        last_use = {x: index for index, call in enumerate(self._calls) for x in _storages(call.arguments)}
        free: dict[int, list[Any]] = defaultdict(list)
        words = np.zeros((len(self._calls), INSTRUCTION_WORDS), np.int64)
        for index, (kernel, per, tasks, arguments) in enumerate(self._calls):
            used = _storages(arguments)
            for storage in used:
                if storage.memory is None:
                    spare = free[storage.stride]
                    storage.memory = spare.pop() if spare else allocate(self.max_rows * storage.stride)
            words[index, :HEADER] = kernel.address, per.ctypes.data, tasks
            pairs = [word for x in arguments for word in (_address(x.start) + x.offset, x.step)]
            words[index, HEADER : HEADER + len(pairs)] = pairs
            for storage in used:
                if last_use[storage] == index and not storage.pinned:
                    free[storage.stride].append(storage.memory)
        self._words = words
        self._last_use = last_use
        self._instructions = words.ctypes.data_as(_WORDS)

    def run(self, rows: int, calls: int | None = None) -> None:
        """The first `calls`, or all."""
        assert 0 < rows <= self.max_rows
        calls = len(self) if calls is None else calls
        if calls:
            self.all_rows[2] = rows
            self._pool.run(self._instructions, calls)

    def run_with_pauses(self, rows: int) -> Iterator[bool]:
        """At each pause it sets aside the values that it still needs, since other runs use the same memory."""
        live: set[Storage] = set()
        for start, end in pairwise([0, *self._pauses, len(self._calls)]):
            if start:
                live = {x for x in live if x.pinned or self._last_use[x] >= start}
                kept = {x: _first_rows(x, rows).copy() for x in live}
                yield True
                for storage, values in kept.items():
                    _first_rows(storage, rows)[:] = values
            self.all_rows[2] = rows
            self._pool.run(self._words[start:].ctypes.data_as(_WORDS), end - start)
            live.update(x for call in self._calls[start:end] for x in _storages(call.arguments))


def _first_rows(storage: Storage, rows: int) -> np.ndarray:
    assert storage.memory is not None
    return storage.memory.reshape(-1).view(np.uint8)[: rows * storage.stride]


def _storages(arguments: Sequence[Each]) -> list[Storage]:
    return list(dict.fromkeys(x.start for x in arguments if isinstance(x.start, Storage)))


def _address(value: Storage | np.ndarray | int) -> int:
    memory = value.memory if isinstance(value, Storage) else value
    assert memory is not None
    return memory if isinstance(memory, int) else memory.ctypes.data
