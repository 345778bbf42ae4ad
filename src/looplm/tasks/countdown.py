"""Countdown: reach a target with + - * /, using each of some numbers once."""

import ast
import operator
import re
from fractions import Fraction
from random import Random
from typing import Annotated, Any, ClassVar

from pydantic import Field

from looplm.tasks.task import Problem, Task

_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_SIGNS = str.maketrans("x\u00d7\u00f7\u2212;", "**/-,")
_STEP = re.compile(r"(?P<expression>[-+*/()0-9]{1,120})(?:=(?P<result>-?[0-9]+(?:/[0-9]+)?))?")


class Countdown(Task):
    name = "countdown"
    needs_reference: ClassVar[bool] = False
    numbers: Annotated[int, Field(ge=2, le=8)] = 3
    largest: Annotated[int, Field(ge=3, le=1000)] = 20  # the numbers are from 1 to this
    target: Annotated[int, Field(ge=10, le=10**6)] = 100  # and the target from 1 to this
    aimless: bool | None = None  # the answers are legal steps that ignore the target: data that teaches only the rules

    def draw(self, random: Random) -> Problem:
        while True:
            numbers = [random.randint(1, self.largest) for _ in range(self.numbers)]
            target, steps = play(numbers, random)
            if target <= self.target:
                break
        while self.aimless:
            result, steps = play(numbers, random)
            if result <= self.target:
                break
        return Problem(f"make {target} from {' '.join(map(str, numbers))}:", steps)

    def identity(self, problem: Problem) -> str:
        target, *numbers = _numbers(problem)
        return repr((target, sorted(numbers)))

    def accepts(self, problem: Problem, answer: str) -> bool:
        return self.result(problem, answer) == _numbers(problem)[0]

    def result(self, problem: Problem, answer: str) -> Fraction | None:
        """What the answer makes, or None if it breaks a rule.

        It is one expression, or steps with commas between. A step uses up its numbers, and later ones use its result.
        """
        pool = [Fraction(number) for number in _numbers(problem)[1:]]
        try:
            for step in answer.translate(_SIGNS).split(","):
                match = _STEP.fullmatch(step)
                if not match:
                    return None
                pool.append(_evaluate(ast.parse(match["expression"], mode="eval").body, pool))
                if match["result"] and Fraction(match["result"]) != pool[-1]:
                    return None
        except SyntaxError, ValueError, ZeroDivisionError:
            return None
        return pool[0] if len(pool) == 1 else None

    @property
    def answer_length(self) -> int:
        digits = len(str(self.largest))
        return sum(2 * count * digits + 3 for count in range(2, self.numbers + 1))


def play(numbers: list[int], random: Random) -> tuple[int, str]:
    """Random steps, and what they make."""
    pool = list(numbers)
    steps = []
    while len(pool) > 1:
        small, large = sorted(pool.pop(random.randrange(len(pool))) for _ in range(2))
        results = {"+": large + small, "-": large - small, "*": large * small}
        results["/"] = 0 if large % small else large // small
        sign = random.choice([sign for sign, value in results.items() if value])
        steps.append(f"{large}{sign}{small}={results[sign]}")
        pool.append(results[sign])
    return pool[0], ",".join(steps)


def _numbers(problem: Problem) -> list[int]:
    return [int(word) for word in re.findall(r"\d+", problem.prompt)]


def _evaluate(node: ast.expr, pool: list[Fraction]) -> Fraction:
    """Takes the numbers that it uses out of `pool`."""
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](_evaluate(node.left, pool), _evaluate(node.right, pool))
    value = Fraction(ast.unparse(node))  # a number, perhaps below zero; anything else is a ValueError
    pool.remove(value)
    return value
