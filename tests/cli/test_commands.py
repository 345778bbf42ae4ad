"""`looplm` and `looplm generate`, mostly as processes."""

import json
import subprocess
import sys
from importlib.metadata import version

import pytest
from support import folder

import looplm
from looplm.cli import main

MODEL = str(folder("trained-ouro"))


def run(*arguments, stdin=b""):
    done = subprocess.run([sys.executable, "-m", "looplm", *arguments], input=stdin, capture_output=True)
    lines = [line for line in done.stderr.decode().splitlines() if not line.startswith("Compiling kernels")]
    return done.returncode, done.stdout.decode(), lines


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "looplm", "-h"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "generate" in done.stdout
    assert "typer" in done.stderr and "torch" not in done.stderr


def test_version():
    assert run("--version") == (0, f"looplm {version('looplm')}\n", [])


def test_generate_prints_the_text_and_then_its_speed():
    status, text, notes = run("generate", "demo", "Once", "--seed", "1", "--max-tokens", "30", "--ignore-eos")
    assert (status, text) == (
        0,
        looplm.LLM("demo").generate("Once", seed=1, max_tokens=30, ignore_eos=True)[0].text + "\n",
    )
    assert "Running on cpu" in notes[0] and "nonsense" in notes[1]
    assert "tokens per second" in notes[2] and "passes per token" in notes[2]


def test_json_stdin_as_windows_saves_it_and_the_depth_warning():
    options = "--seed 1 --max-tokens 9 --ignore-eos --no-speculate --loops 5 --json"
    status, line, notes = run("generate", MODEL, "-", *options.split(), stdin="\ufeffCafé\r\nOnce".encode())
    with pytest.warns(looplm.LooplmWarning):
        (want,) = looplm.LLM(MODEL).generate("Café\nOnce", seed=1, max_tokens=9, ignore_eos=True, loops=5)
    assert (status, json.loads(line)["token_ids"], json.loads(line)["passes_per_token"]) == (0, want.token_ids, 5)
    assert notes[0].startswith("warning: loops=5")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([MODEL, ""], "the prompt is empty"),
        ([MODEL, "a", "--max-tokens", "many"], "--max-tokens"),
        ([MODEL, "a", "--cache-bytes", "lots"], "not a size"),
        ([str(folder("ouro")), "a"], "needs a tokenizer"),
    ],
)
def test_bad_input_gets_one_line(arguments, cause, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["looplm", "generate", *arguments])
    with pytest.raises(SystemExit) as ended:
        main()
    text, notes = capsys.readouterr()
    (line,) = [line for line in notes.splitlines() if not line.startswith("Compiling kernels")]
    assert (ended.value.code in (1, 2), text) == (True, "")
    assert cause in line
