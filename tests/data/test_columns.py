"""Columns of other names give the tokens of the usual ones."""

import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from looplm import LooplmError
from looplm.data import open_data
from looplm.rl.problems import open_problems
from looplm.util.errors import LooplmWarning

PAIRS = [("What is 2 + 3?", "5"), ("Name a bird.", "A wren."), ("Why?", "Because.")]
USUAL = [{"question": question, "answer": answer} for question, answer in PAIRS]
OTHER = [{"Die Frage": question, "reply": answer} for question, answer in PAIRS]
MAPPING = "question=die frage,answer=Reply"


@pytest.fixture
def tokens(companions):
    return lambda source: open_data(source, companions, 64).sources


def test_every_format_maps_to_the_same_tokens(write, tokens, tmp_path):
    table = "\ufeffsep=;\r\nDie Frage;reply\r\n" + "".join(f"{question};{answer}\r\n" for question, answer in PAIRS)
    pq.write_table(pa.Table.from_pylist(OTHER), tmp_path / "a.parquet")
    write("set/train.jsonl", OTHER)
    files = [write("a.jsonl", OTHER), write("a.csv.gz", gzip.compress(table.encode())), tmp_path / "a.parquet"]
    wanted = tokens(write("usual.jsonl", USUAL))
    for source in [*files, tmp_path / "set", tmp_path / "*.parquet", f"hf:{tmp_path}/set"]:
        assert tokens(f"{source}:{MAPPING}") == wanted


def test_dots_lead_into_nested_values(write, tokens):
    nested = write("a.jsonl", [{"question": question, "answers": {"Text": [answer]}} for question, answer in PAIRS])
    assert tokens(f"{nested}:answer=answers.text.0") == tokens(write("usual.jsonl", USUAL))


def test_the_columns_asked_for_come_before_those_with_usual_names(write, tokens):
    chat = [{"role": "user", "content": "No"}, {"role": "assistant", "content": "No"}]
    path = write(
        "a.jsonl", [{"problem": asked, "solution": said, "answer": 1, "messages": chat} for asked, said in PAIRS]
    )
    assert tokens(f"{path}:question=problem,answer=solution") == tokens(write("usual.jsonl", USUAL))
    assert tokens(f"{path}:text=problem") == tokens(write("texts.jsonl", [{"text": asked} for asked, _ in PAIRS]))


def test_two_columns_of_one_file_are_two_sources(write, tokens):
    path = write("a.jsonl", USUAL)
    assert len(set(tokens([f"{path}:text=question", f"{path}:text=answer"]))) == 2


def test_only_some_records_need_an_optional_column(write, tokens):
    given = write("a.jsonl", [*USUAL[:2], USUAL[2] | {"persona": "Be brief."}])
    wanted = write("usual.jsonl", [*USUAL[:2], USUAL[2] | {"system": "Be brief."}])
    assert tokens(f"{given}:system=persona") == tokens(wanted)


def test_a_file_may_have_a_name_that_looks_like_settings(write, tokens):
    assert tokens(write("a:text=b.jsonl", USUAL)) == tokens(write("usual.jsonl", USUAL))


def test_problems_for_rl_are_mapped_too(write):
    problems = open_problems(f"{write('a.jsonl', OTHER)}:{MAPPING}")
    assert [(each.fields["question"], each.fields["answer"]) for each in problems.known] == PAIRS


def test_bad_records_are_left_out_only_when_asked(write, tokens):
    path = write("a.jsonl", [USUAL[0], {"question": "And?"}, *USUAL[1:]])
    with pytest.warns(LooplmWarning, match="line 2: .* other bad ones are left out"):
        assert tokens(f"{path}:skip_bad=true") == tokens(write("usual.jsonl", USUAL))
    with pytest.raises(LooplmError, match="line 2"):
        tokens(path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"text": "One"}\n{"text": "Cut sh\n{"text":\n{"text": "Two"}\n{"te'),
        ("a.csv", "text\nOne, and more\nOne\nTwo\n"),
    ],
)
def test_lines_that_cannot_be_parsed_are_bad_records_too(write, tokens, name, content):
    path = write(name, content)
    wanted = tokens(write("usual.jsonl", [{"text": "One"}, {"text": "Two"}]))
    with pytest.warns(LooplmWarning, match="line 2: .* other bad ones are left out"):
        assert tokens(f"{path}:skip_bad=true") == wanted
    with pytest.raises(LooplmError, match="line 2"):
        tokens(path)


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("a.jsonl", "has die frage, reply; .* FILE:question=COLUMN"),
        ("a.jsonl:text=body", "line 1: there is no column 'body', for the text; it has Die Frage, reply$"),
        ("a.jsonl:text=body,skip_bad=true", "no text and no examples .*no column 'body'"),
        (f"a.jsonl:{MAPPING},system=persona", "no record has a column 'persona'"),
        ("a.csv:text=body", r"must name the columns \(body\), not 'one,two'"),
        ("a.jsonl:reply=answer", "as in answer=reply"),
        ("a.jsonl:stream=true", "did you mean 'streaming'"),
        ("a.jsonl:streaming=maybe", "true or false"),
        ("a.jsonl:text=", "give 'text' one value"),
        ("null.jsonl:text=body", "line 1: the column 'body', for the text, is null"),
        ("a.txt:text=body", "has no columns"),
        ("b.jsonl:text=body", r"no such file or folder: .*b.jsonl$"),
    ],
)
def test_a_mistake_gets_one_line(write, tokens, tmp_path, source, complaint):
    write("a.jsonl", OTHER)
    write("a.csv", "one,two\n1,2\n")
    write("null.jsonl", [{"body": None}])
    write("a.txt", "Some text.")
    with pytest.raises(LooplmError, match=complaint):
        tokens(f"{tmp_path}/{source}")
