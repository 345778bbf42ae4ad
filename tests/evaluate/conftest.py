import random

import pytest
from support import folder, lively

import looplm

SENTENCES = [
    "The king said that he would not go into the garden.",
    "She looked at her mother, and thought of the old caf\u00e9.",
    "It was a long time before they came to the house.\n",
    "\u201cI do not know,\u201d said the little girl.",
]


@pytest.fixture(scope="session")
def book(tmp_path_factory):
    path = tmp_path_factory.mktemp("book") / "book.txt"
    path.write_text(" ".join(random.Random(0).choices(SENTENCES, k=20)), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Saves a small random model of a design, with a tokenizer."""
    companions = looplm.load(folder("trained-ouro")).companions

    def save(design, files=None, **changes):
        model, path = lively(design, size=1, vocab_size=4096, **changes), tmp_path_factory.mktemp(design)
        model.companions = companions | (files or {})
        model.save(path)
        return str(path)

    return save
