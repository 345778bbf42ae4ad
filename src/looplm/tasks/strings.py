"""Edit distance and the longest common subsequence, drawn as by Feng et al. (arXiv 2305.15408)."""

from abc import abstractmethod
from random import Random
from string import ascii_lowercase
from typing import Annotated

from pydantic import Field

from looplm.tasks.task import Problem, Task

INSERTION = 2  # a deletion costs the same
SUBSTITUTION = 3


class _Pair(Task):
    length: Annotated[int, Field(ge=4, le=256)] = 10  # of one string; the other has 3 fewer to 2 more
    letters: Annotated[int, Field(ge=3, le=26)] = 10  # a problem uses from 3 to this many
    alphabet: Annotated[int, Field(ge=3, le=26)] | None = None  # they are among the first this many; by default 26

    @abstractmethod
    def measure(self, first: list[str], second: list[str]) -> int: ...

    def draw(self, random: Random) -> Problem:
        allowed = ascii_lowercase[: self.alphabet]
        alphabet = random.sample(allowed, random.randint(3, min(self.letters, len(allowed))))
        first = random.choices(alphabet, k=self.length)
        related = random.random() >= 0.4
        lengths = range(self.length - 3, self.length + 3)
        second = first
        while second == first or len(second) not in lengths:
            second = _edited(first, alphabet, random) if related else random.choices(alphabet, k=random.choice(lengths))
        first, second = sorted((first, second), key=len)
        # With a space before it, each letter is a token of its own.
        return Problem(f"{self.name} {' '.join(first)} | {' '.join(second)} =", str(self.measure(first, second)))

    def identity(self, problem: Problem) -> str:
        return "|".join(sorted(problem.prompt.removeprefix(self.name)[:-1].split("|")))

    @property
    def answer_length(self) -> int:
        return len(str(SUBSTITUTION * (self.length + 2)))


def _edited(word: list[str], alphabet: list[str], random: Random) -> list[str]:
    word = list(word)
    for _ in range(random.randint(1, len(word))):
        removed, added = random.choice([(0, 1), (1, 0), (1, 1)])
        place = random.randint(0, len(word) - removed)
        word[place : place + removed] = random.choices(alphabet, k=added)
    return word


def _distance(first: list[str], second: list[str], substitution: int) -> int:
    row = [INSERTION * index for index in range(len(second) + 1)]
    for letter in first:
        above = row
        row = [above[0] + INSERTION]
        for other, diagonal, up in zip(second, above, above[1:], strict=False):
            row.append(diagonal if letter == other else min(diagonal + substitution, min(up, row[-1]) + INSERTION))
    return row[-1]


class EditDistance(_Pair):
    name = "edit-distance"

    def measure(self, first: list[str], second: list[str]) -> int:
        return _distance(first, second, SUBSTITUTION)


class CommonSubsequence(_Pair):
    name = "lcs"

    def measure(self, first: list[str], second: list[str]) -> int:
        # When substituting saves nothing, the edits are exactly the letters outside the common subsequence.
        return (len(first) + len(second) - _distance(first, second, 2 * INSERTION) // INSERTION) // 2
