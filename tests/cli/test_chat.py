"""`looplm chat`: its keys through prompt_toolkit's pipe, and its screen through a real terminal."""

import io
import json
import os
import select
import stat
import subprocess
import sys
import time

import pyte
import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput
from support import folder

import looplm
from looplm.cli import app
from looplm.cli.output import TextView, show
from looplm.cli.terminal.editor import typed_messages
from looplm.cli.terminal.session import Session
from looplm.llm.results import Chunk, Stream

MODEL = str(folder("trained-ouro"))
OPTIONS = {"max_tokens": 6, "seed": 0, "ignore_eos": True, "loops": None, "temperature": None}
UP = "\x1b[A"
LEFT = "\x1b[D"


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(autouse=True)
def history(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOOPLM_HISTORY", str(tmp_path / "state/history"))
    return tmp_path / "state/history"


@pytest.fixture(scope="module")
def llm():
    with looplm.LLM(MODEL) as llm:
        yield llm


@pytest.fixture
def sent(llm, monkeypatch):
    """The messages of each request that is run."""
    sent = []

    def stream(messages, **options):
        sent.append(messages)
        return looplm.LLM.stream(llm, messages, **options)

    monkeypatch.setattr(llm, "stream", stream)
    return sent


def session_after(llm, *messages):
    session = Session(llm, "", OPTIONS, as_json=False)
    for message in messages:
        session.handle(message)
    return session


def typed(keys):
    with create_pipe_input() as pipe, create_app_session(pipe, DummyOutput()):
        pipe.send_text(keys + "\x04")
        return list(typed_messages(None))


# The editor


def test_editing_new_lines_and_pastes():
    long = "line\r\n" * 3000
    keys = f"ac{LEFT}b\rone\x1b\rtwo\rgone\x03{pasted('x\ry')}\rSee {pasted(long)}!\r"
    assert typed(keys) == ["abc", "one\ntwo", "x\ny", "See " + "line\n" * 3000 + "!"]


def test_history_is_private_and_holds_no_long_paste(history):
    typed(f"first\r{pasted('x' * 5000)}\r")
    assert [line for line in history.read_text().splitlines() if line.startswith("+")] == ["+first"]
    if os.name == "posix":
        assert stat.S_IMODE(history.stat().st_mode) == 0o600


def test_history_may_be_off_or_unwritable(history, monkeypatch):
    history.parent.touch()
    with pytest.warns(looplm.LooplmWarning, match="no history"):
        assert typed("a\r") == ["a"]
    monkeypatch.setenv("LOOPLM_HISTORY", "")
    assert typed("a\r") == ["a"]
    assert os.listdir() == ["state"]


# Commands


def test_system_set_and_retry(llm, sent, capsys):
    session = session_after(llm, "Hi", "/system Be brief.", "/set max-tokens 9")
    capsys.readouterr()
    session.handle("/retry")
    messages = [{"role": "system", "content": "Be brief."}, user("Hi")]
    want = llm.chat(messages, **OPTIONS | {"max_tokens": 9})
    assert capsys.readouterr().out == want.text + "\n"
    session.handle("/etc/hosts is what?")
    assert sent[-1] == [*messages, want.message, user("/etc/hosts is what?")]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("/set loops 0", "loops must be"),
        ("/set temperature hot", "valid number"),
        ("/set colour red", "not an option"),
        ("/set max_tokens 99999999", "context"),
        ("/sav a", "not a command"),
        ("/save", "needs a file"),
        ("/load nothing.json", "no such file"),
        ("/load .", "no such file"),
        pytest.param("word " * 100_000, "context", id="too long"),
    ],
)
def test_a_refusal_changes_nothing(llm, sent, message, cause):
    session = session_after(llm, "Hi")
    with pytest.raises(looplm.LooplmError, match=cause):
        session.handle(message)
    session.handle("More")
    assert sent[-1] == [user("Hi"), llm.chat([user("Hi")], **OPTIONS).message, user("More")]


def test_a_full_context_drops_the_oldest_turns_and_a_save_keeps_them(llm, sent, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(llm, "spec", llm.spec.model_copy(update={"context": 150}))
    questions = [f"Question {number}" for number in range(12)]
    session_after(llm, "/system Be brief.", *questions, "/save chat.json")
    assert "no longer sees the oldest" in capsys.readouterr().err
    saved = json.loads((tmp_path / "chat.json").read_text(encoding="utf-8"))["messages"]
    assert [message["content"] for message in saved[1::2]] == questions
    system, *recent = sent[-1]
    assert 3 <= len(recent) < len(saved) - 2
    assert [system, *recent] == [saved[0], *saved[-1 - len(recent) : -1]]
    assert max(llm.prepare(messages).result.prompt_tokens for messages in sent) <= 150 - OPTIONS["max_tokens"]


def test_a_loaded_chat_goes_on_as_the_saved_one_would(llm, sent, tmp_path):
    session_after(llm, "/system Soyez bref, s'il vous plaît.", "Café?", "/save my chat.json", "More")
    file = tmp_path / "my chat.json"
    file.write_text(file.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")  # as Notepad would
    session_after(llm, "/load 'my chat.json'", "More", "/save")
    assert sent[-1] == sent[-2]
    assert json.loads(file.read_bytes())["messages"][:-1] == sent[-1]


def test_a_save_overwrites_only_its_own_unchanged_file(llm, tmp_path):
    session = session_after(llm, "Hi", "/save a.json", "/save a.json", "/reset", "/save b.json")
    (tmp_path / "b.json").write_text("my notes")
    for name in ("a.json", "b.json"):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(looplm.LooplmError, match="never overwritten"):
            session.handle(f"/save {name}")
        assert (tmp_path / name).read_bytes() == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": None}, "not a saved chat"),
        ({"version": 2}, "version 2"),
        ({"messages": [user("a"), user("b")]}, "where 'assistant' must come"),
        ({"messages": [user("a")]}, "no answer"),
        ({"messages": [3]}, "message 1"),
    ],
)
def test_a_file_that_is_no_chat_of_ours(llm, tmp_path, change, cause):
    (tmp_path / "a.json").write_text(json.dumps({"format": "looplm-chat", "version": 1, "messages": []} | change))
    with pytest.raises(looplm.LooplmError, match=cause):
        session_after(llm, "/load a.json")


