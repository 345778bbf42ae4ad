"""Three ways to fill a row: a window of text, examples packed together, and generated problems."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import count, islice, pairwise
from pathlib import Path
from typing import Protocol

import numpy as np

from looplm.data.cache import cached, digest, mapped
from looplm.data.encoder import NO_LOSS, Encoder, Run
from looplm.data.shuffle import keyed, permuted
from looplm.data.store import Store
from looplm.tasks import Part, Task
from looplm.util.errors import LooplmError

_PACKED_TOGETHER = 4096  # examples; more would pack no better
_TASK_VALIDATION_TOKENS = 16384


class Rows(Protocol):
    size: int | None  # in one epoch; None if they never repeat
    packed: bool  # whether a row may hold several runs

    def row(self, index: int) -> list[Run]: ...


class TextRows:
    """With a seed the text is a ring, which each epoch cuts at other places. Without one, an epoch covers it once."""

    def __init__(self, tokens: np.ndarray, opening_id: int | None, context: int, seed: str | None) -> None:
        """A run starts at each `opening_id`."""
        self._tokens, self._opening_id, self._context, self._seed = tokens, opening_id, context, seed
        self._size = -(-(len(tokens) - (seed is None)) // context)
        self.size: int | None = self._size
        self.packed = opening_id is not None

    def row(self, index: int) -> list[Run]:
        epoch, index = divmod(index, self._size)
        tokens, context, key = self._tokens, self._context, f"{self._seed} {epoch}"
        start = context * permuted(index, self._size, key)
        if self._seed is None:
            window = tokens[start : start + context + 1]
        else:
            start += keyed(key) % len(tokens) if self._size > 1 else 0
            window = tokens[np.arange(start, start + min(context, len(tokens)) + 1) % len(tokens)]
        cuts = (1 + np.flatnonzero(window[1:-1] == self._opening_id)).tolist() if self.packed else []
        return [Run(window[first : last + 1]) for first, last in pairwise([0, *cuts, len(window) - 1])]


class ExampleRows:
    """Whole examples, packed once. Nothing attends across them, so only the order of rows needs shuffling."""

    packed = True

    def __init__(
        self, store: Store, held: range, validation: bool, context: int, truncate: bool, seed: str | None
    ) -> None:
        """It takes the examples in `held`, or all the others. Those that do not fit are cut or left out."""
        self._store, self._context, self._seed = store, context, seed
        chosen = iter(held) if validation else (index for index in range(store.examples) if index not in held)
        name = digest(held, validation, context, truncate)
        folder, facts = cached(store.folder, name, "rows", lambda into: self._pack(chosen, truncate, into))
        self._members, self._ends = (mapped(folder / name, np.int64) for name in ("members", "ends"))
        self.truncated, self.dropped = facts
        self.examples = len(self._members)
        self.size: int | None = len(self._ends) - 1

    def _pack(self, chosen: Iterator[int], truncate: bool, folder: Path) -> list[int]:
        store, context = self._store, self._context
        truncated = dropped = total = 0
        with (folder / "members").open("wb") as members, (folder / "ends").open("wb") as ends:
            ends.write(np.int64(0).tobytes())
            while len(indices := np.fromiter(islice(chosen, _PACKED_TOGETHER), np.int64)):
                lengths = store.ends[indices + 1] - store.ends[indices] - 1
                kept = lengths <= context
                for long in np.flatnonzero(~kept) if truncate else ():
                    kept[long] = (store.example(indices[long], context).targets != NO_LOSS).any()
                truncated, dropped = truncated + int((lengths[kept] > context).sum()), dropped + int((~kept).sum())
                for row in _best_fit(indices[kept].tolist(), lengths[kept].clip(max=context).tolist(), context):
                    total += len(row)
                    members.write(np.array(row, np.int64).tobytes())
                    ends.write(np.int64(total).tobytes())
        return [truncated, dropped]

    def row(self, index: int) -> list[Run]:
        size = len(self._ends) - 1
        index = permuted(index % size, size, f"{self._seed} {index // size}")
        members = self._members[self._ends[index] : self._ends[index + 1]]
        return [self._store.example(member, self._context) for member in members.tolist()]


def _best_fit(items: list[int], lengths: list[int], capacity: int) -> list[list[int]]:
    """Longest first, each into the fullest row that has room."""
    rows: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # (free positions, row), in order
    for length, item in sorted(zip(lengths, items, strict=True), reverse=True):
        if (place := bisect_left(rooms, (length, 0))) == len(rooms):
            rooms.append((capacity, len(rows)))
            rows.append([])
        room, row = rooms.pop(place)
        rows[row].append(item)
        insort(rooms, (room - length, row))
    return rows


class TaskRows:
    packed = True

    def __init__(self, task: Task, part: Part, encoder: Encoder, context: int, seed: int) -> None:
        self._task, self._part, self._encoder, self._context, self._seed = task, part, encoder, context, seed
        self._shortest, longest = task_lengths(task, encoder)
        if longest > context:
            raise LooplmError(f"task {task} needs a context of {longest} tokens, and it is {context}")
        self.size = None if part == "train" else max(8, _TASK_VALIDATION_TOKENS // context)

    def row(self, index: int) -> list[Run]:
        index, runs, room = index % self.size if self.size else index, [], self._context
        for number in count(index * self._context):
            (run,) = self._encoder.completions([self._task.problem(self._part, self._seed, number)])
            if run.length <= room:
                runs.append(run)
                room -= run.length
            elif runs:
                break
            if room < self._shortest and runs:
                break
        return runs


def task_lengths(task: Task, encoder: Encoder) -> tuple[int, int]:
    """The shortest problem of a sample, and a context with some room above its longest."""
    lengths = [run.length for run in encoder.completions([task.problem("train", 0, index) for index in range(64)])]
    return min(lengths), max(lengths) + (max(lengths) - min(lengths)) // 2
