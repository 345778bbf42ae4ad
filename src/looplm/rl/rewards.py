"""What a response earns: from a task's checker, math-verify, unit tests, or the user's function."""

import copy
import functools
import json
import re
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from typing import Any, NamedTuple

from looplm.rl.problems import Example, Generated, Problems
from looplm.rl.recipe import RlStage
from looplm.rl.sandbox import Sandbox
from looplm.solve.functions import Function, as_score, blaming, is_function, open_function
from looplm.tasks import Problem
from looplm.util.errors import LooplmError, LooplmWarning
from looplm.util.machine import usable_cores

ANSWERS = ("answer", "final_answer", "ground_truth", "solution", "completion", "response", "output")
TESTS = ("tests", "test", "test_list")
_NO_VALUE = re.compile(r"nan|n/a|null|#[a-z/0]+[!?]?", re.IGNORECASE)  # as spreadsheets and pandas mark one
_LOCAL_NUMBER = re.compile(r"-?\d+(?:[.\s]\d{3})*(?:,\d\d?|\s\d{3})")
_FENCED = re.compile(r"^ *```[ \t]*(?:python3?|py)?[ \t]*\n(.*?)^ *```", re.DOTALL | re.MULTILINE | re.IGNORECASE)


class Reward(NamedTuple):
    name: str
    score: Callable[[Example, str], Any]
    check: Callable[[Example], object] = lambda _: None  # refuses a row that cannot be scored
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
    given, first = stage.reward, problems.known[0]
    if is_function(given):
        return _own(open_function(given))
    if given not in (None, "maths", "math", "code"):
        raise LooplmError(f"reward must be maths, code or FILE.py:FUNCTION, not {given!r:.60}")
    if given is None and isinstance(problems, Generated):
        return Reward(problems.task.name, lambda example, text: problems.task.check(Problem(**example.fields), text))
    if given == "code" or (given is None and first.fields.keys() & TESTS):
        sandbox = Sandbox(stage.test_seconds, stage.test_megabytes)
        return Reward("code", lambda *pair: sandbox.passes(_program(*pair), _tests(pair[0])), _tests, usable_cores())
    if given is None and not first.fields.keys() & ANSWERS:
        raise LooplmError(f"{first.place}: there is no 'answer' and no 'tests'; add one, or give --reward FILE.py:NAME")
    return _maths()


def _own(function: Function) -> Reward:
    name = getattr(function, "__name__", type(function).__name__)
    return Reward(name, lambda example, response: function(copy.deepcopy(example.fields), response))


def _field(example: Example, names: tuple[str, ...]) -> Any:
    value = next((example.fields[name] for name in names if name in example.fields), "")
    if value == [] or not str(value).strip():
        raise LooplmError(f"{example.place}: '{names[0]}' is missing or empty")
    return value


def _after_reasoning(response: str) -> str:
    return response.rpartition("</think>")[2]


def _maths() -> Reward:
    try:
        from math_verify import parse, verify
    except ImportError:
        raise LooplmError("the maths reward needs math-verify: pip install 'looplm[maths]'") from None

    @functools.lru_cache(4096)
    def gold(answer: str) -> list[Any]:
        marked = "\\boxed" in answer or answer.count("$") > 1
        if not (parsed := parse(answer if marked else f"\\boxed{{{answer}}}")):
            raise LooplmError(f"math-verify cannot read the answer {answer!r:.60}")
        return parsed

    return Reward("maths", lambda example, text: verify(gold(_answer(example)), parse(_after_reasoning(text))), _answer)


def _answer(example: Example) -> str:
    answer = _field(example, ANSWERS)
    if not isinstance(answer, str | int | float) or _NO_VALUE.fullmatch(str(answer).strip()):
        raise LooplmError(f"{example.place}: the answer must be LaTeX or a number, not {answer!r:.40}")
    if isinstance(answer, float):
        return format(Decimal(repr(answer)), "f")  # in LaTeX, the e of 1e-05 would be Euler's number
    text = str(answer).rpartition("####")[2].strip()  # GSM8K puts its working first
    if _LOCAL_NUMBER.fullmatch(text):  # it may well be a list, so it is not refused
        warnings.warn(
            "answers are LaTeX, where 1,5 and 1 500 are two numbers each; write 1.5 or 1500", LooplmWarning, 1
        )
    return text


def _tests(example: Example) -> str:
    tests = _field(example, TESTS)
    try:
        if isinstance(tests, str) and tests.lstrip().startswith("["):  # a cell of a table holds a list as JSON
            tests = json.loads(tests)
        lines = [tests] if isinstance(tests, str) else list(tests)
        entry = example.fields.get("entry_point")
        source = "\n".join([example.fields.get("test_setup_code", ""), *lines])
        source += f"\ncheck({entry})" if entry and "def check(" in source else ""  # HumanEval's form
        compile(source, "tests", "exec")
    except (SyntaxError, TypeError, ValueError) as error:
        raise LooplmError(f"{example.place}: the tests must be Python, as text or a list of lines: {error}") from None
    return source


def _program(example: Example, response: str) -> str:
    """The last fenced block, or else the whole response. With an `entry_point` the prompt is its beginning."""
    code = [text := _after_reasoning(response), *_FENCED.findall(text)][-1]
    begun = example.fields.get("entry_point") and isinstance(example.prompt, str)
    return f"{example.prompt}{code}" if begun and f"def {example.fields['entry_point']}" in example.prompt else code
