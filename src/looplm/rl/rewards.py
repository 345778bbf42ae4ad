"""What a response earns: from a task's checker, the maths or the code reward, or the user's function."""

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from looplm.rl.maths_reward import MathsReward, has_answer
from looplm.rl.problems import Example, Generated, Problems
from looplm.rl.recipe import RlStage
from looplm.solve.functions import as_score, blaming, function_name, is_function, open_function
from looplm.tasks import Problem, Task
from looplm.util.errors import LooplmError
from looplm.util.machine import usable_cores
lazy from looplm.rl.code_reward import CodeReward, has_tests


class Reward(NamedTuple):
    name: str
    score: Callable[[Example, str], Any]
    check: Callable[[Sequence[Example]], None] = lambda _: None  # comes first, and refuses a row that cannot be scored
    threads: int = 1

    def __call__(self, pairs: Sequence[tuple[Example, str]]) -> list[float]:
        if self.threads == 1:
            return [self._one(*pair) for pair in pairs]
        with ThreadPoolExecutor(self.threads) as pool:
            return list(pool.map(lambda pair: self._one(*pair), pairs))

    def _one(self, example: Example, response: str) -> float:
        with blaming(f"the reward {self.name}", f" on {example}, for the response {response[:80]!r}"):
            return as_score(self.score(example, response))


def open_reward(stage: RlStage, problems: Problems) -> Reward:
    """By default a task's own, or what the first row has fields for."""
    if is_function(stage.reward):
        return _from_function(stage.reward)
    if stage.reward is None and isinstance(problems, Generated):
        return _from_task(problems.task)
    name = _usual_reward(problems.known[0]) if stage.reward is None else stage.reward
    if name == "code":
        code = CodeReward(stage.test_seconds, stage.test_megabytes)
        return Reward("code", code.score, code.check, usable_cores())
    if name in ("maths", "math"):
        maths = MathsReward()
        return Reward("maths", maths.score, maths.check)
    raise LooplmError(f"reward must be maths, code or FILE.py:FUNCTION, not {name!r:.60}")


def _usual_reward(example: Example) -> str:
    if has_tests(example):
        return "code"
    if has_answer(example):
        return "maths"
    raise LooplmError(f"{example.place}: there is no 'answer' and no 'tests'; add one, or give --reward FILE.py:NAME")


def _from_function(given: Any) -> Reward:
    function = open_function(given)
    return Reward(function_name(function), lambda example, text: function(copy.deepcopy(example.fields), text))


def _from_task(task: Task) -> Reward:
    def problem(example: Example) -> Problem:
        return Problem(example.fields["prompt"], str(example.fields["answer"]))

    def check(examples: Sequence[Example]) -> None:
        for example in examples:  # those for validation may come from a file
            if not example.fields.keys() >= {"prompt", "answer"}:
                raise LooplmError(f"{example.place}: a problem of {task.name} needs 'prompt' and 'answer'")

    return Reward(task.name, lambda example, text: task.check(problem(example), text), check)
