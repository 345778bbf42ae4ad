"""However the same data is saved it gives the same tokens, and bad data is named by file and line."""

import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from looplm import LooplmError, LooplmWarning
from looplm.data import open_data, readers
from looplm.data.readers import read_file
from looplm.data.records import Completion

PAIRS = [{"question": f'Is {n},\u2028"\u00e9";\x85 odd?', "answer": f"{n % 2}\n\nas\tyou see"} for n in range(20)]
LINES = [json.dumps(pair, ensure_ascii=False) for pair in PAIRS]
TURNS = [[("user", pair["question"]), ("assistant", pair["answer"])] for pair in PAIRS]
CHATS = [[{"role": role, "content": text} for role, text in turns] for turns in TURNS]
ROWS = [list(pair.values()) for pair in PAIRS]
BOM = "\ufeff"


def table(separator=",", header=("question", "answer"), rows=ROWS):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


def parquet(records):
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), data, row_group_size=7)
    return data.getvalue()


SAME = {
    "windows.JSONL": BOM + "\r\n".join(LINES),
    "spaced.jsonl": "\n \n" + "\n\n".join(LINES) + "\n\n",
    "joined.ndjson": "".join(f"{BOM}{line}\n" for line in LINES),
    "lines.json": PAIRS,
    "array.json": json.dumps(PAIRS),
    "indented.jsonl": json.dumps(PAIRS, indent=2),
    "zipped.Jsonl.GZ": gzip.compress("\n".join(LINES).encode()),
    "capitals.jsonl": [{"id": 1, "Question": pair["question"], "ANSWER": pair["answer"]} for pair in PAIRS],
    "alpaca.jsonl": [{"instruction": pair["question"], "input": "", "output": pair["answer"]} for pair in PAIRS],
    "messages.jsonl": [{"messages": chat} for chat in CHATS],
    "parts.jsonl": [
        {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in c]} for c in CHATS
    ],
    "halves.jsonl": [{"prompt": chat[:1], "completion": chat[1:]} for chat in CHATS],
    "sharegpt.jsonl": [
        {"conversations": [{"from": "human", "value": q[1]}, {"from": "gpt", "value": a[1]}]} for q, a in TURNS
    ],
    "plain.csv": table(),
    "excel.CSV": (BOM + ";;\n" + table(";", (" Question", "Answer ", "")) + ";;\n\n").replace("\n", "\r\n"),
    "typed.csv": table("|").replace("|", "| "),
    "tabs.tsv": table("\t"),
    "zipped.csv.gz": gzip.compress(table().encode()),
    "messages.csv": table(header=["messages"], rows=[[json.dumps(chat)] for chat in CHATS]),
    "plain.parquet": parquet(PAIRS),
    "messages.parquet.gz": gzip.compress(parquet([{"messages": chat} for chat in CHATS])),
}


@pytest.mark.parametrize("name", SAME)
def test_every_way_to_save_examples_gives_the_same_corpus(name, write, companions):
    clean, other = (open_data(path, companions, 64) for path in (write("a.jsonl", PAIRS), write(name, SAME[name])))
    assert other.fingerprint == clean.fingerprint
    assert other.train.rows(0, 30).targets.equal(clean.train.rows(0, 30).targets)


def test_every_way_to_save_text_gives_the_same_corpus(write, companions):
    text = "One\u2028line.\n\nAnother, \u00e9\U0001f600.\n" * 3000
    paths = [
        write("a.txt", text),
        write("B.TXT", BOM + text.replace("\n", "\r\n")),
        write("c.txt.gz", gzip.compress(text.encode())),
        write("no-extension", f"\n \n{text}\n \n"),
        write("d.jsonl", [{"text": text}]),
        write("e.json", json.dumps([text])),
        write("f.csv", table(header=["text"], rows=[[text]])),
    ]
    assert len({open_data(path, companions, 64).fingerprint for path in paths}) == 1
    assert (
        open_data(write("g.txt", text + "."), companions, 64).fingerprint
        != open_data(paths[0], companions, 64).fingerprint
    )


def test_a_folder_is_its_files_in_order_and_says_what_it_leaves_out(write, companions, tmp_path):
    for name, content in [("b/2.md", "three"), ("a.txt", "one"), ("b/1.jsonl", [{"text": "two"}])]:
        write(f"books/{name}", content)
    for name in ("README.md", ".git/x.txt", "cover.png", "b/run/log.jsonl", "b/run/training/.lock"):
        write(f"books/{name}", "not data")
    with pytest.warns(LooplmWarning, match="left out, 1 in all, such as cover.png"):
        found = open_data(tmp_path / "books", companions, 8)
    assert found.fingerprint == open_data(write("all.json", '["one", "two", "three"]'), companions, 8).fingerprint
    assert (
        open_data(f"{tmp_path}/books/b/*", companions, 8).fingerprint
        == open_data(tmp_path / "books/b", companions, 8).fingerprint
    )


def test_a_data_set_of_the_datasets_library(write, companions, tmp_path, monkeypatch):
    for name, value in [("HF_DATASETS_CACHE", tmp_path / "hub"), ("HF_HUB_OFFLINE", True)]:
        monkeypatch.setattr(f"datasets.config.{name}", value)
    write("set/train.jsonl", PAIRS[:3])
    clean = open_data(write("set/test.jsonl", PAIRS), companions, 64)
    assert open_data(f"hf:{tmp_path}/set:split=test", companions, 64).fingerprint == clean.fingerprint
    assert open_data(f"hf:{tmp_path}/set", companions, 64).summary.startswith("3 chats")
    with pytest.raises(LooplmError, match=r"cannot load the data set .*Unknown split"):
        open_data(f"hf:{tmp_path}/set:split=other", companions, 64)


