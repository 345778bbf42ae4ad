"""The code reward: 1 if the row's tests ran on the response's program, and passed.

A row's tests are Python, or pairs of an input and its output. All are read before training, and the Python ones are
run once without a program: tests that do not fail then would tell nothing about one.
"""

import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, chain
from typing import Any, NamedTuple

from looplm.rl.problems import Example
from looplm.rl.sandbox import FAILED, PASSED, Sandbox
from looplm.rl.unit_tests import UnitTests, is_python, prepare_tests
from looplm.solve.answers import after_reasoning
from looplm.util.errors import LooplmError
from looplm.util.jsons import parse_json
from looplm.util.machine import usable_cores

TESTS = ("tests", "test", "test_list", "test_cases", "unit_tests", "test_code", "input_output")
_SETUP = ("test_imports", "test_setup_code", "test_setup")
_INPUTS = ("input", "inputs", "stdin")
_OUTPUTS = ("output", "outputs", "stdout", "expected_output")
_FENCED = re.compile(r"^( *)(`{3,}|~{3,})[ \t]*([^\s`]*)[^\n`]*\n(.*?)(?:^ *\2|\2[ \t]*$|\Z)", re.DOTALL | re.MULTILINE)
_DEFINED = re.compile(r"^(?:(?:async +)?def +|class +|(?=\w+ *=))(\w+)", re.MULTILINE)
_TRIED_AT_ONCE = 64  # sets of tests in one sandbox


class Case(NamedTuple):
    given: str  # on stdin
    expected: str


class _Function(NamedTuple):
    """Python tests, and the code with which the prompt begins the program, as HumanEval's does."""

    tests: UnitTests
    entry_point: str | None
    beginning: str
    preamble: str  # the same as a program of its own, for a response that writes the whole function again


def has_tests(example: Example) -> bool:
    """verl marks no kind, so its ground truth is tests if it looks like them."""
    looks_like_tests = re.search(r"""\bassert\b|["']inputs?["']:""", str(example.ground_truth))
    return bool(example.fields.keys() & TESTS or looks_like_tests)


class CodeReward:
    def __init__(self, seconds: float, megabytes: int) -> None:
        self._sandbox = Sandbox(seconds, megabytes)
        self._tests: dict[int, _Function | list[Case]] = {}  # by the identity of a row's fields

    def check(self, examples: Sequence[Example]) -> None:
        to_try: list[tuple[str, UnitTests]] = []
        for example in examples:
            try:
                tests = _read_tests(example)
            except (ValueError, RecursionError) as error:
                raise LooplmError(f"{example.place}: {error}") from None
            self._tests[id(example.fields)] = tests
            if isinstance(tests, _Function):
                to_try.append((example.place, tests.tests))
        needing_pytest = next((place for place, tests in to_try if tests.needs_pytest), None)
        if needing_pytest and not self._sandbox.passes([], prepare_tests("import pytest\ndef test(): assert True")):
            advice = "raise test_seconds or test_megabytes, or upgrade pytest"
            raise LooplmError(f"{needing_pytest}: the tests need pytest, which does not run in the sandbox; {advice}")
        batches = batched((tests for _, tests in to_try), _TRIED_AT_ONCE, strict=False)
        pool = ThreadPoolExecutor(usable_cores())
        try:
            outcomes = chain.from_iterable(pool.map(self._sandbox.without_a_program, batches))
            for (place, _), outcome in zip(to_try, outcomes, strict=True):
                if outcome != FAILED:
                    cause = "they pass without one" if outcome == PASSED else outcome
                    raise LooplmError(f"{place}: the tests cannot judge a program: {cause}")
        finally:
            pool.shutdown(cancel_futures=True)

    def score(self, example: Example, response: str) -> bool:
        tests = self._tests[id(example.fields)]
        if isinstance(tests, _Function):
            return self._sandbox.passes(_program(response, tests), tests.tests)
        blocks = _code_blocks(response)
        program = next((each for each in reversed(blocks) if re.search("input|stdin|open", each)), blocks[-1])
        return all(_is_same_output(self._sandbox.output(program, case.given), case.expected) for case in tests)


def _read_tests(example: Example) -> _Function | list[Case]:
    given = _from_cell(example.first_field(TESTS) or example.ground_truth)
    if not given:
        raise LooplmError("'tests' is missing or empty")
    if isinstance(given, Mapping) or (isinstance(given, list) and isinstance(given[0], Mapping)):
        return _cases(given)
    entry_point = example.first_field(["entry_point"])
    if not isinstance(entry_point, str | None):
        raise LooplmError(f"'entry_point' must be the name of a function, not {entry_point!r:.40}")
    setup = [_source(_from_cell(example.first_field([name]) or "")) for name in _SETUP]
    tests = prepare_tests("\n".join([*filter(None, setup), _source(given)]), entry_point)
    beginning = _beginning(example, entry_point)
    preamble = next((each for each in (beginning, f"{beginning}\n    pass") if is_python(each)), "")
    return _Function(tests, entry_point, beginning, preamble)


