"""Where the prompts come from: a generated task, or files with a row for each problem."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from looplm.data.cache import digest
from looplm.data.readers import READERS, Schema, extension
from looplm.data.shuffle import permuted
from looplm.data.sources import Files, HubData, open_sources
from looplm.tasks import TASKS, Part, Problem, Task, is_task, open_task
from looplm.util.errors import LooplmError

PROMPTS = ("prompt", "question", "problem", "instruction", "messages", "text")  # a row's first of these is asked
_TASK_SAMPLE = 256


class Example(NamedTuple):
    prompt: str | list[dict[str, Any]]
    fields: dict[str, Any]  # the whole row, under lower-case names
    place: str

    def __str__(self) -> str:
        text = self.prompt if isinstance(self.prompt, str) else str(self.prompt[-1].get("content"))
        return f"{self.place} ({text[:80]!r})"


class Problems(Protocol):
    name: str
    fingerprint: str
    known: list[Example]  # all of them, or a sample where they never end

    def example(self, index: int, seed: int) -> Example: ...


class Generated:
    def __init__(self, task: Task, part: Part) -> None:
        self.task, self._part = task, part
        self.name = self.fingerprint = f"task {task}"
        self.known = [self._example(problem) for problem in task.problems(part, 0, _TASK_SAMPLE)]

    def example(self, index: int, seed: int) -> Example:
        return self._example(self.task.problem(self._part, seed, index))

    def _example(self, problem: Problem) -> Example:
        return Example(problem.prompt, problem._asdict(), f"task {self.task.name}")


class Listed:
    """Each epoch has every row once, in a new order."""

    def __init__(self, source: Files) -> None:
        texts = [path for path in source.paths if READERS.get(extension(path), _TEXT) is _TEXT]
        if texts and not isinstance(source, HubData):
            raise LooplmError(f"{texts[0]}: problems are rows of a .jsonl, .json, .csv, .tsv or .parquet file")
        self.known = [example for stream in source.streams(_SCHEMA) for example in stream]
        if not self.known:
            raise LooplmError(f"{source.name} holds no problems")
        self.name = f"{len(self.known):,} problems of {source.name}"
        self.fingerprint = digest([json.dumps(each.fields, sort_keys=True, default=str) for each in self.known])

    def example(self, index: int, seed: int) -> Example:
        epoch, index = divmod(index, len(self.known))
        return self.known[permuted(index, len(self.known), f"{seed} {epoch}")]


def open_problems(given: Any, part: Part = "train") -> Problems:
    if isinstance(given, Task):
        return Generated(given, part)
    if not isinstance(given, str | os.PathLike):
        raise LooplmError(f"a task is a generated task's name, a file, a folder or hf:owner/name, not {given!r:.60}")
    if isinstance(given, str) and is_task(given):
        return Generated(open_task(given), part)
    if str(given).replace("-", "_").isidentifier() and not os.path.exists(given):
        raise LooplmError(f"{given} is neither a file nor a generated task; those are {', '.join(TASKS)}")
    (source,) = open_sources(given)[0]
    return Generated(source, part) if isinstance(source, Task) else Listed(source)


def _layout(names: Iterable[str]) -> tuple[str, ...] | None:
    found = tuple(name.strip().lower() for name in names)
    return tuple(filter(None, found)) if set(found) & set(PROMPTS) else None


def _examples(row: Any, place: str) -> Iterator[Example]:
    if not isinstance(row, Mapping):
        raise LooplmError(f"{place}: a problem is an object with named fields, not {row!r:.40}")
    fields = {str(name).strip().lower(): value for name, value in row.items() if value is not None}
    if (name := next((name for name in PROMPTS if name in fields), None)) is None:
        raise LooplmError(f"{place}: a problem needs {_SCHEMA.expected}; this has {', '.join(fields) or 'none':.100}")
    prompt = fields[name]
    is_chat = isinstance(prompt, list) and prompt and all(isinstance(message, dict) for message in prompt)
    if not is_chat and (name == "messages" or not isinstance(prompt, str) or not prompt.strip()):
        wanted = "a list of messages" if name == "messages" else "some text, or a list of messages"
        raise LooplmError(f"{place}: '{name}' must be {wanted}, not {prompt!r:.40}")
    yield Example(prompt, fields, place)


_TEXT = READERS[".txt"]
_SCHEMA = Schema(_examples, _layout, f"one of {', '.join(PROMPTS)}")
