import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from looplm.rl.problems import open_problems
from looplm.rl.recipe import RlStage
from looplm.rl.rewards import open_reward
from looplm.rl.unit_tests import prepare_tests
from looplm.util.errors import LooplmError, LooplmWarning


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
        (18, "The answer is 18. I checked it 20 times.", "The answer is 20 dollars, not 18"),
        (18, "9 + 9\n#### 18", "<think>The answer is 18"),
        ("18", "**Answer**: 18 eggs, from 2 hens", r"\boxed{18} or \boxed{20}"),
        (r"Twice 9 is 18, and so the answer is $\boxed{18}$.", "18", "9"),
        ("She has 9 and gets 9 more, so she has 18.", "18", "9"),
        ([r"(1, \frac{1}{2})"], r"\boxed{\left(1, 0.5\right)}", r"\boxed{(0.5, 1)}"),
        ("x^2 + 2x + 1", "The answer is $(x + 1)^2$.", "The answer is $x^2 + 1$."),
        ("0.25", "The answer is 25%.", "The answer is 2.5%."),
        ("listen", "Answer: Listen.", "Answer: silent"),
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


ASK = [{"role": "user", "content": "What is 9 + 9?"}]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": ASK, "reward_model": {"style": "rule", "ground_truth": "18"}},
        {"prompt": ASK, "reward_model": '{"ground_truth": "18"}'},
        {"messages": [*ASK, {"role": "assistant", "content": "9 and 9 make it 18."}]},
        {"prompt": ASK, "completion": [{"role": "assistant", "content": "18"}]},
        {"problem": "What is 9 + 9?", "answer": "", "solution": "It is \\boxed{18}."},
    ],
)
def test_where_data_sets_keep_the_answer(rewards, row):
    assert rewards(row, "18", "9") == [1, 0]


def test_maths_off_the_main_thread(rewards):
    with ThreadPoolExecutor(1) as pool:
        scored = pool.submit(rewards, {"question": "?", "answer": "3\\sqrt{3}"}, "\\boxed{\\sqrt{27}}", "3")
        assert scored.result() == [1, 0]


def runs(sandbox, program, tests="assert True"):
    return sandbox.passes([program], prepare_tests(tests))


def test_the_sandbox_has_none_of_our_files_variables_or_servers(sandbox, tmp_path, monkeypatch):
    (secret := tmp_path / "secret").write_text("kept")
    monkeypatch.setenv("LOOPLM_TEST_SECRET", "kept")
    assert runs(sandbox, "open('own', 'w').write('x')\nprint('x' * 10**6)", "import socket\nassert open('own').read()")
    assert not runs(sandbox, "open('own')")
    assert not runs(sandbox, f"open({str(secret)!r})")
    assert not runs(sandbox, "import os\nos.environ['LOOPLM_TEST_SECRET']")
    runs(sandbox, f"import os\nos.makedirs({str(tmp_path)!r})\nopen({str(secret)!r}, 'w').write('lost')")
    assert secret.read_text() == "kept"
    with socket.create_server(("127.0.0.1", 0)) as server:
        program = f"import socket\nsocket.create_connection({server.getsockname()}, 1).close()"
        assert not runs(sandbox, program)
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
    assert runs(sandbox, within) and not runs(sandbox, over)


def test_the_sandbox_caps_time(sandbox, monkeypatch):
    monkeypatch.setattr(sandbox, "_seconds", 0.3)
    began = time.monotonic()
    assert not runs(sandbox, "import time\ntime.sleep(600)") and time.monotonic() < began + 300


def test_without_a_sandbox_code_is_refused(rewards, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    row = {"prompt": "?", "tests": "assert True"}
    with pytest.raises(LooplmError, match="only in a sandbox: install bubblewrap"):
        rewards(row)
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'No permissions' >&2\nexit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(LooplmError, match=r"cannot make its sandbox.*No permissions"):
        rewards(row)


def test_other_systems_are_told_that_the_sandbox_needs_linux(rewards, monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    with pytest.raises(LooplmError, match="needs Linux"):
        rewards({"prompt": "?", "tests": "assert f()"})


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"answer": "1"}, "line 1: a problem needs one of prompt"),
        ({"question": " ", "answer": "1"}, "'question' is empty"),
        ({"text": "Q: 9 + 9?\nA: 18", "answer": "18"}, "the prompt ends in the answer"),
        ({"text": "What is 9 + 9? The answer is 18.", "answer": 18}, "the prompt ends in the answer"),
        ({"text": "### Question: Which?\n### Answer: A heron.", "answer": "A heron."}, "the prompt ends in the answer"),
        ({"text": "9 + 9?<|im_end|>\n<|im_start|>assistant\n18<|im_end|>\n", "answer": 18}, "ends in the answer"),
        ({"text": "[INST] 9 + 9? [/INST] 18</s>", "answer": 18}, "the prompt ends in the answer"),
        ({"question": "?"}, "no 'answer' and no 'tests'"),
        ([1], "an object with named fields"),
    ],
)
def test_bad_rows_are_named(rewards, row, words):
    with pytest.raises(LooplmError, match=words):
        rewards(row)
