"""Generated reasoning tasks, each with prompts, reference answers and a verifier."""

from pydantic import ValidationError

from looplm.tasks.countdown import Countdown
from looplm.tasks.counting import Addition, Parity
from looplm.tasks.recall import Recall
from looplm.tasks.strings import CommonSubsequence, EditDistance
from looplm.tasks.sudoku import Sudoku
from looplm.tasks.task import Part, Problem, Task
from looplm.util.errors import LooplmError

__all__ = ["TASKS", "Part", "Problem", "Task", "is_task", "open_task"]

TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Parity, Addition, EditDistance, CommonSubsequence, Countdown, Sudoku, Recall)
}


def _name(text: str) -> str:
    return text.partition(":")[0].strip().lower().replace("_", "-")


def is_task(text: str) -> bool:
    return _name(text) in TASKS


def open_task(text: str) -> Task:
    """A task from its name, with any settings after a colon: "countdown:numbers=4,largest=50"."""
    if not is_task(text):
        raise LooplmError(f"unknown task {text!r:.60}; the generated tasks are {', '.join(TASKS)}")
    kind = TASKS[_name(text)]
    pairs = [item.partition("=") for item in text.partition(":")[2].split(",") if item.strip()]
    try:
        return kind(**{key.strip(): value for key, _, value in pairs})
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "extra_forbidden":
            problem = f"unknown setting {first['loc'][0]!r:.40}; it has {', '.join(kind.model_fields)}"
        else:
            problem = ": ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ")])
        raise LooplmError(f"task {kind.name}: {problem}") from None
