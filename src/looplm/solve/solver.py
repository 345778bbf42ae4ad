"""`solve`: takes every problem's plan forward together."""

import secrets
from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from looplm.solve.groups import complete
from looplm.solve.strategies import Strategy
from looplm.solve.trace import Solution
from looplm.solve.verifiers import open_verifier
from looplm.solve.work import Work
from looplm.spec.model import describe
from looplm.tasks import Problem, Task, open_task
from looplm.util.errors import LooplmError
lazy from looplm.llm import LLM

SPARE_TOKENS = 4  # past a task's longest answer, so that one which runs on is seen to be wrong
_SET_HERE = ("sample", "cap_tokens", "logprobs", "prompt_logprobs", "score_from")


def solve(
    llm: LLM,
    problems: str | Problem | Sequence[str | Problem],
    strategy: str = "vote",
    *,
    verifier: Any = None,
    task: str | Task | None = None,
    chat: bool | None = None,
    seed: int | None = None,
    **options: Any,
) -> list[Solution]:
    """A solution for each problem. `options` are the fields of `Strategy`, and those of `generate`."""
    options = {name: value for name, value in options.items() if value is not None}
    chosen = checked_strategy(strategy=strategy, **{name: options.pop(name, None) for name in _STRATEGY_OPTIONS})
    if unused := [name for name in options if name in _SET_HERE]:
        raise LooplmError(f"{unused[0]} has no effect in solve")
    if verifier is not None and chosen.strategy == "vote":
        raise LooplmError("a vote has no verifier; give --strategy best or refine")
    if not llm.tokenizer:
        raise LooplmError("solve needs a tokenizer, and this model has no tokenizer.json")
    if isinstance(seed, bool) or not isinstance(seed, int | None):
        raise LooplmError(f"seed must be a whole number, not {seed!r:.40}")
    task = open_task(task.removeprefix("task:")) if isinstance(task, str) else task
    if task:
        options.setdefault("max_tokens", task.answer_length + SPARE_TOKENS)
    chat = not task and bool(llm.tokenizer.files.templates) if chat is None else chat
    judge, seed = open_verifier(verifier, task), secrets.randbits(63) if seed is None else seed
    examples = [_example(each) for each in ([problems] if isinstance(problems, str | Problem) else problems)]
    solutions = [Solution(example["prompt"], chosen.strategy, seed) for example in examples]
    plans = [
        chosen.plan(Work(llm, solution, example, task, chat, chosen.budget, options), judge)
        for solution, example in zip(solutions, examples, strict=True)
    ]
    while waiting := {plan: groups for plan in plans if (groups := next(plan, None)) is not None}:
        complete(llm, (group for groups in waiting.values() for group in groups))
        plans = list(waiting)
    return solutions


_STRATEGY_OPTIONS = [name for name in Strategy.model_fields if name != "strategy"]


def checked_strategy(**given: Any) -> Strategy:
    try:
        strategy = Strategy(**{name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        raise LooplmError(describe(error)) from None
    if strategy.strategy != "refine" and (idle := strategy.model_fields_set & {"rounds", "passes"}):
        raise LooplmError(f"{min(idle)} has an effect only with the strategy refine")
    return strategy


def _example(problem: Any) -> dict[str, Any]:
    example = problem._asdict() if isinstance(problem, Problem) else {"prompt": problem}
    if not isinstance(example["prompt"], str) or not example["prompt"].strip():
        raise LooplmError(f"a problem is some text, not {example['prompt']!r:.60}")
    return example
