"""Three ways to fill a row: a window of text, examples packed together, and generated problems."""

import io
from bisect import bisect_left, insort
from collections.abc import Iterator, Set
from itertools import count, islice, pairwise
from pathlib import Path
from typing import IO, Protocol

import numpy as np

from looplm.data.cache import cached, digest, mapped
from looplm.data.encoder import NO_LOSS, Encoder, Run
from looplm.data.holdout import Selection
from looplm.data.passages import Excerpt
from looplm.data.shuffle import keyed, permuted
from looplm.data.store import prompt_key
from looplm.tasks import Part, Problem, Task
from looplm.util.errors import LooplmError

_PACKED_TOGETHER = 4096  # examples; more would pack no better
_TASK_VALIDATION_TOKENS = 16384
_MOST_AVOIDED = 2000  # problems in a row


class Rows(Protocol):
    size: int | None  # in one epoch; None if they never repeat
    packed: bool  # whether a row may hold several runs
    description: str

    def row(self, index: int) -> list[Run]: ...


class TextRows:
    """With a seed the text is a ring, which each epoch cuts at other places. Without one, an epoch covers it once."""

    def __init__(self, text: Excerpt, opening_id: int | None, context: int, seed: str | None) -> None:
        """A run starts at each `opening_id`."""
        self._text = text
        self._opening_id = opening_id
        self._context = context
        self._seed = seed
        targets = len(text) - 1 if seed is None else len(text)
        self._size = -(-targets // context)
        self.size: int | None = self._size
        self.packed = opening_id is not None
        self.description = f"{len(text):,} tokens of text"

    def row(self, index: int) -> list[Run]:
        epoch, index = divmod(index, self._size)
        total = len(self._text)
        key = f"{self._seed} {epoch}"
        start = self._context * permuted(index, self._size, key)
        if self._seed is None:
            positions = np.arange(start, min(start + self._context + 1, total))
        else:
            start += keyed(key) % total if self._size > 1 else 0
            positions = np.arange(start, start + min(self._context, total) + 1) % total
        window = self._text.take(positions)
        cuts = (1 + np.flatnonzero(window[1:-1] == self._opening_id)).tolist() if self.packed else []
        return [Run(window[first : last + 1]) for first, last in pairwise([0, *cuts, len(window) - 1])]


class ExampleRows:
    """Whole examples, packed once. Nothing attends across them, so only the order of rows needs shuffling."""

    packed = True

    def __init__(self, chosen: Selection, context: int, truncate: bool, seed: str | None) -> None:
        """Examples that do not fit are cut or left out."""
        self._store = chosen.store
        self._context = context
        self._seed = seed
        self._members, self._ends, counts = self._packed(chosen, truncate)
        self.truncated, self.dropped = counts
        self.size: int | None = len(self._ends) - 1
        facts = self._store.facts
        kind = "examples"
        if self._store.examples == facts.completions:
            kind = "raw completions"
        elif not facts.completions and not facts.id_examples:
            kind = "chats"
        self.description = f"{len(self._members):,} {kind}"

    def _packed(self, chosen: Selection, truncate: bool) -> tuple[np.ndarray, np.ndarray, list[int]]:
        """The rows' examples end to end, where each row ends among them, and what `_pack` counts."""

        def build(folder: Path) -> list[int]:
            with (folder / "members").open("wb") as members, (folder / "ends").open("wb") as ends:
                return self._pack(chosen.example_indices(), truncate, members, ends)

        if self._store.folder is None:
            members = io.BytesIO()
            ends = io.BytesIO()
            counts = self._pack(chosen.example_indices(), truncate, members, ends)
            return np.frombuffer(members.getvalue(), np.int64), np.frombuffer(ends.getvalue(), np.int64), counts
        name = digest(chosen.examples, chosen.inverted, self._context, truncate)
        folder, counts = cached(self._store.folder, name, "rows", build)
        return mapped(folder / "members", np.int64), mapped(folder / "ends", np.int64), counts

    def _pack(self, chosen: Iterator[int], truncate: bool, members: IO[bytes], ends: IO[bytes]) -> list[int]:
        store = self._store
        context = self._context
        truncated = 0
        dropped = 0
        total = 0
        ends.write(np.int64(0).tobytes())
        while group := list(islice(chosen, _PACKED_TOGETHER)):
            indices = np.array(group)
            lengths = store.ends[indices + 1] - store.ends[indices] - 1
            kept = lengths <= context
            if truncate:
                for long in np.flatnonzero(~kept):  # it stays if some of its response is left
                    kept[long] = (store.example(indices[long], context).targets != NO_LOSS).any()
            truncated += int((lengths[kept] > context).sum())
            dropped += int((~kept).sum())
            for row in _best_fit(indices[kept].tolist(), lengths[kept].clip(max=context).tolist(), context):
                total += len(row)
                members.write(np.array(row, np.int64).tobytes())
                ends.write(np.int64(total).tobytes())
        return [truncated, dropped]

    def row(self, index: int) -> list[Run]:
        size = len(self._ends) - 1
        epoch, index = divmod(index, size)
        index = permuted(index, size, f"{self._seed} {epoch}")
        members = self._members[self._ends[index] : self._ends[index + 1]]
        return [self._store.example(member, self._context) for member in members.tolist()]


def _best_fit(items: list[int], lengths: list[int], capacity: int) -> list[list[int]]:
    """Longest first, each into the fullest row that has room."""
    rows: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # (free positions, row), in order
    for length, item in sorted(zip(lengths, items, strict=True), reverse=True):
        place = bisect_left(rooms, (length, 0))
        if place == len(rooms):
            rooms.append((capacity, len(rows)))
            rows.append([])
        room, row = rooms.pop(place)
        rows[row].append(item)
        insort(rooms, (room - length, row))
    return rows


class TaskRows:
    packed = True

    def __init__(
        self, task: Task, part: Part, encoder: Encoder, context: int, seed: int, avoided: Set[int] = frozenset()
    ) -> None:
        """It passes over problems whose `prompt_key` is `avoided`."""
        self._task = task
        self._part = part
        self._encoder = encoder
        self._context = context
        self._seed = seed
        self._avoided = avoided
        self._shortest, longest = task_lengths(task, encoder)
        if longest > context:
            raise LooplmError(f"task {task} needs a context of {longest} tokens, and it is {context}")
        self.size = None if part == "train" else max(8, _TASK_VALIDATION_TOKENS // context)
        self.description = f"task {task}" if part == "train" else f"other {task.name} problems"

    def row(self, index: int) -> list[Run]:
        return [run for _, run in self._filled(index % self.size if self.size else index)]

    def prompt_keys(self) -> set[int]:
        """Of one epoch."""
        return {prompt_key(problem.prompt) for index in range(self.size or 0) for problem, _ in self._filled(index)}

    def _filled(self, index: int) -> Iterator[tuple[Problem, Run]]:
        room = self._context
        for problem in self._problems(index * self._context):
            (run,) = self._encoder.completions([problem])
            if run.length > room and room < self._context:
                return
            if run.length <= room:
                yield problem, run
                room -= run.length
                if room < self._shortest:
                    return

    def _problems(self, first: int) -> Iterator[Problem]:
        avoided = 0
        for number in count(first):
            problem = self._task.problem(self._part, self._seed, number)
            if not self._avoided or prompt_key(problem.prompt) not in self._avoided:
                avoided = 0
                yield problem
                continue
            avoided += 1
            if avoided == _MOST_AVOIDED:
                raise LooplmError(f"the validation data holds every problem of task {self._task}; make the task larger")


def task_lengths(task: Task, encoder: Encoder) -> tuple[int, int]:
    """The shortest problem of a sample, and a context with some room above its longest."""
    lengths = [run.length for run in encoder.completions([task.problem("train", 0, index) for index in range(64)])]
    return min(lengths), max(lengths) + (max(lengths) - min(lengths)) // 2
