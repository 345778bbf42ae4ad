"""Finds the final answer in free text. Votes and the maths reward both read answers here.

`final_answer` finds the statement of the answer and takes off what is only wording: markup, units, reasons.
`answer_key` then gives equal answers one key, however their numbers are written.
"""

import re
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction

_LONGEST = 500  # characters of an answer, which bounds the time of the patterns below

_BOX = re.compile(r"\\(?:boxed|fbox) *\{")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,]|\\[(),]|\\q?quad|\\text\{|\}|and|or){0,40}")
_TAGGED = re.compile(r"<answer>(?!.*<answer>)(.*?)</answer>", re.IGNORECASE | re.DOTALL)
_MARK = re.compile(
    r"""
    \#\#\#\#(?=[ $]*-?[\d.,/]+\ *$ | [^\n#]{1,100}\Z)  # GSM8K's, and not a Markdown heading
    | \banswer(?:\ to\ (?:th[ei]|your|question|problem|part)[^.:\n]{1,60}?)?[*_]*
      (?: \ (?:is|(?:would|should|must|will)\ be)\b(?!\ (?:not|correct|right|wrong|incorrect)\b) | \ ?[:=] )
    | "(?:final_)?answer"\ ?:  # JSON
    | \u7b54\u6848(?:[\u662f\u4e3a][:\uff1a]?|[:\uff1a])  # Chinese, into which many reasoning models lapse
    | ^[\#* ]*(?:final\ )?answer[* ]*$
    """,
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_SAID_FIRST = re.compile(r"(\S{1,40}) is (?:the|my|our) (?:final |correct |right )?answer\b", re.IGNORECASE)
_MATHS = re.compile(r"\\\((.+?)\\\)|\\\[(.+?)\\\]|\$\$(.+?)\$\$|\$(?=\S)([^$]+?)(?<=\S)\$(?!\d)")
_BOLD = re.compile(r"\*\*([^*]*\d[^*:]*)\*\*")
_TERM = re.compile(r"(?:\d+ (?=\d+/\d))?\S+(?: [-+*/=^] \S+)*(?: (?:thousand|[mb]illion|[ap]\.?m)\b)?")
_ASIDE = re.compile(
    r"""
    <<[^<>]*>>  # GSM8K's working
    | ,?\ \(?(?:and\ |but\ )?(?:not|rather\ than|instead\ of)\ \S*\d\S*
    | (?<=\d)\ \(\d+(?:\ [-+*/x\u00d7]\ \d+)+\)(?=\.?\Z)  # as in "It is 18 (9 x 2)."
    """,
    re.VERBOSE,
)
_SENTENCE_END = re.compile(r"(?<!\b(?:St|Mr|Ms|Dr))[.!](?: |$)")
_REASON = re.compile(r"[,;]? \(?(?:because|since|which|(?:and |but )?not)\b|, (?:as|so) ")
_MORE_WORDS = re.compile(
    r"""
    [,;:]\ (?!and\ |or\ )(?:[A-Za-z]{2}|I\b|\d+\ (?:is|was|would)\b) | \ \( | \ -\ [a-z]{2}
    | \ (?:from|for|per|with|after|if|when|but|as|so|and\ (?:I|we|it|that|this|she|he|they|so))\b
    """,
    re.VERBOSE,
)
_AFTER_A_UNIT = re.compile(r"(?<=[a-z]{2}) (?:in|of|on|at|over|by|each|every|across) ")
_HEDGE = re.compile(r"\A(?:(?:therefore|thus|then|just|simply|exactly|about|approximately|option|choice|equal to),? )+")
_CHOICE = re.compile(r"\(?([A-H])(?:[).:](?: .*)?)?")
_YES_OR_NO = re.compile(r"(yes|no|true|false)[,;:] .*", re.IGNORECASE)

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = rf"-?(?:\d+ \d+/\d+|(?:\d+ ?)?\\frac\{{-?\d+\}}\{{\d+\}}|(?:{_DIGITS})(?:/\d+|e-?\d\d?\b)?)"
_QUANTITY = re.compile(rf"(?P<number>{_NUMBER})(?P<percent> ?%)?(?P<units>(?:[ /-]*[^\W\d_]+(?:\^\{{?[23]\}}?)?)*+)")
_FRACTION = re.compile(r"(-?)(?:(\d+) )?(-?\d+)/(\d*[1-9]\d*)")
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_NOT_A_UNIT = re.compile(  # a variable, or a word that changes the number before it
    r"\b(?:(?!a \w\w)[^\W\dghlms]|pi|squared|cubed|factorial|root|"
    r"plus|minus|or|half|thirds?|quarters?|dozen|[ap]m|bce?|xy|ab)\b"
)
_JOINED_UNIT = re.compile(r"(?:[kcm]m|[km]g|ml|oz|lbs?|ft|mph|hrs?|mins?|secs?|st|nd|rd|th)\b")  # 2mn is a product
_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = {word: value for value, word in enumerate(f"{_SMALL} seventeen eighteen nineteen".split())}
_WORDS |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}

