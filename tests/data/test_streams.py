"""A stream gives every record once an epoch, and the same rows from wherever it is taken up."""

import re
from collections import Counter

import pyarrow.json
import pyarrow.parquet
import pytest
import torch
from streams import EACH, SHARDS, document, shrink_blocks, write_shards

from looplm import LooplmError
from looplm.data import Bookmarks, open_data
from looplm.data.sources import Files
from looplm.text import Tokenizer
from looplm.util.errors import LooplmWarning

ALL = range(SHARDS * EACH)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    shrink_blocks(monkeypatch)


@pytest.fixture
def texts(tmp_path):
    return write_shards(tmp_path / "texts")


@pytest.fixture
def chats(tmp_path):
    return write_shards(tmp_path / "chats", lambda number: {"question": document(number), "answer": "Yes."})


@pytest.fixture
def stories(companions):
    """The numbers of those that stand whole in some rows."""
    decode = Tokenizer.from_files(companions).decode

    def found(split, count):
        texts = [decode(row.tolist()) for row in split.rows(0, count).ids]
        return [int(number) for text in texts for number in re.findall(r"Story (\d+) is of a cat and \d+ dogs", text)]

    return found


def same(first, second):
    return all(map(torch.equal, first, second, strict=True))


def test_an_epoch_has_every_example_once_but_those_held_out(chats, companions, stories):
    corpus = open_data(f"{chats}:streaming=true", companions, 128, overlong="drop")
    held = set(stories(corpus.validation, corpus.validation.size))
    read = stories(corpus.train, 260)
    trained = sorted(set(ALL) - held)
    assert held
    assert sorted(read[: len(trained)]) == sorted(read[len(trained) : 2 * len(trained)]) == trained
    assert read[:30] != read[len(trained) :][:30]
    assert len({number // EACH for number in read[:30]}) > 1  # shards are mixed


def test_held_out_text_is_never_trained_on(texts, companions, stories, write):
    corpus = open_data(f"{texts}:streaming=true", companions, 256)
    held = set(stories(corpus.validation, corpus.validation.size))
    read = set(stories(corpus.train, 150))
    assert held
    assert not held & read
    assert len(read) > 0.9 * len(ALL)
    named = write("validation.jsonl", [{"text": document(number)} for number in (3, 300)])
    read = set(stories(open_data(f"{texts}:streaming=true", companions, 256, validation=named).train, 150))
    assert set(ALL) - read == {3, 300}


def test_datasets_streams_the_rows_that_files_give(texts, companions, tmp_path):
    (tmp_path / "parquet").mkdir()
    for path in texts.iterdir():
        table = pyarrow.json.read_json(path).rename_columns(["body"])
        pyarrow.parquet.write_table(table, tmp_path / "parquet" / f"{path.stem}.parquet", row_group_size=16)
    own = open_data(f"{texts}:streaming=true", companions, 64)
    for source in (f"hf:{texts}:streaming=true", f"hf:{tmp_path}/parquet:text=body,streaming=true"):
        corpus = open_data(source, companions, 64)
        assert corpus.fingerprint == own.fingerprint
        assert same(corpus.train.rows(0, 150), own.train.rows(0, 150))


@pytest.mark.parametrize("is_mixed", [False, True])
def test_reading_goes_on_from_any_row(texts, companions, tmp_path, monkeypatch, is_mixed):
    monkeypatch.setattr("looplm.data.corpus._MIXING_PERIOD", 32)

    def opened(bookmarks):
        mix = {"task:parity:length=4": 0.5} if is_mixed else None
        return open_data(f"{texts}:streaming=true", companions, 64, seed=3, mix=mix, bookmarks=bookmarks).train

    bookmarks = Bookmarks()
    straight = opened(bookmarks)
    wanted = [straight.rows(first, 5) for first in range(0, 300, 5)]
    bookmarks.save(tmp_path / "marks.json")
    assert same(opened(None).rows(200, 5), wanted[40])
    assert same(straight.rows(35, 5), wanted[7])

    resumed = opened(Bookmarks(tmp_path / "marks.json"))
    shards = Counter()
    read = Files.shard
    monkeypatch.setattr(Files, "shard", lambda self, index: shards.update([index]) or read(self, index))
    assert same(resumed.rows(295, 5), wanted[-1])
    assert shards.total() <= SHARDS + 2  # from the start, it would open each for every epoch


def test_a_stream_that_has_changed_is_refused(texts, companions):
    bookmarks = Bookmarks()
    open_data(f"{texts}:streaming=true", companions, 64, bookmarks=bookmarks).train.rows(0, 100)
    last = texts / f"part-{SHARDS - 1:02}.jsonl"
    last.write_text(last.read_text().replace("cat", "rat"))
    with pytest.raises(LooplmError, match="has changed since this run last read it"):
        open_data(f"{texts}:streaming=true", companions, 64, bookmarks=bookmarks).train.rows(0, 100)


def test_only_the_head_is_kept_on_disk(texts, companions, tmp_path):
    def cached_bytes():
        return sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*"))

    corpus = open_data(f"{texts}:streaming=true", companions, 64)
    before = cached_bytes()
    corpus.train.rows(0, 200)
    assert cached_bytes() == before


def test_long_examples_need_a_decision_beforehand(chats, companions):
    with pytest.raises(LooplmError, match="set overlong to truncate or drop"):
        open_data(f"{chats}:streaming=true", companions, 128)
    with pytest.warns(LooplmWarning), pytest.raises(LooplmError, match="left to train on"):
        open_data(f"{chats}:streaming=true", companions, 8, overlong="drop")


def test_a_late_bad_record_can_be_skipped_by_the_same_run(texts, companions):
    with (texts / f"part-{SHARDS - 1:02}.jsonl").open("a") as file:
        file.write('{"text": ["a list"]}\n')
    strict = open_data(f"{texts}:streaming=true", companions, 64)
    with pytest.raises(LooplmError, match=f"line {EACH + 1}: 'text' must be text"):
        strict.train.rows(0, 200)
    forgiving = open_data(f"{texts}:streaming=true,skip_bad=true", companions, 64)
    assert forgiving.fingerprint == strict.fingerprint
    with pytest.warns(LooplmWarning, match="bad ones are left out"):
        forgiving.train.rows(0, 200)
