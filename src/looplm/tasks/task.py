"""What the tasks share: seeded problems, in parts that never overlap, and reading an answer."""

import hashlib
from abc import abstractmethod
from random import Random
from typing import ClassVar, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from looplm.util.errors import LooplmError

Part = Literal["train", "validation", "test"]

_SHARES: tuple[Part, ...] = ("test",) * 2 + ("validation",) + ("train",) * 13
_ATTEMPTS = 2000
_MOST_REPEATS = 200
MAX_ANSWER_CHARACTERS = 2048


class Problem(NamedTuple):
    prompt: str  # raw text, which the answer follows directly
    answer: str  # one right answer; `Task.check` accepts the others too


class Task(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)
    name: ClassVar[str]
    needs_reference: ClassVar[bool] = True  # whether `accepts` compares with `Problem.answer`

    @abstractmethod
    def draw(self, random: Random) -> Problem:
        """Any problem, of whichever part."""

    @property
    @abstractmethod
    def answer_length(self) -> int:
        """The most characters, and so tokens, in a reference answer."""

    def accepts(self, problem: Problem, answer: str) -> bool:
        return answer == problem.answer

    def identity(self, problem: Problem) -> str | None:
        """Equal for problems that are the same but for their order. None if two draws are never the same."""
        return problem.prompt

    def problem(self, part: Part, seed: int, index: int) -> Problem:
        """A hash gives each problem to one part, so no seed trains on a test problem."""
        random = Random(f"{self.name} {part} {seed} {index}")
        for _ in range(_ATTEMPTS):
            problem = self.draw(random)
            identity = self.identity(problem)
            if identity is None or _part_of(identity) == part:
                return problem
        raise LooplmError(f"task {self} has too few problems to set some aside as its {part} part; make it larger")

    def problems(self, part: Part, seed: int, count: int) -> list[Problem]:
        """Different problems: `count` of them, or fewer if a small task runs out."""
        found: dict[str, Problem] = {}
        index = 0
        repeats = 0  # in a row
        while len(found) < count and repeats < _MOST_REPEATS:
            problem = self.problem(part, seed, index)
            index += 1
            repeats = repeats + 1 if problem.prompt in found else 0
            found.setdefault(problem.prompt, problem)
        return list(found.values())

    def answer_in(self, response: str) -> str:
        """The first line after any reasoning, without spaces: what is checked, and what a vote counts."""
        line = response.rpartition("</think>")[2].strip().partition("\n")[0]
        return "".join(line.split()).removesuffix(".")

    def check(self, problem: Problem, response: str) -> bool:
        """Whether a model's text solves the problem. Any text is safe to pass."""
        answer = self.answer_in(response)
        return len(answer) <= MAX_ANSWER_CHARACTERS and self.accepts(problem, answer)

    def __str__(self) -> str:
        """As `open_task` reads it."""
        return f"{self.name}:" + ",".join(f"{key}={value}" for key, value in self if value is not None)


def _part_of(identity: str) -> Part:
    return _SHARES[hashlib.sha256(identity.encode()).digest()[0] % len(_SHARES)]
