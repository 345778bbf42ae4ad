"""Checks run in a process of their own, once."""

import os
import sys

import pytest

from looplm.ops.checks import runner
from looplm.ops.checks.runner import Check, first_fault
from looplm.util.files import cache_root

CHECKS = """
import os, signal, time
def note(device, path):
    print("noise", end="")
    with open(path, "a") as file:
        file.write("x")
def crash(device):
    signal.raise_signal(signal.SIGILL)
def fail(device, message):
    raise RuntimeError(message)
def hang(device):
    time.sleep(60)
"""


@pytest.fixture
def noting(tmp_path, monkeypatch):
    """A check that passes, and adds a letter to the file `runs`."""
    (tmp_path / "made_up_checks.py").write_text(CHECKS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(runner, "_results", {})
    monkeypatch.setattr(os, "fork", None, raising=False)
    return Check("noting", "made_up_checks:note", (str(tmp_path / "runs"),))


def in_a_later_process(checks, identity="card 1"):
    runner._results.clear()
    return first_fault(checks, identity)


def test_a_pass_is_remembered_for_each_identity_unless_its_file_is_damaged(noting, tmp_path):
    for identity in ("card 1", "card 1", "card 2"):
        assert in_a_later_process([noting], identity) is None
    assert (tmp_path / "runs").read_text() == "xx"
    for damage in (b"", b'{"format_version": 1}'):
        for path in (cache_root() / "checks").glob("*.json"):
            path.write_bytes(damage)
        assert in_a_later_process([noting]) is None
    assert (tmp_path / "runs").read_text() == "xxxx"


def test_a_crash_is_blamed_on_its_check_and_remembered(noting, monkeypatch):
    checks = [noting, Check("the kernel", "made_up_checks:crash"), noting._replace(title="never reached")]
    fault = first_fault(checks, "card 1")
    assert fault.startswith("the check of the kernel failed: its process ended with status")
    monkeypatch.setattr(sys, "executable", "absent")
    assert in_a_later_process(checks) == fault
    assert in_a_later_process([noting]) is None
    assert "could not start" in in_a_later_process([noting], "card 2")


@pytest.mark.parametrize(("cause", "files"), [("no kernel image is available", 1), ("out of memory", 0)])
def test_an_error_gives_one_line_and_a_busy_card_is_tried_again(noting, cause, files):
    check = Check("it", "made_up_checks:fail", (f"CUDA error: {cause}\nFor debugging, ...",))
    assert first_fault([check], "card 1") == f"the check of it failed: CUDA error: {cause}"
    assert len(list(cache_root().glob("checks/*.json"))) == files


def test_a_check_that_hangs_is_ended(noting, monkeypatch):
    monkeypatch.setattr(runner, "_PATIENCE", 0.2)
    assert "did not end" in first_fault([Check("it", "made_up_checks:hang")], "card 1")


def test_without_a_cache_each_process_checks_once_and_imports_nothing_from_its_folder(noting, tmp_path, monkeypatch):
    cache_root().write_text("a file in the folder's place")
    (tmp_path / "checkpoint").mkdir()
    (tmp_path / "checkpoint" / "json.py").write_text("raise SystemExit(3)")
    monkeypatch.chdir(tmp_path / "checkpoint")
    assert first_fault([noting], "card 1") is first_fault([noting], "card 1") is None
    assert (tmp_path / "runs").read_text() == "x"
