"""What a streamed answer leaves on the screen, as a terminal emulator draws it."""

import io
import re

import pyte
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from looplm.cli.terminal import markdown_view
from looplm.cli.terminal.markdown_view import MarkdownView

WIDTH = 40
HEIGHT = 6
PIECES = [
    *("\n", "\n\n", "# ", "- ", "1. ", "  ", "> ", "```", "```python\n", "---", "**", "`", "| a | b |\n", "|-|-|\n"),
    *("word ", "a long run of words that has to be wrapped ", "漢字", "one\ntwo\nthree\nfour\nfive\nsix\nseven\n"),
]


@pytest.fixture(autouse=True)
def a_frame_for_each_chunk(monkeypatch):
    monkeypatch.setattr(markdown_view, "_SECONDS_BETWEEN_FRAMES", 0)
    monkeypatch.setattr(markdown_view, "_PAUSE_PER_DRAWING_SECOND", 0)


def written(chunks, is_finished=True):
    file = io.StringIO()
    view = MarkdownView(Console(file=file, force_terminal=True, width=WIDTH, height=HEIGHT, _environ={"TERM": "xterm"}))
    for chunk in chunks:
        view.add(chunk)
    so_far = file.getvalue()
    view.close()
    return file.getvalue() if is_finished else so_far


def seen(output):
    """With what has scrolled away."""
    screen = pyte.HistoryScreen(WIDTH, HEIGHT, history=1000)
    pyte.Stream(screen).feed(output.replace("\n", "\r\n"))
    rows = [*screen.history.top, *(screen.buffer[row] for row in range(HEIGHT))]
    return "\n".join("".join(row[column].data for column in range(WIDTH)).rstrip() for row in rows).rstrip()


@given(st.lists(st.sampled_from(PIECES), min_size=8, max_size=20))
def test_streaming_leaves_what_one_piece_would(chunks):
    assert seen(written(chunks)) == seen(written(["".join(chunks)]))


def test_the_newest_text_of_a_tall_block_shows_before_the_block_ends():
    chunks = ["```\n", *(f"line {number}\n" for number in range(20))]
    assert seen(written(chunks, is_finished=False)).endswith("line 18\nline 19")
    assert seen(written(chunks)).split("\n") == [f"line {number}" for number in range(20)]


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("# Title\nSome **bold** and `code`.\n- one", "Title\n\nSome bold and code.\n\n • one"),
        ("```python\nif a:\n    b()\n```", "if a:\n    b()"),
        ("[here](http://a.example)", "here (http://a.example)"),
        ("42.", " 42"),
        ("1969. Moon\n1989. Wall", " 1969 Moon\n 1989 Wall"),
    ],
)
def test_markdown_is_formatted(text, want):
    assert seen(written(text)) == want


@pytest.mark.parametrize(
    "text",
    ["List<String> and <b>", "<div>\nx\n</div>", "2*3*4 in __init__", r"\(a\\b\) &amp;", "[1]: http://a", "[red]x[/]"],
)
def test_what_is_not_markdown_stays_as_written(text):
    assert seen(written(text)) == text


def test_a_table_cuts_nothing():
    assert seen(written([f"| a | b |\n|-|-|\n| {'x' * 60} | y |"])).count("x") == 60


@pytest.mark.parametrize("text", ["\x1b]0;title\x07", "```\n\x1b[2J\x9b2J\r", "&#27;[2J", "<http://a/%1b[2J%07>"])
def test_only_the_views_own_codes_reach_the_terminal(text):
    rest = re.sub(r"\x1b\[([\d;]*m|\?25[hl]|2K|1A)|\r(?=\x1b|\Z)", "", written(text))
    assert rest.replace("\n", "").replace("\r", "").isprintable()
