"""Who judges an attempt: a function, or the model itself."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from looplm.solve.functions import Function, as_score, blaming, function_name, is_function, open_function
from looplm.solve.trace import Step
from looplm.solve.work import Plan, Work
from looplm.tasks import Problem, Task
from looplm.util.errors import LooplmError

_SHOWN = "Problem:\n{}\n\nProposed solution:\n{}\n\n"
_CRITIQUE = "Check each step of the proposed solution, and name every mistake that you find.\n"
_CUT_OFF = "It was cut off before its end, so be briefer."
_VERDICT = "Is the proposed solution correct? Answer Yes or No.\nAnswer:"


class Review(NamedTuple):
    attempt: Step
    score: float
    feedback: str


class Verifier(Protocol):
    accepts_from: float
    repeatable: bool  # whether a second review would say the same

    def review(self, work: Work, attempts: list[Step], explain: bool) -> Plan[list[Review]]:
        """Of those attempts that the budget and the context allow."""


@dataclass
class Checker:
    """The function returns a score, or a score and feedback."""

    function: Function
    name: str
    accepts_from = 1.0
    repeatable = True

    def review(self, work: Work, attempts: list[Step], explain: bool) -> Plan[list[Review]]:
        yield from ()  # a plan, though it never waits for the engine
        verdicts = {text: self._check(work, text) for text in dict.fromkeys(attempt.text for attempt in attempts)}
        reviews = [Review(attempt, *verdicts[attempt.text]) for attempt in attempts]
        for attempt, score, feedback in reviews:
            work.record("verdict", attempt, None, text=feedback, score=score)
        return reviews

    def _check(self, work: Work, text: str) -> tuple[float, str]:
        with blaming(f"the verifier {self.name}", f" on {work.problem[:80]!r}, for the response {text[:80]!r}"):
            value = self.function(dict(work.example), text)
            score, feedback = value if isinstance(value, tuple) else (value, "")
            return as_score(score), str(feedback or "")


class OwnJudgement:
    accepts_from = 0.5
    repeatable = False

    def review(self, work: Work, attempts: list[Step], explain: bool) -> Plan[list[Review]]:
        cut = [Review(each, 0.0, _CUT_OFF) for each in attempts if each.finish_reason == "length"]
        for attempt, score, feedback in cut:  # a model may well approve of half a solution
            work.record("verdict", attempt, None, text=feedback, score=score)
        attempts = [each for each in attempts if each.finish_reason != "length"]
        shown = {each.index: _SHOWN.format(work.problem, each.text) for each in attempts}
        notes: dict[int | None, str] = {}
        if explain:
            jobs = [(work.conversation(shown[each.index] + _CRITIQUE), each) for each in attempts]
            critiques = yield from work.write("critique", list(jobs))
            notes = {step.of: step.text for step in critiques}
            attempts = [each for each in attempts if each.index in notes]

        def question(index: int) -> Any:
            if explain:
                return work.conversation(shown[index] + _CRITIQUE, notes[index], _VERDICT)
            return work.conversation(shown[index] + _VERDICT)

        verdicts = yield from work.ask([(question(each.index), each) for each in attempts])
        return cut + [Review(work.steps[each.of or 0], each.score or 0, notes.get(each.of, "")) for each in verdicts]


def open_verifier(given: Any, task: Task | None) -> Verifier:
    """By default the task's checker, if there is a task."""
    if is_function(given):
        function = open_function(given)
        return Checker(function, function_name(function))
    if given not in (None, "model", "task"):
        raise LooplmError(f"verifier must be model, task or FILE.py:FUNCTION, not {given!r:.60}")
    if task and given != "model":
        return Checker(lambda example, text: _check(task, example, text), task.name)
    if given == "task":
        raise LooplmError("the verifier 'task' needs --task")
    return OwnJudgement()


def _check(task: Task, example: dict[str, Any], text: str) -> bool:
    if task.needs_reference and "answer" not in example:
        raise LooplmError("it compares with a reference answer, so give --reference")
    return task.check(Problem(example["prompt"], example.get("answer", "")), text)