GOOD = '{"text": "fine"}\n'
BAD = [
    ("a.jsonl", GOOD * 9000 + '\n{"text": "cut\n' + GOOD * 9000, "line 9002: the record is not valid JSON"),
    ("a.jsonl", GOOD + '{"text": "open"\n' + GOOD, "line 2: the record is not valid JSON"),
    ("a.jsonl", GOOD + '{"title": "x"}', "line 2: a record needs text; messages; .* this one has title"),
    ("a.jsonl", GOOD + '{"text": ["x"]}', "line 2: 'text' must be text"),
    ("a.jsonl", GOOD + '{"text": "\\ud800"}', r"line 2: it holds U\+D800"),
    ("a.jsonl", GOOD + "7", "line 2: a record is an object"),
    ("a.jsonl", GOOD + '{"text":' + "[" * 200_000, "line 2: the record is not valid JSON"),
    ("a.jsonl", GOOD + '{"question": "x", "answer": " "}', "line 2: 'answer' is empty"),
    ("a.jsonl", [{"messages": CHATS[0][:1]}], "line 1: the chat has no reply"),
    ("a.jsonl", [{"messages": [{"role": "asistant", "content": "x"}]}], "line 1: a message's role is"),
    ("a.jsonl", [{"messages": CHATS[0] * 600}], "line 1: 'messages' must be a list of at most 1024"),
    ("a.jsonl", [{"messages": [CHATS[0][0], CHATS[0][1] | {"reasoning": "x"}]}], "line 1: .* leaves out reasoning"),
    ("a.jsonl", GOOD.encode() + '{"text": "caf\u00e9"}'.encode("cp1252"), "line 2: this is not UTF-8"),
    ("a.json", '[\n{"text": "a"},\n{\n"text": null}]', "line 3: a record needs"),
    ("a.json", '[\n{"text": "a"}\n{"text": "b"}]', "line 3: expected a comma"),
    ("a.json", '[{"text": "a"},\n', "line 2: the record is not valid JSON"),
    ("a.txt", b"fine\n" * 9000 + b"caf\xe9", "line 9001: this is not UTF-8"),
    ("a.txt", "text".encode("utf-16-le"), "line 1: this is not UTF-8"),
    ("a.csv", "My questions\nquestion,answer\na,b", "line 1: the first row must name the columns"),
    ("a.csv", '\nquestion,answer\n"a\nb",c\nd,e,f', "line 5: 3 cells under 2 columns"),
    ("a.csv", 'question,answer\na,b\nc,"d\ne,f', "line 3: the row's quotes do not match"),
    ("a.csv", "question,answer\na", "line 2: a record needs"),
    ("a.csv", "text,Text\na,b", "line 1: two columns are named 'text'"),
    ("a.parquet", parquet([{"text": "a"}, {"text": None}]), "row 2: a record needs"),
    ("a.parquet", "text", ": Parquet"),
    ("a.txt.gz", gzip.compress(b"text" * 100)[:-12], ": Compressed file ended"),
    *[
        (name, text, "holds no text and no examples")
        for name in ("a.txt", "a.jsonl", "a.csv")
        for text in ("", BOM + "\r\n")
    ],
    ("a.json", "[]", "holds no text and no examples"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD, ids=range(len(BAD)))
def test_bad_data_is_named_and_leaves_no_cache(name, content, message, write, companions, tmp_path):
    with pytest.raises(LooplmError, match=f"{name},? ?{message}") as error:
        open_data(write(name, content), companions, 64)
    assert "\n" not in str(error.value)
    assert not [path for path in (tmp_path / "cache/data").iterdir() if path.is_dir()]


@pytest.mark.parametrize(
    ("name", "content"), [("a.jsonl", [{"text": "a" * 300_000}]), ("a.csv", "text\n" + "a" * 2000)]
)
def test_a_huge_record_is_refused(name, content, write, monkeypatch):
    monkeypatch.setattr(readers, "MAX_RECORD_CHARACTERS", 1000)
    with pytest.raises(LooplmError, match="record is over 1000 characters"):
        list(read_file(write(name, content)))


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ("missing.txt", "no such file or folder: missing.txt"),
        ("addition", "write task:addition"),
        ([], "data is a file, a folder"),
        ({"task:parity": 0}, "the weight of task:parity must be a number above 0"),
        ("hf:owner/name:trust_remote_code=1", "unknown setting 'trust_remote_code'"),
    ],
)
def test_bad_sources(sources, message, companions):
    with pytest.raises(LooplmError, match=message):
        open_data(sources, companions, 64)


def test_empty_texts_are_counted(write, companions):
    path = write("a.jsonl", [{"text": text} for text in ("", "a", " \n", "b")])
    for _ in ("tokenised", "cached"):
        with pytest.warns(LooplmWarning, match="empty are left out, 2 in all"):
            open_data(path, companions, 8)


@given(st.lists(st.tuples(st.text(), st.text().map("a{}".format)), max_size=5), st.integers(0, 80), st.booleans())
def test_json_reads_alike_wherever_its_buffer_ends(write, pairs, gap, as_array):
    records = [json.dumps({"prompt": prompt, "completion": ending}) for prompt, ending in pairs]
    text = " " * (65536 - gap) + ("[" + ",\n".join(records) + "]" if as_array else "\n".join(records))
    path = write("a.json", text)
    assert list(read_file(path)) == [Completion(f"{path}, line {n}", *pair) for n, pair in enumerate(pairs, 1)]
