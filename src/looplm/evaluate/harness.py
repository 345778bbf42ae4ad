"""Published benchmarks, as lm-evaluation-harness defines them."""

import difflib
import math
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.util import find_spec
from typing import Any

lazy from lm_eval import simple_evaluate
lazy from lm_eval.tasks import TaskManager

from looplm.evaluate.measurement import Measurement, Score, Z, share_interval
from looplm.evaluate.scorer import Scorer
from looplm.evaluate.setting import Setting
from looplm.tasks import TASKS
from looplm.util.errors import LooplmError, check_count
from looplm.util.hub import limit_timeouts
lazy from looplm.evaluate.harness_model import HarnessModel
lazy from looplm.llm import LLM

_ACCURACIES = ("acc", "acc_norm", "exact_match")
_HARNESS_SEED = 1234  # its default for few-shot examples, so that seed 0 gives the published prompts


class Harness:
    def __init__(
        self,
        tasks: str,
        limit: int | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        context: int | None = None,
        fewshot: int | None = None,
        chat: bool = False,
        include_path: str | None = None,
    ) -> None:
        """`tasks` are the harness's names or YAML files, with commas between. What is left out is the task's own."""
        check_count("limit", limit)
        check_count("max_tokens", max_tokens)
        check_count("fewshot", fewshot, least=0)
        generated = f"the generated tasks are {', '.join(TASKS)}"
        if not find_spec("lm_eval"):
            raise LooplmError(f"task {tasks!r:.60} needs the harness: pip install 'looplm[harness]'; {generated}")
        if include_path and not os.path.isdir(include_path):
            raise LooplmError(f"no such folder: {include_path}")

        self._names = [name.strip() for name in tasks.split(",")]
        published = not all(map(os.path.isfile, self._names))  # listing them takes seconds
        limit_timeouts()  # the harness downloads its data sets
        self._manager = TaskManager(include_path=include_path, include_defaults=published)
        for name in self._names:
            if name not in self._manager.all_tasks and not os.path.isfile(name):
                near = difflib.get_close_matches(name[:100], [*TASKS, *self._manager.all_tasks], 1)
                raise LooplmError(f"unknown task {name!r:.60}; " + (f"did you mean {near[0]}?" if near else generated))
        generation: dict[str, Any] = {"max_gen_toks": max_tokens} if max_tokens else {}
        if temperature is not None:
            generation |= {"temperature": temperature, "do_sample": temperature > 0}
        self._asked_context = context
        self._context = context
        self._arguments = {
            "limit": limit,
            "num_fewshot": fewshot,
            "apply_chat_template": chat,
            "gen_kwargs": generation,
        }

    def prepare(self, settings: Sequence[Setting]) -> None:
        """Long prompts and documents are cut to the context, so models that are compared get the same one."""
        self._context = self._asked_context or min(setting.spec.context for setting in settings)
        for setting in settings:
            check_count("context", self._context, 2, setting.spec.context)

    def measure(self, llm: LLM, settings: Sequence[Setting], seed: int) -> list[Measurement]:
        options = settings[0].options_at_any_depth
        measurements = []
        scorer = Scorer(llm, [setting.depth for setting in settings], seed=seed, **options)
        for setting in settings:
            model = HarnessModel(llm, setting.depth, max_length=self._context, seed=seed, **options)
            model.scorer = scorer
            measurements.append(self._evaluate(model, seed))
        return measurements

    def _evaluate(self, model: HarnessModel, seed: int) -> Measurement:
        seeds = dict.fromkeys(("numpy_random_seed", "torch_random_seed", "fewshot_random_seed"), _HARNESS_SEED + seed)
        try:
            with redirect_stdout(sys.stderr):
                output = simple_evaluate(
                    model, tasks=self._names, task_manager=self._manager, log_samples=False, random_seed=seed,
                    **seeds, **self._arguments,
                )  # fmt: skip
        except LooplmError:
            raise
        except Exception as error:  # tasks are programs, and load their data from anywhere
            raise LooplmError(f"the harness could not run {', '.join(self._names)}: {error!r:.400}") from error
        members = {name for group in output.get("group_subtasks", {}).values() for name in group}
        results = {name: _numbers(result) for name, result in output["results"].items()}
        shown = [name for name in results if name not in members and results[name]] or list(results)
        counts = {name: count["effective"] for name, count in output["n-samples"].items()}
        scores = [score for name in shown for score in _scores(name, results[name], counts.get(name))]
        if not scores:
            raise LooplmError(f"{', '.join(self._names)} reports no metric")
        facts = {"task": ",".join(self._names), "problems": sum(counts.values()), "tokens": model.tokens}
        accuracies = [score for score in scores if score.name.rpartition(": ")[2].split(",")[0] in _ACCURACIES]
        if accuracies:
            facts |= {"accuracy": accuracies[0].value, "accuracy_interval": accuracies[0].interval}
        facts |= {"context": model.max_length, "backend": "engine", "harness": results}
        return Measurement(scores, facts, model.loops / max(1, model.tokens), model.seconds, model.prompts)


def _numbers(result: dict[str, Any]) -> dict[str, float]:
    """The metrics, each named "metric,filter"."""
    numbers = {key: float(value) for key, value in result.items() if "," in key and isinstance(value, int | float)}
    return {key: value for key, value in numbers.items() if math.isfinite(value)}  # JSON has no others


def _scores(task: str, result: dict[str, float], count: int | None) -> list[Score]:
    scores = []
    for key, value in result.items():
        metric, _, extraction = key.partition(",")
        error = result.get(f"{metric}_stderr,{extraction}")
        interval = None if error is None else (value - Z * error, value + Z * error)
        if metric in _ACCURACIES and count and 0 <= value <= 1:
            interval = share_interval(value, count)
        if not metric.endswith("_stderr"):
            scores.append(Score(f"{task}: {key.removesuffix(',none')}", value, interval))
    return scores
