"""Recall: keys are given digits, over and over, and one key's latest digit is asked for."""

from random import Random
from string import ascii_lowercase, digits
from typing import Annotated, Self

from pydantic import Field, model_validator

from looplm.tasks.task import Problem, Task

_Pairs = Annotated[int, Field(ge=1, le=1024)]


class Recall(Task):
    name = "recall"
    length: _Pairs = 12
    keys: Annotated[int, Field(ge=2, le=26)] = 4
    distance: _Pairs | None = None  # of the answer's pair, the last being 1; by default any, each as often

    @model_validator(mode="after")
    def _within(self) -> Self:
        if (self.distance or 1) > self.length:
            raise ValueError(f"distance is more than length, {self.length}")
        return self

    def draw(self, random: Random) -> Problem:
        alphabet = ascii_lowercase[: self.keys]
        distance = self.distance or random.randint(1, self.length)
        asked = random.choice(alphabet)
        values = random.choices(digits, k=self.length)
        later = random.choices(alphabet.replace(asked, ""), k=distance - 1)
        keys = [*random.choices(alphabet, k=self.length - distance), asked, *later]
        pairs = " ".join(key + value for key, value in zip(keys, values, strict=True))
        return Problem(f"recall {pairs} {asked}=", values[-distance])

    @property
    def answer_length(self) -> int:
        return 1