_SPELLINGS = [  # in order
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\[dt]frac", r"\\frac"),
        (r"\\frac ?(\d)(\d)", r"\\frac{\1}{\2}"),
        (r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3})", ","),
        (r"\\(?:text|textbf|textit|textrm|mathrm|mathbf|mbox)\s*\{([^{}]*)\}", r" \1"),
        (r"\^\{?\\circ\}?|\u00b0", " degrees "),
        (r" degrees +[CF]\b", " degrees"),
        (r"\\%| percent\b", "%"),
        (r"(?<!\\)\\[,;:! ]|\\q?quad|~", " "),
        (r"(?<=\w)\*\*(?=\d)", "^"),
        (
            r"\\left|\\right|\\displaystyle|(?<!\\)\\[()\[\]]|\\?[$\u20ac\u00a3\u00a5\u20b9]|\*\*|__|[`\"\u201c\u201d]",
            "",
        ),
        (r"\u2212|\u2013(?=\d)|\bnegative (?=\d)", "-"),
        (r"[\u2014\u3002]", ". "),
        (r"\A([^{]*)\}\s*$", r"\1"),  # the end of a JSON object
        (r"\b([ap])\.m\b\.?", r"\1m"),
        (r"\bUSD? ?(?=\d)|[\u2705\u2713\u2714\ufe0f\U0001f300-\U0001faff]", ""),
        (r"(?<=[a-z]{2})!+$", ""),  # after a number, it may be a factorial
        (r"\s+", " "),
    ]
]


def after_reasoning(response: str) -> str:
    """Reasoning that never ends leaves nothing."""
    text = response.rpartition("</think>")[2]
    return "" if text.lstrip().startswith("<think>") else text


def final_answer(response: str) -> str:
    """The answer that is marked as one; or else the last number or formula; or else the last line."""
    text = after_reasoning(response).strip()
    return marked_answer(text) or plain_answer(_last_value(text))


def marked_answer(text: str) -> str:
    """The last box, or <answer> element, or what follows the last "answer is" or "####". Empty if there is none."""
    boxed = _last_boxes(text)
    if boxed:
        return plain_answer(boxed)
    tagged = _TAGGED.search(text[-2 * _LONGEST :])
    if tagged:
        text = tagged[1].strip()
        return _statement(_MARK.split(text)[-1])
    for mark in reversed(list(_MARK.finditer(text))):
        answer = _statement(text[mark.end() : mark.end() + _LONGEST])
        if answer:
            return answer
    said = _SAID_FIRST.findall(text[-_LONGEST:])
    return plain_answer(said[-1]) if said and re.search(r"\d", said[-1]) else ""


def plain_answer(answer: str) -> str:
    """An answer that stands alone, without its markup. A quantity is its number, and words are in lower case."""
    answer = _respelled(answer[:_LONGEST])
    choice = _CHOICE.fullmatch(answer)
    if choice:
        return choice[1].lower()
    number = _number(answer)
    if number:
        return number
    return answer if re.search(r"[\\^=_]", answer) else answer.lower()


def answer_key(answer: str) -> Fraction | str:
    """Equal for plain answers that say the same, such as 0.5, 1/2 and \\frac{1}{2}."""
    text = re.sub(r"(\d?) ?\\frac\{(-?\d+)\}\{(\d+)\}", _as_slash, answer.removesuffix("%"))
    fraction = _FRACTION.fullmatch(text)
    if fraction:
        sign, whole, above, below = fraction.groups()
        value = int(whole or 0) + Fraction(int(above), int(below))
        return -value if sign else value
    if re.fullmatch(r"-?(?:0|[1-9]\d*)(?:\.\d+)?", text):  # 0101 may be a string of bits
        return Fraction(text)
    text = re.sub(r"\A(?:the|an?) (?=[a-z]{2})", "", text).replace(" and ", ",").replace(",,", ",")
    text = re.sub(r"\^\{(\w)\}", r"^\1", text)
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def usual_spellings(answers: Iterable[str]) -> dict[str, str]:
    """For each answer, the commonest of those that are equal to it."""
    counts = Counter(answers)
    usual: dict[Fraction | str, str] = {}
    for answer in sorted(counts, key=lambda answer: (-counts[answer], len(answer))):
        usual.setdefault(answer_key(answer), answer)
    return {answer: usual[answer_key(answer)] for answer in counts}


def _as_slash(fraction: re.Match[str]) -> str:
    whole, above, below = fraction.groups()
    return f"{whole} {above}/{below}".lstrip()


