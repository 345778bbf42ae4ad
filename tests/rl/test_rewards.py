import json
import socket
import time

import pytest

from looplm.rl.problems import open_problems
from looplm.rl.recipe import RlStage
from looplm.rl.rewards import open_reward
from looplm.rl.sandbox import Sandbox
from looplm.util.errors import LooplmError, LooplmWarning


@pytest.fixture
def rewards(tmp_path):
    def rewards(row, *responses, **settings):
        (tmp_path / "rows.jsonl").write_text(json.dumps(row))
        problems = open_problems(tmp_path / "rows.jsonl")
        reward = open_reward(RlStage(**settings), problems)
        reward.check(problems.known[0])
        return reward([(problems.known[0], response) for response in responses])

    return rewards


@pytest.fixture(scope="module")
def sandbox():
    try:
        return Sandbox(20, 128)
    except LooplmError as error:
        pytest.skip(str(error))


def test_a_task_is_checked_by_its_own_verifier():
    problems = open_problems("countdown")
    first, second = problems.example(0, 0), problems.example(1, 0)
    answers = [(first, first.fields["answer"]), (first, second.fields["answer"])]
    assert open_reward(RlStage(), problems)(answers) == [1, 0]


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("She has 5 * 250 of them.\n#### 1,250", "So she has 1250.", "So she has 250."),
        (0.5, "It is $\\boxed{\\frac{1}{2}}$.", "<think>\\boxed{0.5}</think>It is 2."),
        ("2\\sqrt{2}", "\\boxed{\\sqrt{8}}", "\\boxed{2}"),
        (1e-5, "It is 0.00001", "It is 0.0001"),
        ("$18", "The answer is 18 dollars.", ""),
    ],
)
def test_maths(rewards, answer, right, wrong):
    pytest.importorskip("math_verify")
    assert rewards({"Problem": "?", "Answer": answer}, right, wrong) == [1, 0]


def test_answers_that_a_spreadsheet_has_changed(rewards):
    pytest.importorskip("math_verify")
    with pytest.raises(LooplmError, match="line 1: the answer must be LaTeX or a number, not '#N/A'"):
        rewards({"question": "?", "answer": "#N/A"})
    with pytest.warns(LooplmWarning, match=r"write 1\.5"):
        rewards({"question": "?", "answer": "1.250,5"})


RIGHT, WRONG = "def add(a, b):\n    return a + b\n", "def add(a, b):\n    return a\n"
CASE = "import unittest\nclass Sums(unittest.TestCase):\n    def test_it(self): self.assertEqual(add(1, 2), 3)"


@pytest.mark.parametrize(
    "tests",
    [
        "assert add(1, 2) == 3",
        ["assert add(1, 0) == 1", "assert add(1, 2) == 3"],
        '["assert add(1, 2) == 3"]',
        "def test_it():\n    assert add(1, 2) == 3",
        "class TestIt:\n    def test_it(self): assert add(1, 2) == 3",
        CASE,
    ],
)
def test_code(sandbox, rewards, tests):
    fenced = f"Not\n```python\n{WRONG}```\nbut\n```py\n{RIGHT}```\nDone."
    assert rewards({"prompt": "Write add.", "tests": tests}, fenced, WRONG, "import os\nos._exit(0)") == [1, 0, 0]


def test_a_prompt_that_begins_the_function(sandbox, rewards):
    row = {
        "prompt": 'def add(a, b):\n    """Sum."""\n',
        "entry_point": "add",
        "test": "def check(f): assert f(1, 2) == 3",
    }
    assert rewards(row, "    return a + b", f"```\n{RIGHT}```", "    return a") == [1, 1, 0]


def test_the_sandbox_has_none_of_our_files_variables_or_servers(sandbox, tmp_path, monkeypatch):
    (secret := tmp_path / "secret").write_text("kept")
    monkeypatch.setenv("LOOPLM_TEST_SECRET", "kept")
    assert sandbox.passes("open('own', 'w').write('x')\nprint('x' * 10**6)", "import socket\nassert open('own').read()")
    assert not sandbox.passes("open('own')", "")
    assert not sandbox.passes(f"open({str(secret)!r})", "")
    assert not sandbox.passes("import os\nos.environ['LOOPLM_TEST_SECRET']", "")
    sandbox.passes(f"import os\nos.makedirs({str(tmp_path)!r})\nopen({str(secret)!r}, 'w').write('lost')", "")
    assert secret.read_text() == "kept"
    with socket.create_server(("127.0.0.1", 0)) as server:
        program = f"import socket\nsocket.create_connection({server.getsockname()}, 1).close()"
        assert not sandbox.passes(program, "")
        exec(program, {})  # outside, the same program does connect


@pytest.mark.parametrize(
    ("within", "over"),
    [
        ("bytearray(32 << 20)", "bytearray(256 << 20)"),
        ("open('a', 'wb', 0).write(bytes(1 << 20))", "f = open('a', 'wb')\nf.write(bytes(32 << 20))\nf.close()"),
        ("import os", "import os\nos.fork() or os._exit(0)"),
    ],
)
def test_the_sandbox_caps_memory_scratch_and_processes(sandbox, within, over):
    assert sandbox.passes(within, "") and not sandbox.passes(over, "")


def test_the_sandbox_caps_time(sandbox, monkeypatch):
    monkeypatch.setattr(sandbox, "_seconds", 0.3)
    began = time.monotonic()
    assert not sandbox.passes("import time\ntime.sleep(600)", "") and time.monotonic() < began + 300


def test_without_a_sandbox_code_is_refused(rewards, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    row = {"prompt": "?", "tests": "assert True"}
    with pytest.raises(LooplmError, match="only in a sandbox: install bubblewrap"):
        rewards(row)
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'No permissions' >&2\nexit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(LooplmError, match=r"cannot make its sandbox.*No permissions"):
        rewards(row)


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"answer": "1"}, "line 1: a problem needs one of prompt"),
        ({"question": " ", "answer": "1"}, "'question' must be some text"),
        ({"question": "?"}, "no 'answer' and no 'tests'"),
        ([1], "an object with named fields"),
    ],
)
def test_bad_rows_are_named(rewards, row, words):
    with pytest.raises(LooplmError, match=words):
        rewards(row)