def _from_cell(value: Any) -> Any:
    """A cell of a table holds a list or an object as JSON."""
    if not isinstance(value, str) or not re.match(r'\s*(?:\[\s*["{\]]|\{\s*")', value):
        return value
    try:
        return parse_json(value)
    except ValueError as error:
        raise LooplmError(f"the tests are not valid JSON: {error}") from None


def _source(tests: Any) -> str:
    lines = tests if isinstance(tests, list) else [tests]
    if not all(isinstance(line, str) for line in lines):
        raise LooplmError(f"the tests must be Python, as text or a list of lines, not {tests!r:.40}")
    source = "\n".join(lines)
    return "\n".join(_code_blocks(source)) if source.lstrip().startswith("```") else source


def _cases(given: Any) -> list[Case]:
    """From a list of {input, output}, or from {inputs: [...], outputs: [...]}."""
    cases: list[Case] = []
    for entry in [given] if isinstance(given, Mapping) else given:
        if not isinstance(entry, Mapping) or entry.get("fn_name") or entry.get("testtype") == "functional":
            raise LooplmError("tests that list a function's arguments cannot be run; write them as assertions")
        inputs = next((entry[name] for name in _INPUTS if name in entry), None)
        outputs = next((entry[name] for name in _OUTPUTS if name in entry), None)
        if entry is not given or not isinstance(inputs, list):
            inputs = [inputs]
            outputs = [outputs]
        if not isinstance(outputs, list) or len(inputs) != len(outputs):
            raise LooplmError("the tests need one output for each input")
        cases += map(Case, map(_stream, inputs), map(_stream, outputs), strict=True)
    if not any(case.expected.strip() for case in cases):
        raise LooplmError("the tests expect no output, so an empty program would pass")
    return cases


def _stream(value: Any) -> str:
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str) for line in lines):
        raise LooplmError(f"a test's 'input' and 'output' are the text of stdin and stdout, not {value!r:.40}")
    return "\n".join(lines).replace("\r\n", "\n")


def _is_same_output(printed: str | None, expected: str) -> bool:
    """As judges compare it: line by line, whatever the spacing."""

    def words(text: str) -> list[list[str]]:
        return [line.split() for line in text.strip().splitlines()]

    return printed is not None and words(printed) == words(expected)


def _beginning(example: Example, entry_point: str | None) -> str:
    """The prompt's code, if it opens the function that is tested."""
    prompt = example.prompt if isinstance(example.prompt, str) else str(example.prompt[-1]["content"])
    blocks = [prompt] if is_python(prompt) else _code_blocks(prompt)
    opening = [block for block in blocks if entry_point in _DEFINED.findall(block)]
    if not opening:
        return ""
    lines = opening[-1].splitlines(keepends=True)
    for first in range(len(lines)):  # an instruction may come before the code
        code = "".join(lines[first:])
        if entry_point in _DEFINED.findall(code) and (is_python(code) or is_python(f"{code}\n    pass")):
            return code
    return ""


def _code_blocks(text: str) -> list[str]:
    """The fenced blocks of Python, or else the whole text."""
    text = after_reasoning(text).replace("\r\n", "\n")
    text = re.sub(r"(?i)(?<=[^\s`]) ?(?=```py\w*\n)", "\n", text)  # a fence that follows prose on its line
    blocks = [
        re.sub(rf"(?m)^{indent}", "", code)
        for indent, _, language, code in _FENCED.findall(text)
        if language.lower() in ("", "python", "python3", "py") and code.strip()
    ]
    return blocks or [_before_a_fence(text)]


def _before_a_fence(text: str) -> str:
    return re.split(r"(?m)^```", text)[0]


def _program(response: str, function: _Function) -> list[str]:
    """The last block that defines what the tests use, since an example of its use often follows."""
    blocks = _code_blocks(response)
    wanted = set(function.tests.uses)
    defining = [block for block in blocks if wanted.intersection(_DEFINED.findall(block))]
    with_a_function = [block for block in defining if re.search(r"(?m)^(?:def|class|async) ", block)]
    code = (with_a_function or defining or blocks)[-1]
    if not function.beginning:
        return [code.lstrip(" ")]
    if function.entry_point in _DEFINED.findall(code):
        return [function.preamble, code]
    if response.startswith("  "):  # the body itself, which may end by closing a fence that the prompt opened
        code = _before_a_fence(response)
    starts_a_line = code.startswith("  ") and not function.beginning.endswith((" ", "\n"))
    return [function.beginning + ("\n" if starts_a_line else "") + code]
