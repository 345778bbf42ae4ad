"""What `looplm rl` has changed in a model's answers to the Countdown problems of `looplm eval`."""

import argparse
import re
from random import Random

from benchmarks.turns import table
from looplm import LLM
from looplm.tasks import Problem, open_task
from looplm.tasks.countdown import Countdown, play

TASK = Countdown()
WELL_FORMED = re.compile(r"\d+[-+*/]\d+=\d+,\d+[-+*/]\d+=\d+")


def misleading(problem: Problem) -> str:
    """The same numbers, with a target drawn anew. A model that ignores the target loses nothing by it."""
    listed = problem.prompt.partition(" from ")[2]
    numbers = [int(each) for each in listed[:-1].split()]
    random = Random(problem.prompt)
    while True:
        target, _ = play(numbers, random)
        if target <= TASK.target:
            return f"make {target} from {listed}"


def shares(llm: LLM, problems: list[Problem]) -> list[str]:
    def answered(prompts: list[str]) -> list[tuple[Problem, str]]:
        results = llm.generate(prompts, max_tokens=TASK.answer_length + 4, temperature=0)
        return [(problem, TASK.answer_in(result.text)) for problem, result in zip(problems, results, strict=True)]

    pairs = answered([each.prompt for each in problems])
    marks = (
        [bool(WELL_FORMED.fullmatch(answer)) for _, answer in pairs],
        [TASK.result(*pair) is not None for pair in pairs],
        [TASK.accepts(*pair) for pair in pairs],
        [TASK.accepts(*pair) for pair in answered([misleading(each) for each in problems])],
    )
    return [f"{sum(each) / len(each):.1%}" for each in marks]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--draws", type=int, default=30_000, help="of each stream of training problems")
    args = parser.parse_args()
    problems = TASK.problems("test", 0, 1000)
    rows = [[model, *shares(LLM(model), problems)] for model in args.models]
    print(table(["Model", "Well formed", "Legal", "Accuracy", "Shown another target"], rows))
    streams = [(open_task("countdown:aimless=true"), 0), *((TASK, seed) for seed in range(3))]
    seen = {TASK.identity(task.problem("train", seed, n)) for task, seed in streams for n in range(args.draws)}
    overlap = sum(TASK.identity(each) in seen for each in problems)
    print(f"{overlap} of these problems are among {len(seen):,} training problems, with their numbers in any order.")
