"""Finds the final answer in free text, in a form under which equal answers mostly meet."""

import re
from itertools import accumulate

_NUMBER = r"(?<![\w.)])-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:/\d+)?"
_MARK = re.compile(r"^####|\banswer(?: is\b:?|:)", re.IGNORECASE | re.MULTILINE)
_LONGEST = 500  # characters


def final_answer(response: str) -> str:
    """The last box; or what follows the last "answer is" or "####"; or the last number; or the last line."""
    text = response.rpartition("</think>")[2].strip()
    if "\\boxed{" in text:
        inside = text.rpartition("\\boxed{")[2][:_LONGEST]
        depths = accumulate((character == "{") - (character == "}") for character in inside)
        return _plain(inside[: next((place for place, depth in enumerate(depths) if depth < 0), None)])
    *before, marked = _MARK.split(text)
    if before and (line := marked.strip("*: \n").partition("\n")[0][:_LONGEST]):
        numbers = re.findall(_NUMBER, line)
        return _plain(numbers[0] if len(numbers) == 1 and not re.search(r"[\\^=]", line) else line)
    return _plain([text.rpartition("\n")[2], *re.findall(_NUMBER, text)][-1][:_LONGEST])


def _plain(answer: str) -> str:
    answer = " ".join(answer.replace("\\dfrac", "\\frac").replace("\\$", "").split()).rstrip(".").strip("*$ ")
    if re.fullmatch(_NUMBER, answer):
        return answer.replace(",", "").rstrip("0" * ("." in answer and "/" not in answer)).removesuffix(".")
    return answer.lower()
