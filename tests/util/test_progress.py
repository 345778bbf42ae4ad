import threading

import pytest

from looplm.util import progress


@pytest.mark.parametrize(
    ("is_terminal", "is_download", "want"), [(True, False, "25%"), (True, True, "1/4 bytes"), (False, True, "25%")]
)
def test_slow_work_shows_on_stderr(is_terminal, is_download, want, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0.01)
    measured = threading.Event()

    def measure():
        measured.set()
        return 1, 4

    with progress.showing_progress("Working", measure, is_download):
        assert measured.wait(60)
    results, notes = capsys.readouterr()
    assert (results, "Working" in notes, want in notes) == ("", True, True)


def test_quick_work_shows_nothing(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setattr(progress, "QUIET_SECONDS", 60)
    with progress.showing_progress("Working", lambda: (1, 4)):
        pass
    assert capsys.readouterr() == ("", "")
