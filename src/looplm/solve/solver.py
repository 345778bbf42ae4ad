"""`solve`: takes every problem's plan forward together."""

import secrets
from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from looplm.solve.groups import complete
from looplm.solve.strategies import Strategy
from looplm.solve.trace import Solution
from looplm.solve.verifiers import open_verifier
from looplm.solve.work import Plan, Work
from looplm.spec.model import describe
from looplm.tasks import Problem, Task, open_task
from looplm.util.errors import LooplmError
lazy from looplm.llm import LLM

SPARE_TOKENS = 4  # past a task's longest answer, so that one which runs on is seen to be wrong
_SET_HERE = ("sample", "cap_tokens", "logprobs", "prompt_logprobs", "score_from")
_STRATEGY_OPTIONS = [name for name in Strategy.model_fields if name != "strategy"]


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
    for name in options:
        if name in _SET_HERE:
            raise LooplmError(f"{name} has no effect in solve")
    if verifier is not None and chosen.strategy == "vote":
        raise LooplmError("a vote has no verifier; give --strategy best or refine")
    if not llm.tokenizer:
        raise LooplmError("solve needs a tokenizer, and this model has no tokenizer.json")
    if isinstance(seed, bool) or not isinstance(seed, int | None):
        raise LooplmError(f"seed must be a whole number, not {seed!r:.40}")
    task = open_task(task.removeprefix("task:")) if isinstance(task, str) else task
    if task:
        options.setdefault("max_tokens", task.answer_length + SPARE_TOKENS)
    if chat is None:
        chat = not task and llm.tokenizer.has_chat_template
    if seed is None:
        seed = secrets.randbits(63)
    judge = open_verifier(verifier, task)
    examples = [_example(each) for each in ([problems] if isinstance(problems, str | Problem) else problems)]
    solutions = [Solution(example["prompt"], chosen.strategy, seed) for example in examples]
    plans = [
        chosen.plan(Work(llm, solution, example, task, chat, chosen.budget, options), judge)
        for solution, example in zip(solutions, examples, strict=True)
    ]
    _run_together(llm, plans)
    return solutions


def _run_together(llm: LLM, plans: list[Plan[None]]) -> None:
    """Takes each plan to where it next waits for the engine, and runs all that they wait for in one batch."""
    while plans:
        waiting = {plan: next(plan, None) for plan in plans}
        plans = [plan for plan in plans if waiting[plan] is not None]
        if plans:
            complete(llm, (group for groups in waiting.values() for group in groups or ()))


def checked_strategy(**given: Any) -> Strategy:
    try:
        strategy = Strategy(**{name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        raise LooplmError(describe(error)) from None
    idle = strategy.model_fields_set & {"rounds", "passes"}
    if idle and strategy.strategy != "refine":
        raise LooplmError(f"{min(idle)} has an effect only with the strategy refine")
    return strategy


def _example(problem: Any) -> dict[str, Any]:
    example = problem._asdict() if isinstance(problem, Problem) else {"prompt": problem}
    if not isinstance(example["prompt"], str) or not example["prompt"].strip():
        raise LooplmError(f"a problem is some text, not {example['prompt']!r:.60}")
    return example
