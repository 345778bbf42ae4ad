"""Nothing that is held out is also trained on, and each file counts once."""

import os
import random
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from looplm import LooplmError, LooplmWarning
from looplm.data import open_data
from looplm.data.passages import Excerpt, Stretch, shared_passages
from looplm.tasks import open_task
from looplm.text import Tokenizer


def birds(numbers, prompt="Bird [{}] is", completion=" grey"):
    return [{"prompt": prompt.format(number), "completion": completion} for number in numbers]


def numbered(numbers):
    return " ".join(f"[{number}]" for number in numbers)


def chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}


@pytest.fixture
def marks(companions):
    """The numbers in brackets that each split has, over two epochs."""
    decode = Tokenizer.from_files(companions).decode

    def found(corpus):
        texts = ("|".join(map(decode, split.rows(0, 2 * split.size).ids.tolist())) for split in corpus)
        return [set(map(int, re.findall(r"\[(\d+)\]", text))) for text in texts]

    return lambda corpus: found([corpus.train, corpus.validation])


HUNDRED = list(range(100))
SHUFFLED = random.Random(0).sample(HUNDRED, 100)
REPEATS = {
    "in one file": [birds(HUNDRED + SHUFFLED)],
    "in two files": [birds(HUNDRED), birds(SHUFFLED)],
    "with another reply": [birds(HUNDRED) + birds(SHUFFLED, "bird  [{}] is ", " brown")],
    "in another form": [birds(HUNDRED), [chat(f"Bird [{n}] is", "Grey.") for n in SHUFFLED]],
    "as a longer chat": [[chat(f"[{n}]", "A") for n in HUNDRED] + [chat(f"[{n}]", "A", "R", "B") for n in SHUFFLED]],
    "after one greeting": [[chat("Hi", "Hello", f"[{n}]", "A") for n in HUNDRED + SHUFFLED]],
}


@pytest.mark.parametrize("name", REPEATS)
def test_an_example_is_held_out_with_all_its_copies(name, write, companions, marks):
    paths = [write(f"{index}.jsonl", records) for index, records in enumerate(REPEATS[name])]
    train, held = marks(open_data(paths, companions, 64))
    assert 5 <= len(held) <= 10
    assert train == set(HUNDRED) - held


def test_the_turns_of_a_chat_stay_together(write, companions, marks):
    template = (
        "{% for m in messages %}{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|im_end|>{% endfor %}"
    )
    records = [chat(*(f"[{n}]", "<think>a</think>b") * 3) for n in HUNDRED]
    train, held = marks(
        open_data(write("a.jsonl", records), companions | {"chat_template.jinja": template.encode()}, 64)
    )
    assert held and train == set(HUNDRED) - held


def test_one_example_repeated_is_trained_on_and_gives_no_validation(write, companions):
    corpus = open_data(write("a.jsonl", birds([1] * 100)), companions, 64)
    assert corpus.validation is None and corpus.summary.startswith("100 raw completions")


def test_text_that_training_has_is_not_validated_on(write, companions, marks):
    book = write("a.txt", numbered(range(4000)))
    _, usual = marks(open_data(book, companions, 256))
    train, held = marks(open_data([book, write("b.txt", numbered(range(3900, 4100)))], companions, 256))
    assert 0 < len(held) < len(usual) and not held & train
    assert open_data(write("twice.txt", numbered(range(1000)) * 2), companions, 256).validation is None


def test_short_documents_are_compared_whole(write, companions, marks):
    numbers = [*range(1000), *range(1000, 1020), *random.Random(0).sample(range(1000), 20), *range(1020, 1040)]
    train, held = marks(open_data(write("a.jsonl", [{"text": f"[{n}]"} for n in numbers]), companions, 256))
    assert len(held) > 20 and not held & train


@pytest.mark.parametrize(("name", "content"), [("jsonl", birds), ("txt", numbered)])
def test_named_validation_is_taken_out_of_training(name, content, write, companions, marks):
    data = write(f"a.{name}", content(range(600)))
    with pytest.warns(LooplmWarning, match="in the validation data too, and are left out of training"):
        train, held = marks(open_data(data, companions, 256, validation=write(f"b.{name}", content(range(200, 300)))))
    assert len(train) > 400 and len(held) > 90 and not held & train
    with pytest.warns(LooplmWarning, match="so there is no validation"):
        assert open_data(data, companions, 256, validation=data).validation is None


