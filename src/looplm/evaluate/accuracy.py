"""Accuracy on a generated task, over problems that no training run has seen."""

from collections.abc import Sequence
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from looplm.errors import LooplmError
from looplm.evaluate.measurement import UNFILTERED, Measurement, Score, check_count, in_batches, share_interval
from looplm.evaluate.setting import Setting
from looplm.tasks import Problem, Task, open_task

if TYPE_CHECKING:
    from looplm.llm import LLM

DEFAULT_PROBLEMS = 1000
_SPARE_TOKENS = 4  # so that an answer which runs on is seen to be wrong


class Accuracy:
    def __init__(
        self,
        task: str | Task,
        limit: int | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
    ) -> None:
        """By default the model answers greedily, in little more than the length of a reference answer."""
        check_count("limit", limit, most=1_000_000)
        check_count("max_tokens", max_tokens)
        self.task = open_task(task) if isinstance(task, str) else task
        self._limit, self._max_tokens, self._temperature = limit or DEFAULT_PROBLEMS, max_tokens, temperature or 0
        self._problems: dict[int, list[Problem]] = {}

    def measure(self, llm: "LLM", settings: Sequence[Setting], seed: int) -> list[Measurement]:
        return [self._solve(llm, setting, seed) for setting in settings]  # each depth writes its own text

    def _solve(self, llm: "LLM", setting: Setting, seed: int) -> Measurement:
        if not llm.tokenizer:
            raise LooplmError(f"a task needs a tokenizer, and {setting.model} has no tokenizer.json")
        if seed not in self._problems:
            self._problems[seed] = self.task.problems("test", seed, self._limit)
        problems = self._problems[seed]
        prompts = [llm.tokenizer.encode(problem.prompt) for problem in problems]
        room = max(1, llm.spec.context - max(map(len, prompts)))
        options = setting.options | UNFILTERED | {"temperature": self._temperature, "seed": seed}
        options["max_tokens"] = self._max_tokens or min(room, self.task.answer_length + _SPARE_TOKENS)
        start, results = perf_counter(), []
        for batch in in_batches(range(len(prompts)), 256, "solving"):
            results += llm.complete([llm.prepare(prompts[index], sample=index, **options) for index in batch])
        seconds = perf_counter() - start
        right = np.array(
            [self.task.check(*pair) for pair in zip(problems, (each.text for each in results), strict=True)]
        )
        accuracy, loops = float(right.mean()), [depth for result in results for depth in result.loops]
        score = Score("accuracy", accuracy, share_interval(accuracy, len(right)))
        facts = {"task": str(self.task), "problems": len(right), "tokens": len(loops), "backend": "engine"}
        return Measurement([score], facts, sum(loops) / len(loops), seconds, prompts[:8], right.astype(np.float32))
