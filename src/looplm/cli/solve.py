"""`looplm solve`"""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from looplm.cli.grids import answer_grid, answers_in_place, changed, show_grid
from looplm.cli.output import introduce, note, write
from looplm.cli.settings import Loading, ModelArgument, Sampling, read_prompt, with_settings
from looplm.cli.train import Name, Switch, Whole
lazy from looplm.solve.solver import checked_strategy
lazy from looplm.solve.solver import solve as solve_problems
lazy from looplm.solve.trace import Solution
lazy from looplm.tasks import Problem
lazy from looplm.util.atomic import creating, require_unused

_STOPS = {"budget": "the budget ran out", "rounds": "the rounds ran out", "context": "a prompt was over the context"}


@with_settings
def solve(
    model: ModelArgument,
    problem: Annotated[str, Argument(metavar="PROBLEM", help="Its text or grid, or - to read stdin.")],
    sampling: Sampling,
    loading: Loading,
    strategy: Annotated[str, Option(help="vote, best (of n, by a verifier) or refine.")] = "vote",
    samples: Annotated[Whole, Option(help="By default 8, or as many as the budget allows; for refine, 1.")] = None,
    budget: Annotated[Whole, Option(help="The most tokens to generate in all, critiques included.")] = None,
    verifier: Annotated[Name, Option(help="model, task or FILE.py:FUNCTION. By default the task, if any.")] = None,
    task: Annotated[Name, Option(help="The generated task that the problem is of, such as countdown.")] = None,
    reference: Annotated[Name, Option(help="The right answer, for a verifier that needs it.")] = None,
    rounds: Annotated[Whole, Option(help="The most revisions of a draft. 10 by default.")] = None,
    passes: Annotated[Whole, Option(help="The model's reviews that must all accept. 5 by default.")] = None,
    chat: Annotated[Switch, Option(help="Use the chat template. By default unless there is a task.")] = None,
    trace: Annotated[Path | None, Option(help="Save every prompt, response and verdict in this JSON file.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the result and its trace as one line of JSON.")] = False,
) -> None:
    """Answer a problem with more compute: vote, keep the best of n, or verify and refine. Or fill in a grid.

    Where the checkpoint's temperature is 0, the default is 0.7. A response that was cut off votes only if none has
    ended, and the model's verdict on it is 0. The model accepts from a score of 0.5, and a function from 1.

    Responses start in waves that could all reach --max-tokens within --budget, so a lower one gives larger batches.

    A trace lists each draft, critique, verdict and revision in steps; chosen, and a step's of, are indices into it.
    """

    choices: dict[str, Any] = {"samples": samples, "budget": budget, "rounds": rounds, "passes": passes}
    checked_strategy(strategy=strategy, **choices)
    if trace:
        require_unused(trace)
    text = str(read_prompt(problem, ids=False))
    text = text.rstrip("\n") if problem == "-" else text
    if answers_in_place(model):
        for_text = {"strategy": strategy, "verifier": verifier, "task": task, "reference": reference, "chat": chat}
        options = asdict(sampling) | asdict(loading) | choices | for_text | {"trace": trace}
        defaults = asdict(Sampling()) | asdict(Loading()) | {"strategy": "vote"}
        show_grid(answer_grid(model, text, changed(options, defaults)), as_json)
        return
    given = text if reference is None else Problem(text, reference)
    llm = loading.open(model)
    introduce(model, llm)
    (solution,) = solve_problems(
        llm, given, strategy, verifier=verifier, task=task, chat=chat, **choices, **asdict(sampling)
    )
    write((json.dumps(asdict(solution)) if as_json else solution.text) + "\n", sys.stdout)
    note(_summary(solution))
    if trace:
        with creating(trace) as file:
            file.write_text(json.dumps(asdict(solution), indent=2) + "\n", encoding="utf-8")


def _summary(solution: Solution) -> str:
    parts = [f"answer {solution.answer!r:.80}"]
    if solution.verified is None:
        parts.append(f"{solution.votes[solution.answer]} of {sum(solution.votes.values())} votes")
    else:
        parts.append("accepted by the verifier" if solution.verified else "NOT accepted by the verifier")
    attempts = [step for step in solution.steps if step.answer is not None]
    parts.append("1 attempt" if len(attempts) == 1 else f"{len(attempts)} attempts")
    cut = sum(step.finish_reason == "length" for step in attempts)
    if cut:
        parts[-1] += f" ({cut} cut off)"
    parts.append(f"{solution.tokens:,} tokens")
    if solution.stopped in _STOPS:
        parts.append(_STOPS[solution.stopped])
    return ", ".join(parts)