def _last_boxes(text: str) -> str:
    """Boxes that stand side by side are one answer: a list, or a hedge."""
    contents: list[str] = []
    next_start = len(text)
    for box in reversed(list(_BOX.finditer(text))):
        content = _up_to_closing_brace(text[box.end() : box.end() + _LONGEST])
        if contents and not _BETWEEN_BOXES.fullmatch(text, box.end() + len(content) + 1, next_start):
            break
        if content.strip() and content not in contents:
            contents.insert(0, content)
        next_start = box.start()
    return ", ".join(contents)


def _up_to_closing_brace(text: str) -> str:
    depth = 0
    for brace in re.finditer(r"(?<!\\)[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if depth < 0:
            return text[: brace.start()]
    return text


def _statement(text: str) -> str:
    """The answer with which the text begins."""
    lines = (_respelled(line) for line in text.splitlines())
    line = _HEDGE.sub("", next(filter(None, lines), ""))
    short = _CHOICE.fullmatch(line) or _YES_OR_NO.fullmatch(line)
    if short:
        return short[1].lower()
    sentence = _REASON.split(_SENTENCE_END.split(line)[0])[0]
    clause = _AFTER_A_UNIT.split(_MORE_WORDS.split(sentence)[0])[0]
    return _number(clause) or _only_number(sentence) or plain_answer(sentence)


def _only_number(sentence: str) -> str:
    """As in "she has 18 eggs". A bound, such as "less than 18", is not its number."""
    found = re.fullmatch(r"(?:[A-Za-z']{2,} |a ){2,}(-?\d.*)", sentence)
    if not found or re.search(r"\b(?:than|least|most|not|to|root|log|of two|between|over|under)\b", sentence):
        return ""
    return _number(found[1])


def _last_value(text: str) -> str:
    lines = _ASIDE.sub("", text).splitlines() or [""]
    line = next((line for line in reversed(lines) if re.search(r"\d", line)), None)
    if line is None:
        return lines[-1]
    end = max(digit.end() for digit in re.finditer(r"\d", line))
    line = line[max(0, end - _LONGEST) : end + _LONGEST]
    bold = _BOLD.findall(line.rpartition(". ")[2])
    if bold:
        line = bold[-1]
    formulas = [each for each in _MATHS.finditer(line) if re.search(r"\d", each[0])]
    if formulas and not re.search(r"\d", line[formulas[-1].end() :]):
        term = _respelled(formulas[-1][0])
    else:
        terms = [term for term in _TERM.findall(_respelled(line)) if re.search(r"\d", term)]
        term = terms[-1] if terms else line
    term = term.rpartition("=")[2].strip(" .,;:!?'")
    if term.count("(") != term.count(")") or re.fullmatch(r"\([^(),]*\)", term):
        term = term.strip("()")
    if _number(term) or not re.search(r"(?<![\\a-z])(?!sqrt)[a-z]{3}", term.lower()):
        return term
    return re.findall(rf"(?:(?<![\w)])-)?(?:{_DIGITS})", term)[-1] if re.search(r"\d", term) else term


def _respelled(text: str) -> str:
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    return text.strip("*_: ").rstrip(".*_ ")


def _number(text: str) -> str:
    """The number that a quantity comes to, as in "x = 1,200.50 dollars". Empty if the text says more than that."""
    *sides, text = (side.strip() for side in re.split(r"=|\\approx|\u2248", text))
    # What stands before is a name or a sum. An equation in an unknown, or several of them, is the answer itself.
    if not all(
        re.fullmatch(r"[A-Za-z ]*|(?:[\d\s.+*/()\u00d7\u00f7{}^-]|\d,\d|\\[a-z]+| x )+", side) for side in sides
    ):
        return ""
    quantity = _QUANTITY.fullmatch(_with_digits(text.lower().removeprefix("+")))
    if not quantity or _NOT_A_UNIT.search(quantity["units"]):
        return ""
    if quantity["units"][:1].isalpha() and not _JOINED_UNIT.match(quantity["units"]):
        return ""
    number = quantity["number"].replace(",", "")
    scales = [_SCALES[word] for word in quantity["units"].split() if word in _SCALES]
    if "/" in number or "frac" in number or re.match(r"-?0\d", number):
        return "" if scales else number + ("%" if quantity["percent"] else "")
    value = Decimal(number)
    for scale in scales:
        value *= scale
    number = format(value, "f")
    if "." in number:
        number = number.rstrip("0").removesuffix(".")
    return number + ("%" if quantity["percent"] else "")


def _with_digits(text: str) -> str:
    """With a number up to ninety-nine that begins it written in digits."""
    words = text.replace("-", " ").split()
    if not words or words[0] not in _WORDS:
        return text
    value = _WORDS[words.pop(0)]
    if value >= 20 and words and 0 < _WORDS.get(words[0], 0) < 10:
        value += _WORDS[words.pop(0)]
    return text if _WORDS.keys() & words else " ".join([str(value), *words])
