"""Parity and addition: one small state, carried along the input."""

from random import Random
from typing import Annotated, Self

from pydantic import Field, model_validator

from looplm.tasks.task import Problem, Task

_Length = Annotated[int, Field(ge=1, le=1024)]


class _Ranged(Task):
    length: _Length
    shortest: _Length | None = None  # by default every problem has the full length

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if (self.shortest or 1) > self.length:
            raise ValueError(f"shortest is more than length, {self.length}")
        return self

    def _draw_length(self, random: Random) -> int:
        return random.randint(self.shortest or self.length, self.length)


class Parity(_Ranged):
    name = "parity"
    length: _Length = 16

    def draw(self, random: Random) -> Problem:
        length = self._draw_length(random)
        bits = random.getrandbits(length)
        return Problem(f"parity {bits:0{length}b}=", str(bits.bit_count() % 2))

    @property
    def answer_length(self) -> int:
        return 1


class Addition(_Ranged):
    name = "addition"
    length: _Length = 4

    def draw(self, random: Random) -> Problem:
        first_length = self._draw_length(random)
        second_length = self._draw_length(random)
        first = _draw_number(first_length, random)
        second = _draw_number(second_length, random)
        return Problem(f"{first}+{second}=", str(first + second))

    def identity(self, problem: Problem) -> str:
        return " ".join(sorted(problem.prompt[:-1].split("+")))

    @property
    def answer_length(self) -> int:
        return self.length + 1


def _draw_number(digits: int, random: Random) -> int:
    least = 10 ** (digits - 1) if digits > 1 else 0
    return random.randrange(least, 10**digits)