@pytest.mark.filterwarnings("ignore::looplm.LooplmWarning")
@pytest.mark.parametrize("named", [False, True])
def test_a_file_and_a_task_do_not_train_on_what_the_other_holds_out(named, write, companions, runs, monkeypatch):
    monkeypatch.setattr("looplm.data.rows._TASK_VALIDATION_TOKENS", 1)
    task = open_task("parity:length=7")
    problems = task.problems("train", 0, 60) + task.problems("validation", 0, 20)
    path = write("a.jsonl", [{"prompt": prompt, "completion": answer} for prompt, answer in problems])
    sources = f"task:{task}" if named else [path, f"task:{task}"]
    corpus = open_data(sources, companions, 64, validation=path if named else None)
    corpus.train.size = 100
    train, held = ({tuple(ids) for ids, _ in runs(split)} for split in (corpus.train, corpus.validation))
    assert len(train) > 20 and len(held) > 5 and not train & held


@given(st.integers(0, 600), st.integers(0, 20_000), st.integers(127, 400))
def test_a_shared_passage_is_cut_wherever_it_lies(in_held, in_trained, length):
    held = np.arange(1, 1001, dtype=np.uint16)
    trained = np.arange(2000, 23_000, dtype=np.uint16)
    trained[in_trained : in_trained + length] = held[in_held : in_held + length]
    stretches = [Stretch(tokens, 0, len(tokens)) for tokens in (held, trained)]
    for stretch, other, cuts in zip(stretches, (trained, held), shared_passages(*stretches, 0), strict=True):
        excerpt = Excerpt(stretch, cuts)
        assert not np.isin(excerpt.take(np.arange(len(excerpt))), other).any()
        assert len(excerpt) >= stretch.end - length - 128


def test_a_file_counts_once_by_whatever_names(write, companions, tmp_path):
    first = write("books/a/1.txt", "one")
    write("books/b/2.txt", "two")
    books = tmp_path / "books"
    clean = open_data(books, companions, 8)
    try:
        (books / "latest").symlink_to("b")
        (books / "a/up").symlink_to("..")
        os.link(first, books / "c.txt")
    except OSError:
        pytest.skip("this system makes no links")
    for sources in (books, [books, first, books / "latest"], f"{books}/*/*.txt"):
        corpus = open_data(sources, companions, 8)
        assert corpus.fingerprint == clean.fingerprint and corpus.revised
    assert not clean.revised


def test_a_mix_takes_its_share_and_leaves_the_others_as_they_were(write, companions):
    counts = {"king": 1439, "said": 479, "the": 99}
    large, small, more = (str(write(f"{word}.txt", f" {word}" * count)) for word, count in counts.items())
    ids = open_data([large, small], companions, 8, mix={more: 0.5}).train.rows(0, 1024).ids
    encode = Tokenizer.from_files(companions).encode
    assert [int((ids == encode(f" {word}")[0]).any(1).sum()) for word in counts] == [384, 128, 512]
    weighted = open_data({large: 0.75, more: 0.25}, companions, 8)
    assert open_data(large, companions, 8, mix={more: 0.25}).fingerprint == weighted.fingerprint
    with pytest.raises(LooplmError, match="add up to less than 1"):
        open_data(large, companions, 8, mix={more: 0.5, small: 0.5})
    with pytest.raises(LooplmError, match="in both data and mix"):
        open_data(large, companions, 8, mix={large: 0.5})


@pytest.mark.parametrize("form", ["text", "examples"])
def test_a_stage_does_not_validate_on_what_an_earlier_one_trains_on(form, write, companions, marks):
    def source(name, numbers):
        return write(f"{name}.txt", numbered(numbers)) if form == "text" else write(f"{name}.jsonl", birds(numbers))

    data = source("data", range(1000))
    checks = source("checks", range(500, 1500))
    other = source("other", range(2000, 2100))
    first = open_data(data, companions, 64)
    with pytest.warns(LooplmWarning, match="an earlier stage trains on"):
        _, held = marks(open_data(other, companions, 64, validation=checks, after=[first]))
    assert held.isdisjoint(marks(first)[0])
    assert len(held & set(range(1000, 1500))) > 400
    assert marks(open_data(data, companions, 64, after=[first])) == marks(first)

    with pytest.warns(LooplmWarning, match="are left out of training"):
        first = open_data(data, companions, 64, validation=checks)
    assert marks(open_data(other, companions, 64, validation=checks, after=[first]))[1] == marks(first)[1]
