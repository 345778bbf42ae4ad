"""Where the prompts come from: a generated task, or files with a row for each problem.

A row is read by the code that training uses, up to its reply. The reply is the gold answer, which only the reward sees.
"""

import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple

from looplm.data.cache import digest
from looplm.data.messages import holds_messages
from looplm.data.readers import Schema, has_columns
from looplm.data.records import PROMPT_FIELDS, read_prompt
from looplm.data.shuffle import permuted
from looplm.data.sources import Files, HubData, open_sources
from looplm.data.store import prompt_key
from looplm.tasks import TASKS, Part, Problem, Task, is_task, open_task
from looplm.util.errors import LooplmError, LooplmWarning
from looplm.util.jsons import parse_json

type Problems = Generated | Listed

_TASK_SAMPLE = 256
_REDRAWS = 1000
_PARTS_OF_A_QUESTION = (
    *("prompt", "question", "problem", "instruction", "input", "context", "choices", "options", "a", "option_a"),
    *("passage", "paragraph", "article", "story", "body", "documents", "table", "starter_code", "image", "images"),
)


class Example(NamedTuple):
    prompt: str | list[dict[str, Any]]
    fields: dict[str, Any]  # the whole row, under lower-case names
    place: str
    chat_options: Mapping[str, Any] = {}  # the row's tools and template variables, as `LLM.chat` takes them
    reply: str | None = None  # the assistant's turn with which the row's messages ended

    @property
    def question(self) -> str:
        """What the row asks, without its layout, system prompt and spacing."""
        if isinstance(self.prompt, str):
            return " ".join(self.prompt.split())
        turns = [str(each.get("content")) for each in self.prompt if each["role"] not in ("system", "developer")]
        return " ".join(" ".join(turns).split())

    @property
    def key(self) -> int:
        """Equal for rows that ask the same, by the rule that training's hold-out has."""
        return prompt_key(self.question)

    def first_field(self, names: Iterable[str]) -> Any:
        """The first of these that is not empty, or None."""
        for name in names:
            value = self.fields.get(name)
            if value not in (None, [], {}) and not (isinstance(value, str) and not value.strip()):
                return value
        return None

    @property
    def ground_truth(self) -> Any:
        """Where verl's data sets keep an answer, or tests."""
        holder = self.fields.get("reward_model")
        if isinstance(holder, str) and holder.lstrip().startswith("{"):  # a cell of a table
            try:
                holder = parse_json(holder)
            except ValueError as error:
                raise LooplmError(f"{self.place}: 'reward_model' is not valid JSON: {error}") from None
        return holder.get("ground_truth") if isinstance(holder, Mapping) else None

    def __str__(self) -> str:
        text = self.prompt if isinstance(self.prompt, str) else str(self.prompt[-1].get("content"))
        return f"{self.place} ({text[:80]!r})"


class Generated:
    def __init__(self, task: Task, part: Part) -> None:
        self.task = task
        self.name = f"task {task}"
        self.fingerprint = self.name
        self.known = [self._example(problem) for problem in task.problems(part, 0, _TASK_SAMPLE)]  # a sample
        self._part = part
        self._held_out: Set[int] = frozenset()

    def hold_out(self, keys: Set[int]) -> None:
        self._held_out = keys

    def example(self, index: int, seed: int) -> Example:
        for redraw in range(_REDRAWS):
            example = self._example(self.task.problem(self._part, seed + (redraw << 64), index))
            if example.key not in self._held_out:
                return example
        raise LooplmError(f"the problems of {self.name} are the same as those held out for validation")

    def _example(self, problem: Problem) -> Example:
        return Example(problem.prompt, problem._asdict(), f"task {self.task.name}")


class Listed:
    """Each epoch has every row once, in a new order."""

    def __init__(self, source: Files) -> None:
        texts = [path for path in source.paths if not has_columns(path)]
        if texts and not isinstance(source, HubData):
            raise LooplmError(f"{texts[0]}: problems are rows of a .jsonl, .json, .csv, .tsv or .parquet file")
        self.known: list[Example] = [example for stream in source.streams(_SCHEMA) for example in stream]
        if not self.known:
            raise LooplmError(f"{source.name} holds no problems")
        _warn_of_unseen_fields(self.known)
        self.fingerprint = digest([json.dumps(each.fields, sort_keys=True, default=str) for each in self.known])
        self._source = source.name
        self._left_out = 0

    @property
    def name(self) -> str:
        name = f"{len(self.known):,} problems of {self._source}"
        return f"{name}, without {self._left_out:,} that are for validation" if self._left_out else name

    def hold_out(self, keys: Set[int]) -> None:
        kept = [each for each in self.known if each.key not in keys]
        if not kept:
            same = f"every problem of {self._source} is in both the task and the validation"
            raise LooplmError(f"{same}, and the same ones cannot serve for both; validate on others")
        self._left_out += len(self.known) - len(kept)
        self.known = kept

    def example(self, index: int, seed: int) -> Example:
        epoch, index = divmod(index, len(self.known))
        return self.known[permuted(index, len(self.known), f"{seed} {epoch}")]


def _warn_of_unseen_fields(examples: list[Example]) -> None:
    """Other fields may be meant for the reward alone."""
    for name in _PARTS_OF_A_QUESTION:
        example = next((each for each in examples if not _is_shown(each, name)), None)
        if example:
            message = f"{example.place}: the model is not shown the field '{name}'; write it into the prompt"
            warnings.warn(message, LooplmWarning, 3)


def _is_shown(example: Example, name: str) -> bool:
    value = example.first_field([name])
    if value is None or (name in PROMPT_FIELDS and holds_messages(value)):
        return True
    parts = value if isinstance(value, list) else [value]
    return all(" ".join(str(part).split()) in example.question for part in parts)


def names_a_task(given: Any) -> bool:
    return isinstance(given, Task) or (isinstance(given, str) and is_task(given))


def open_problems(given: Any, part: Part = "train") -> Problems:
    if names_a_task(given):
        return Generated(given if isinstance(given, Task) else open_task(given), part)
    if not isinstance(given, str | os.PathLike):
        raise LooplmError(f"a task is a generated task's name, a file, a folder or hf:owner/name, not {given!r:.60}")
    if str(given).replace("-", "_").isidentifier() and not os.path.exists(given):
        raise LooplmError(f"{given} is neither a file nor a generated task; those are {', '.join(TASKS)}")
    (source,) = open_sources(given)[0]
    return Generated(source, part) if isinstance(source, Task) else Listed(source)


def _layout(names: Iterable[str]) -> tuple[str, ...] | None:
    found = tuple(name.strip().lower() for name in names)
    return tuple(filter(None, found)) if set(found) & set(PROMPT_FIELDS) else None


def _examples(row: Any, place: str) -> Iterator[Example]:
    asked = read_prompt(row, place)
    fields = {str(name).strip().lower(): value for name, value in row.items() if value is not None}
    options = {"tools": asked.tools, "template_options": dict(asked.options)}
    options = {name: value for name, value in options.items() if value}
    yield Example(_without_the_working(asked.content, asked.reply), fields, place, options, asked.reply)


def _without_the_working(prompt: Any, reply: str | None) -> Any:
    """The tool calls that led to the gold reply, and their results, give it away too."""
    if reply is None:
        return prompt
    asking = [index for index, message in enumerate(prompt) if message["role"] == "user"]
    return prompt[: asking[-1] + 1] if asking else prompt


_SCHEMA = Schema(_examples, _layout, f"one of {', '.join(PROMPT_FIELDS)}")
