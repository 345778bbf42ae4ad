"""Token ids that are already made give the rows of the text that they were made from."""

import struct

import datasets
import numpy as np
import pytest
import tokenizers

from looplm import LooplmError
from looplm.data import open_data, train_tokenizer
from looplm.util.errors import LooplmWarning

TEXTS = ["The cat sat on the mat.", "A dog ran over the hill, and then it slept.", "Birds fly. " * 3000]
END = 0


@pytest.fixture(scope="module")
def documents(companions):
    tokenizer = tokenizers.Tokenizer.from_str(companions["tokenizer.json"].decode())
    return [tokenizer.encode(text).ids for text in TEXTS]


@pytest.fixture
def tokens(companions):
    return lambda source: open_data(source, companions, 64).sources


@pytest.fixture
def wanted(write, tokens):
    return tokens(write("texts.jsonl", [{"text": text} for text in TEXTS]))


def test_a_column_of_ids(write, documents, tokens, wanted, tmp_path):
    padded = [{"input_ids": [*ids, 7, 7], "attention_mask": [1] * len(ids) + [0, 0]} for ids in documents]
    assert tokens(write("padded.jsonl", padded)) == wanted
    assert tokens(write("ended.jsonl", [{"input_ids": [*ids, float(END)]} for ids in documents])) == wanted
    assert tokens(write("a.csv", "input_ids\n" + "".join(f'"{ids}"\n' for ids in documents))) == wanted
    assert (
        tokens(f"{write('b.jsonl', [{'tokens': ids, 'text': 'No'} for ids in documents])}:input_ids=tokens") == wanted
    )
    datasets.Dataset.from_dict({"input_ids": documents, "labels": documents}).save_to_disk(tmp_path / "saved")
    assert tokens(tmp_path / "saved") == wanted


def test_flat_files(write, documents, tokens, wanted, tmp_path):
    flat = np.array([token for ids in documents for token in (*ids, END)])
    np.save(tmp_path / "a.npy", flat)
    llmc_header = np.array([20240801, 7, len(flat)] + [0] * 253, np.int32).tobytes()
    write("megatron/a.bin", flat.astype(np.int32).tobytes())
    write("megatron/a.idx", b"MMIDIDX\0\0" + struct.pack("<QB", 1, 4))
    sources = [
        tmp_path / "a.npy",
        write("nanogpt.bin", flat.astype(np.uint16).tobytes()),
        f"{write('wide.bin', flat.astype(np.uint32).tobytes())}:dtype=uint32",
        write("llmc.bin", llmc_header + flat.astype(np.uint32).tobytes()),
        tmp_path / "megatron",
    ]
    assert [tokens(source) for source in sources] == [wanted] * len(sources)


def test_ids_beside_their_text_are_not_read_twice(write, tokens, wanted, tmp_path):
    write("both/train.bin", np.arange(5, 50, dtype=np.uint16).tobytes())
    write("both/texts.jsonl", [{"text": text} for text in TEXTS])
    with pytest.warns(LooplmWarning, match=r"such as train\.bin"):
        assert tokens(tmp_path / "both") == wanted


@pytest.mark.parametrize(
    "marks",
    [
        {"labels": [-100, -100, 12, 13]},
        {"completion_mask": [0, 0, 1, 1]},
        {"assistant_masks": [False, False, True, True]},
    ],
)
def test_labels_or_a_mask_make_an_example(write, companions, runs, marks):
    corpus = open_data(write("a.jsonl", [{"input_ids": [10, 11, 12, 13]} | marks]), companions, 64)
    assert runs(corpus.train) == [([10, 11, 12, 13], [12, 13])]


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.jsonl", [{"input_ids": [5]}, {"input_ids": [5, 70000]}], "line 2: the id 70000 is not one of this token"),
        ("a.jsonl", [{"input_ids": [5, -1]}], "the id -1"),
        ("a.jsonl", [{"input_ids": [5, 1.5]}], "list of whole numbers"),
        ("a.jsonl", [{"input_ids": [5, 6, 7], "labels": [6, 7, -100]}], "do not shift"),
        ("a.jsonl", [{"input_ids": [5, 6, 7], "labels": [6]}], "'labels' has 1 numbers"),
        ("a.jsonl", [{"input_ids": [5, 6], "labels": [-100, -100]}], "no token to learn"),
        ("a.bin", np.arange(5, 50, dtype=np.uint32).tobytes(), r"as in a\.bin:dtype=uint32"),
        ("a.bin", np.arange(5, 50, dtype=np.int64).tobytes(), r"as in a\.bin:dtype=int64"),
        ("a.bin", b"abc", "cut short"),
    ],
)
def test_a_mistake_gets_one_line(write, tokens, name, content, complaint):
    with pytest.raises(LooplmError, match=complaint):
        tokens(write(name, content))


def test_a_dtype_that_is_too_narrow_is_refused(write, tokens):
    path = write("a.bin", np.arange(5, 50, dtype=np.int64).tobytes())
    with pytest.raises(LooplmError, match=r"wider than uint32.*dtype=int64"):
        tokens(f"{path}:dtype=uint32")
    assert tokens(f"{path}:dtype=int64") == tokens(write("b.bin", np.arange(5, 50, dtype=np.uint16).tobytes()))


def test_ids_cannot_train_a_tokenizer(write):
    with pytest.raises(LooplmError, match="give the --tokenizer that made them"):
        train_tokenizer(write("a.jsonl", [{"input_ids": [5, 6]}]), 300)
