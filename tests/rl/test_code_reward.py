import json

import pytest

from looplm.rl.problems import open_problems
from looplm.rl.recipe import RlStage
from looplm.rl.rewards import open_reward
from looplm.util.errors import LooplmError

pytestmark = pytest.mark.usefixtures("sandbox")

RIGHT = "def add(a, b):\n    return a + b\n"
WRONG = "def add(a, b):\n    return a\n"
CHECK = "assert add(1, 2) == 3"
CASE = "import unittest\nclass Sums(unittest.TestCase):\n    def test_it(self): self.assertEqual(add(1, 2), 3)\n"
FORMS = {
    "lines": ["assert add(1, 0) == 1", CHECK],
    "a cell": json.dumps([CHECK]),
    "fenced": f"```python\n{CHECK}\n```",
    "comparisons": ["add(1, 0) == 1", "add(1, 2) == 3"],
    "main guard": f"if __name__ == '__main__':\n    {CHECK}",
    "imported": f"from solution import add\ndef test_it():\n    {CHECK}",
    "one name twice": [f"def test(): {CHECK}", "def test(): assert add(1, 0) == 1"],
    "never called": f"assert add(1, 0) == 1\ndef run_all():\n    {CHECK}",
    "called, so once": f"seen = []\ndef test_it():\n    seen.append(1)\n    {CHECK} and seen == [1]\ntest_it()",
    "exits": f"import sys\ndef main():\n    {CHECK}\nsys.exit(main())",
    "raises": "if add(1, 2) != 3:\n    raise ValueError",
    "caught": f"try:\n    {CHECK}\nexcept AssertionError:\n    print('failed')",
    "not imported": "assert math.isclose(add(1, 2), 3)",
    "async": f"async def test_it():\n    {CHECK}",
    "class": "class TestIt:\n    def setup_method(s, m): s.a = 1\n    def test_it(s): assert add(s.a, 2) == 3",
    "unittest": CASE,
    "unittest.main": CASE + "unittest.main()",
    "two files, each with its main": [
        "from unittest import main\n" + CASE.replace("2), 3", "0), 1") + "main()",
        CASE + "main()",
    ],
    "a message in the brackets": "assert (add(1, 2) == 3, 'wrong')",
    "indented": f"    assert add(1, 0) == 1\n    {CHECK}",
    "unittest's runner": CASE + "unittest.TextTestRunner().run(unittest.TestLoader().loadTestsFromTestCase(Sums))",
    "unittest skips": CASE + "    @unittest.skip('')\n    def test_not(self): assert False",
    "unittest expects a failure": CASE + "    @unittest.expectedFailure\n    def test_not(self): assert False",
    "doctest": ">>> add(1, 2)\n3",
    "doctest.testmod": "'''\n>>> add(1, 2)\n3\n'''\nimport doctest\ndoctest.testmod()",
    "pytest": """import pytest
@pytest.fixture
def one(tmp_path): yield 1
@pytest.mark.parametrize("b", [0, 2])
async def test_it(one, b): assert add(one, b) == pytest.approx(1 + b)
class TestMore:
    def test_raises(self):
        with pytest.raises(TypeError): add(1)
    @pytest.mark.skip
    def test_not(self): assert False
    @pytest.mark.xfail
    def test_known(self): assert False
raise SystemExit(pytest.main([__file__]))""",
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_tests_tells_right_from_wrong(rewards, form):
    assert rewards({"prompt": "Write add.", "tests": FORMS[form]}, RIGHT, WRONG) == [1, 0]


@pytest.mark.parametrize("tests", [f"assert add(1, 0) == 1\n{CHECK}", CASE + "    def test_0(self): assert add(1, 0)"])
def test_a_program_cannot_end_or_skip_its_tests(rewards, tests):
    ways = ["os._exit(0)", "print('passed') or sys.exit(0)", "exec('raise unittest.SkipTest')"]
    programs = [f"import os, sys, unittest\ndef add(a, b): return ({way}) if b else a" for way in ways]
    assert rewards({"prompt": "Write add.", "tests": tests}, *programs, RIGHT + "exit()") == [0, 0, 0, 0]


@pytest.mark.parametrize(
    ("tests", "words"),
    [
        ("", "missing or empty"),
        ("[]", "missing or empty"),
        ("# none yet", "assert nothing"),
        ("print(add(1, 2) == 3)", "assert nothing"),
        ("import doctest\ndoctest.testmod()", "assert nothing"),
        ("assert add(1, 2) ==", "must be Python"),
        (f"import numpy\n{CHECK}", "import 'numpy'"),
        ("import threading\nassert threading.Thread(target=add)", "one thread"),
        ("def check(candidate): assert candidate(1, 2) == 3", "entry_point"),
        (f"def test_it():\n    yield\n    {CHECK}", "yields"),
        (CASE.replace("def", "async def"), "nothing awaits it"),
        (f"async def check():\n    {CHECK}\ncheck()\nassert add(1, 0)", "nothing awaits it"),
        (RIGHT + CHECK, "pass without one"),
        (f"if False:\n    {CHECK}", "none of their checks runs"),
        (CASE.replace("class", "@unittest.skip('')\nclass"), "none of their checks runs"),
        (f"from solution import add\ndef test_it(table): {CHECK}", "argument: 'table'"),
        (f"import pytest\ndef test_it(table): {CHECK}", "no fixture 'table'"),
        ({"inputs": [[1, 2]], "outputs": [3], "fn_name": "add"}, "write them as assertions"),
        ({"inputs": [], "outputs": []}, "expect no output"),
        pytest.param('["x", ' + "[" * 200 + "]" * 201, "nested more than", id="deep"),
    ],
)
def test_tests_that_cannot_judge_are_refused_by_row(tmp_path, tests, words):
    rows = [{"prompt": "?", "tests": each} for each in (CHECK, tests)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    problems = open_problems(tmp_path / "rows.jsonl")
    with pytest.raises(LooplmError, match=f"rows.jsonl, line 2: .*{words}"):
        open_reward(RlStage(), problems).check(problems.known)


@pytest.mark.parametrize("tests", [CHECK, CASE, "assert [add(1, 2)] == [3]"])
def test_a_result_that_equals_everything_earns_nothing(rewards, tests):
    result = "class Sum(int):\n    def __eq__(self, other): return {}\ndef add(a, b): return Sum(a + b)"
    programs = [result.format("True"), result.format("self.real == other.real")]
    assert rewards({"prompt": "Write add.", "tests": tests}, *programs) == [0, 1]


def test_tests_that_exit_before_their_end_earn_nothing(rewards):
    tests = f"assert add(1, 0) == 1\nexit()\ndef test_it(): {CHECK}"
    assert rewards({"prompt": "Write add.", "tests": tests}, WRONG) == [0]


def test_the_program_is_found_in_the_response(rewards):
    responses = [
        f"Not\n```python\n{WRONG}```\nbut\n```py\n{RIGHT}```\nDone.",
        f"```text\nA plan\n```\nSo:\n```Python\n{RIGHT}```\nUse:\n```python\nprint(add(1, 2))\n```\n```\n3\n```",
        "1. Write\n   ```python\n   def add(a, b):\n       return a + b\n   ```",
        f"Here: ```python\n{RIGHT}```",
        f"```python\n{RIGHT}if __name__ == '__main__':\n    input()",
        f"<think>```python\n{RIGHT}```</think>{WRONG}",
    ]
    assert rewards({"prompt": "Write add.", "tests": CHECK}, *responses) == [1, 1, 1, 1, 1, 0]


@pytest.mark.parametrize("form", ["{}", "Complete this.\n```python\n{}```", "Complete this, please:\n\n{}"])
def test_a_prompt_that_begins_the_function(rewards, form):
    prompt = form.format('from operator import add as plus\ndef add(a, b):\n    """Sum."""\n')
    row = {"prompt": prompt, "entry_point": "add", "test": "def check(f): assert f(1, 2) == 3"}
    whole = "from __future__ import annotations\ndef check(a, b): return plus(a, b)\ndef add(*x): return check(*x)"
    responses = ["    return plus(a, b)", "    return a + b\n```\nDone.", f"```\n{whole}\n```", "    return a"]
    assert rewards(row, *responses) == [1, 1, 1, 0]


def test_setup_code_runs_between_the_program_and_its_tests(rewards):
    row = {"text": "Write add.", "test_imports": ["from math import pi"], "test_setup_code": "x = add(1, 2)\r\n"}
    assert rewards(row | {"test_list": ["assert x == int(pi)"]}, RIGHT, WRONG) == [1, 0]


@pytest.mark.parametrize(
    "row",
    [
        {"tests": [{"input": "1 0\n", "output": "1\n"}, {"input": "1 2\n", "output": "3 \r\n"}]},
        {"reward_model": {"ground_truth": json.dumps({"inputs": ["1 0", "1 2"], "outputs": ["1", "3"]})}},
    ],
)
def test_programs_that_read_stdin(rewards, row):
    right = "if __name__ == '__main__':\n    print(sum(map(int, input().split())))\n    exit()"
    crashes = "print(sum(map(int, open(0).read().split())), flush=True)\n1 / 0"
    assert rewards(row | {"prompt": "Add."}, right, "print(1)", crashes) == [1, 0, 0]
