import json
import random

import pytest

from looplm.train import train

WORDS = "the a cat dog bird sat ran flew on over under mat tree house quickly slowly and then".split()  # noqa: SIM905


@pytest.fixture(scope="session")
def book(tmp_path_factory):
    draw, path = random.Random(0), tmp_path_factory.mktemp("data") / "book.txt"
    sentences = [" ".join(draw.choices(WORDS, k=6)) + "." for _ in range(12)]
    path.write_text("".join(draw.choice(sentences) + draw.choice(" \n") for _ in range(600)))
    return str(path)


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "chats.jsonl"
    pairs = [{"question": f"Who is {n}?{' Say.' * (n % 3)}", "answer": "A small green frog."} for n in range(20)]
    path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return str(path)


@pytest.fixture
def run(book, tmp_path, monkeypatch):
    """Train something tiny, and return its folder. Only the tests that look at the plot wait for one."""
    monkeypatch.setattr("looplm.train.logs.Logs.plot", lambda self: None)

    def run(start="ouro", out="run", **settings):
        small = {"data": book, "steps": 4, "batch": 4, "context": 32, "dtype": "float32", "sample": False}
        design = {"size": 1} if "/" not in str(start) else {}
        train(start, tmp_path / out, **(small | design | settings))
        return tmp_path / out

    return run