def test_reasoning_is_dimmed_and_cannot_steer_the_terminal(llm, capsys, monkeypatch):
    transcript = llm.prepare("a", max_tokens=1)
    llm.complete([transcript])
    chunk = Chunk("Yes.")
    chunk.reasoning = "Hm\x1b[2J"
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    show(Stream((each for each in [chunk]), transcript), False, TextView())
    text, notes = capsys.readouterr()
    assert text == "Yes.\n"
    assert notes.startswith("\x1b[2mHm[2J\x1b[0m\n\n")


# One answer


@pytest.fixture
def command(llm, monkeypatch, capsys):
    def run(*arguments, stdin):
        monkeypatch.setattr("looplm.cli.settings.Loading.open", lambda *_: llm)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        app(["chat", MODEL, *arguments, "--seed=0", "--max-tokens=6", "--ignore-eos"], standalone_mode=False)
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("arguments", "stdin", "question"),
    [
        (["Why?"], "", "Why?"),
        ([], "\ufeffCafé\r\n\r\n/reset\r\n", "Café\n\n/reset"),
        (["-"], "Why?\n", "Why?"),
        (["Why?"], "  Text\n", "  Text\n\nWhy?"),
    ],
)
def test_one_answer(llm, command, sent, arguments, stdin, question):
    assert command(*arguments, stdin=stdin.encode()) == llm.chat([user(question)], **OPTIONS).text + "\n"
    assert sent == [[user(question)]]


def test_piped_input_that_is_no_question(llm, command):
    with pytest.raises(looplm.LooplmError, match="not UTF-8"):
        command(stdin="Why?".encode("utf-16"))
    with pytest.raises(looplm.LooplmError, match="empty"):
        command(stdin=b" \n")
    with pytest.raises(looplm.LooplmError, match="piped input is longer"):
        command(stdin=b"y\n" * 64 * llm.spec.context)


def test_lines_are_turns_on_request(command, sent):
    command("--lines", stdin=b"Hi\n\nMore\n/reset\nHi\n/exit\nUnread\n")
    assert [len(messages) for messages in sent] == [1, 3, 1]


# A real terminal


class Terminal:
    def __init__(self, descriptor):
        self.descriptor = descriptor
        self.screen = pyte.Screen(100, 30)
        self.screen.write_process_input = self.send  # it tells where its cursor is
        self.stream = pyte.ByteStream(self.screen)

    def send(self, keys):
        os.write(self.descriptor, keys.encode())

    def wait_for(self, condition):
        deadline = time.monotonic() + 300
        while not condition(text := "\n".join(line.rstrip() for line in self.screen.display).rstrip()):
            assert time.monotonic() < deadline, text
            if select.select([self.descriptor], [], [], 1)[0]:
                self.stream.feed(os.read(self.descriptor, 1 << 16))


@pytest.mark.skipif(sys.platform != "linux", reason="needs a pseudo-terminal, and setsid")
def test_in_a_real_terminal(tmp_path, history):
    history.parent.mkdir()
    history.write_text("\n# earlier\n+Once upon a time\n")
    termios = pytest.importorskip("termios")
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (30, 100))
    modes = termios.tcgetattr(theirs)
    command = ["setsid", "--ctty", sys.executable, "-m", "looplm", "chat", MODEL, "--ignore-eos", "--seed=0"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100", "LINES": "30"}
    terminal = Terminal(ours)
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as process:
        try:
            terminal.wait_for(lambda text: text.endswith("\n>"))
            terminal.send("/set max_tokens 4000\r")
            terminal.wait_for(lambda text: text.endswith("max_tokens 4000\n>"))
            terminal.send(UP + UP)
            terminal.wait_for(lambda text: text.endswith("> Once upon a time"))
            terminal.send("\r")
            terminal.wait_for(lambda text: len(text) > 600)  # the answer is under way
            terminal.send("\x03")
            terminal.wait_for(lambda text: text.endswith("Stopped. /retry answers again.\n>"))
            terminal.send("/set max_tokens 20\rMore\r" + pasted("two\rlines") + "\r/sa\t")  # ahead of the answer
            terminal.wait_for(lambda text: text.endswith("> /save"))
            terminal.send(" chat.json\r\x04")
            terminal.wait_for(lambda _: process.poll() is not None)
        finally:
            process.kill()
    assert process.returncode == 0
    assert termios.tcgetattr(theirs) == modes
    messages = json.loads((tmp_path / "chat.json").read_bytes())["messages"]
    assert [message["content"] for message in messages[::2]] == ["Once upon a time", "More", "two\nlines"]
    assert messages[1]["content"]  # the start of the answer that was stopped
    os.close(ours)
    os.close(theirs)
