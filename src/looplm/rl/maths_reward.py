"""The maths reward: 1 if the response's final answer, read as `solve` reads it, equals the row's."""

import functools
import re
import signal
import threading
import warnings
from collections.abc import Sequence
from decimal import Decimal
from importlib.util import find_spec
from typing import Any

lazy from math_verify import parse, verify

from looplm.rl.problems import Example
from looplm.solve.answers import answer_key, final_answer, marked_answer, plain_answer
from looplm.util.errors import LooplmError, LooplmWarning

ANSWERS = ("answer", "final_answer", "ground_truth", "solution", "completion", "response", "output")
_NO_VALUE = re.compile(r"nan|n/a|null|#[a-z/0]+[!?]?", re.IGNORECASE)  # as spreadsheets and pandas mark one
_LOCAL_NUMBER = re.compile(r"-?\d+(?:[.\s]\d{3})*(?:,\d\d?|\s\d{3})")
_PROSE = re.compile(r"(?<![\\\w])[A-Za-z]{2,} [A-Za-z]{2,} ")
_WORDS = re.compile(r"[^\W\d_]{3,}(?: [^\W\d_]+)*")
_REPLY_MARK = re.compile(
    r"""
    \#\#\#\# | \n\W*(?:A|(?i:response|assistant|output))\W*?: | (?i:\banswer(?::|\ is))
    | <\|?\w+\|?>(?:assistant|model)\n | \[/INST\]  # of a chat that a template has written out
    """,
    re.VERBOSE,
)
_CLOSING_TAGS = re.compile(r"<[|/]?\w+\|?>")
_LONGEST_ENDING = 200  # characters of a prompt, in which its answer is looked for
_SECONDS = 5  # for math-verify to read or compare one answer
_LONG_ANSWER = 20  # characters: no question ends in so many of its answer by chance


def has_answer(example: Example) -> bool:
    return bool(example.fields.keys() & ANSWERS) or example.ground_truth is not None or example.reply is not None


class MathsReward:
    def __init__(self) -> None:
        if not find_spec("math_verify"):
            raise LooplmError("the maths reward needs math-verify: pip install 'looplm[maths]'")

    def check(self, examples: Sequence[Example]) -> None:
        for example in examples:
            written = _written_answer(example)
            if not _gold(written):
                raise LooplmError(f"{example.place}: there is no final answer in {written!r:.60}")
            if _prompt_ends_in(example, written):
                raise LooplmError(f"{example.place}: the prompt ends in the answer; take it out of the prompt")
            if _LOCAL_NUMBER.fullmatch(written):  # it may well be a list, so it is not refused
                message = "answers are LaTeX, where 1,5 and 1 500 are two numbers each; write 1.5 or 1500"
                warnings.warn(message, LooplmWarning, 1)

    def score(self, example: Example, response: str) -> bool:
        gold = _gold(_written_answer(example))
        said = final_answer(response)
        if answer_key(said) == answer_key(gold):
            return True
        both_whole = all(re.fullmatch(r"-?[1-9]\d*", each) for each in (gold, said))
        if not said or both_whole or _WORDS.fullmatch(gold):  # as LaTeX, a word is a product, equal to its anagrams
            return False
        return verify(_formula(gold), _formula(said), timeout_seconds=_time_limit())


def _written_answer(example: Example) -> str:
    given = (example.first_field(ANSWERS[:3]), example.ground_truth, example.first_field(ANSWERS), example.reply)
    answer = next((each for each in given if each is not None), "")
    if isinstance(answer, list) and len(answer) == 1:
        answer = answer[0]
    if isinstance(answer, dict) and answer.get("role") == "assistant":  # a completion that is a message
        answer = answer.get("content")
    if not str(answer).strip():
        raise LooplmError(f"{example.place}: 'answer' is missing or empty")
    if not isinstance(answer, str | int | float) or _NO_VALUE.fullmatch(str(answer).strip()):
        raise LooplmError(f"{example.place}: the answer must be LaTeX or a number, not {answer!r:.40}")
    if isinstance(answer, float):
        return format(Decimal(repr(answer)), "f")  # in LaTeX, the e of 1e-05 would be Euler's number
    return str(answer).strip()


@functools.lru_cache(4096)
def _gold(written: str) -> str:
    """A row gives the answer alone, or a worked solution."""
    is_worked = "\n" in written or _PROSE.search(written)
    if is_worked and "\\begin" not in written:
        return final_answer(written)
    return marked_answer(written) or plain_answer(written)


def _prompt_ends_in(example: Example, written: str) -> bool:
    """As where a question and its solution have been joined in one column, for supervised training."""
    if len(written) >= _LONG_ANSWER and example.question.endswith(" ".join(written.split())):
        return True
    text = example.prompt if isinstance(example.prompt, str) else example.question
    reply = _REPLY_MARK.split(text[-_LONGEST_ENDING:])[1:]
    if not reply:
        return False
    said = _CLOSING_TAGS.sub("", reply[-1]).strip()
    return "\n" not in said and plain_answer(said) == _gold(written)


@functools.lru_cache(4096)
def _formula(answer: str) -> list[Any]:
    latex = answer.replace("%", "\\%")
    return parse(f"\\boxed{{{latex}}}", parsing_timeout=_time_limit())


def _time_limit() -> int | None:
    """math-verify keeps time by a signal, which Windows lacks, and which only the main thread gets."""
    can_signal = hasattr(signal, "SIGALRM") and threading.current_thread() is threading.main_thread()
    return _SECONDS if can_signal else None
