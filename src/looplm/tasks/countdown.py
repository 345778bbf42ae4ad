"""Countdown: reach a target with + - * /, using each of some numbers once."""

import ast
import operator
import re
from fractions import Fraction
from random import Random
from typing import Annotated, Any

from pydantic import Field

from looplm.tasks.task import Problem, Task

_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_SIGNS = str.maketrans("x\u00d7\u00f7\u2212;", "**/-,")


class Countdown(Task):
    name = "countdown"
    numbers: Annotated[int, Field(ge=2, le=8)] = 3
    largest: Annotated[int, Field(ge=3, le=1000)] = 20  # the numbers are from 1 to this
    target: Annotated[int, Field(ge=10, le=10**6)] = 100  # and the target from 1 to this

    def draw(self, random: Random) -> Problem:
        while True:
            numbers = [random.randint(1, self.largest) for _ in range(self.numbers)]
            pool, steps = list(numbers), []
            while len(pool) > 1:
                small, large = sorted(pool.pop(random.randrange(len(pool))) for _ in range(2))
                results = {"+": large + small, "-": large - small, "*": large * small}
                results["/"] = 0 if large % small else large // small
                sign = random.choice([sign for sign, value in results.items() if value])
                steps.append(f"{large}{sign}{small}={results[sign]}")
                pool.append(results[sign])
            if pool[0] <= self.target:
                return Problem(f"make {pool[0]} from {' '.join(map(str, numbers))}:", ",".join(steps))

    def identity(self, problem: Problem) -> str:
        target, *numbers = _numbers(problem)
        return repr((target, sorted(numbers)))

    def accepts(self, problem: Problem, answer: str) -> bool:
        """One expression, or steps with commas between. A step uses up its numbers, and later ones use its result."""
        target, *pool = map(Fraction, _numbers(problem))
        try:
            for step in answer.translate(_SIGNS).split(","):
                if not (match := re.fullmatch(r"([-+*/()0-9]{1,120})(?:=(-?[0-9]+(?:/[0-9]+)?))?", step)):
                    return False
                pool.append(_evaluate(ast.parse(match[1], mode="eval").body, pool))
                if match[2] and Fraction(match[2]) != pool[-1]:
                    return False
        except (SyntaxError, ValueError, ZeroDivisionError):
            return False
        return pool == [target]

    @property
    def answer_length(self) -> int:
        digits = len(str(self.largest))
        return sum(2 * count * digits + 3 for count in range(2, self.numbers + 1))


def _numbers(problem: Problem) -> list[int]:
    return [int(word) for word in re.findall(r"\d+", problem.prompt)]


def _evaluate(node: ast.expr, pool: list[Fraction]) -> Fraction:
    """Takes the numbers that it uses out of `pool`."""
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](_evaluate(node.left, pool), _evaluate(node.right, pool))
    value = Fraction(ast.unparse(node))  # a number, perhaps below zero; anything else is a ValueError
    pool.remove(value)
    return value
