"""Accuracy on a generated task, over problems that no training run has seen."""

from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from looplm.evaluate.measurement import Measurement, Score, share_interval
from looplm.evaluate.setting import Setting
from looplm.solve.functions import is_function, open_function
from looplm.solve.groups import UNFILTERED
from looplm.solve.solver import SPARE_TOKENS, solve
from looplm.solve.work import TEMPERATURE
from looplm.tasks import Problem, Task, open_task
from looplm.util.errors import LooplmError, check_count
from looplm.util.progress import in_batches
lazy from looplm.llm import LLM

DEFAULT_PROBLEMS = 1000
_AT_ONCE = 2048  # samples
_VERIFYING = ("best", "refine")


class _Answer(NamedTuple):
    text: str
    tokens: int  # generated for it
    loops: int  # summed over those


class Accuracy:
    def __init__(
        self,
        task: str | Task,
        limit: int | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        verifier: Any = None,
        budget: int | None = None,
    ) -> None:
        """By default the model answers greedily, in little more than the length of a reference answer.

        `verifier` and `budget` are for the settings that have a strategy.
        """
        check_count("limit", limit, most=1_000_000)
        check_count("max_tokens", max_tokens)
        check_count("budget", budget, most=1 << 40)
        self.task = open_task(task) if isinstance(task, str) else task
        self._limit = limit or DEFAULT_PROBLEMS
        self._max_tokens = max_tokens
        self._temperature = temperature
        self._verifier = open_function(verifier) if is_function(verifier) else verifier
        self._budget = budget
        self._problems: dict[int, list[Problem]] = {}  # by seed

    def prepare(self, settings: Sequence[Setting]) -> None:
        for setting in settings:
            if not setting.source.tokenizer:
                raise LooplmError(f"a task needs a tokenizer, and {setting.model} has no tokenizer.json")

    def measure(self, llm: LLM, settings: Sequence[Setting], seed: int) -> list[Measurement]:
        return [self._solve(llm, setting, seed) for setting in settings]  # each depth writes its own text

    def _solve(self, llm: LLM, setting: Setting, seed: int) -> Measurement:
        assert llm.tokenizer
        if seed not in self._problems:
            self._problems[seed] = self.task.problems("test", seed, self._limit)
        problems = self._problems[seed]
        prompts = [llm.tokenizer.encode(problem.prompt) for problem in problems]
        room = max(1, llm.spec.context - max(map(len, prompts)))
        options = setting.options | UNFILTERED | {"temperature": self._temperature, "seed": seed}
        options["max_tokens"] = self._max_tokens or min(room, self.task.answer_length + SPARE_TOKENS)
        llm.engine.prefixes.clear()  # or an earlier setting's prompts would shorten this one's time
        start = perf_counter()
        if setting.strategy:
            answers = list(self._with_strategy(llm, setting, problems, options))
        else:
            answers = list(_once(llm, prompts, options | {"temperature": self._temperature or 0}))
        seconds = perf_counter() - start
        checked = [self.task.check(problem, answer.text) for problem, answer in zip(problems, answers, strict=True)]
        right = np.array(checked, np.float32)
        accuracy = sum(checked) / len(checked)
        score = Score("accuracy", accuracy, share_interval(accuracy, len(right)))
        tokens = sum(answer.tokens for answer in answers)
        facts: dict[str, Any] = {"task": str(self.task), "problems": len(right), "tokens": tokens, "backend": "engine"}
        if setting.strategy:
            facts["budget"] = self._budget
        if setting.strategy in _VERIFYING:
            facts["verifier"] = getattr(self._verifier, "__name__", self._verifier or "task")
        mean_depth = sum(answer.loops for answer in answers) / max(1, tokens)
        return Measurement([score], facts, mean_depth, seconds, prompts[:8], right)

    def _with_strategy(
        self, llm: LLM, setting: Setting, problems: list[Problem], options: dict[str, Any]
    ) -> Iterator[_Answer]:
        options = options | {"task": self.task, "samples": setting.samples, "budget": self._budget}
        if setting.strategy in _VERIFYING:
            options["verifier"] = self._verifier
        options["temperature"] = TEMPERATURE if self._temperature is None else self._temperature
        for batch in in_batches(problems, max(1, _AT_ONCE // (setting.samples or 8)), "solving"):
            for solution in solve(llm, batch, setting.strategy or "", **options):
                yield _Answer(solution.text, solution.tokens, sum(step.loops for step in solution.steps))


def _once(llm: LLM, prompts: list[list[int]], options: dict[str, Any]) -> Iterator[_Answer]:
    for batch in in_batches(range(len(prompts)), 256, "solving"):
        for result in llm.complete([llm.prepare(prompts[index], sample=index, **options) for index in batch]):
            yield _Answer(result.text, len(result.loops), sum(result.loops))
