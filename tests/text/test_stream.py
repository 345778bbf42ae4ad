import tracemalloc

import pytest
from chat_templates import CHATML, tokenizer_files
from hypothesis import given, settings
from hypothesis import strategies as st

from looplm.text import Piece, TextStream, Tokenizer
from looplm.text.stream import Turn
from looplm.util.errors import LooplmError

quick = settings(derandomize=True, deadline=None, max_examples=60)
SINGLE_TAGS = Tokenizer.from_files(tokenizer_files(CHATML, special=["<think>", "</think>"]))
SPELLED_TAGS = Tokenizer.from_files(tokenizer_files(CHATML))


def run(stream, ids):
    return Piece.joined([*map(stream.push, ids), stream.flush()])[:2]


def continuation(oracle, text):
    """Ids of `text` as a model would write it, without the spaces that SentencePiece prepends."""
    return [i for i in oracle.encode(text, add_special_tokens=False) if oracle.convert_ids_to_tokens(i) != "▁"]


def byte_ids(oracle, data):
    fallback = "<0x80>" in oracle.get_vocab()
    return oracle.convert_tokens_to_ids([f"<0x{byte:02X}>" if fallback else chr(byte) for byte in data])


@quick
@given(st.lists(st.text(max_size=3) | st.sampled_from([" ", " ab", "é", "語", "🙂", "<|im_end|>"])), st.data())
def test_stream_continues_the_whole_decode(pair, fragments, data):
    ours, oracle = pair
    ids = ours.encode("".join(fragments).replace("\ufffd", ""))
    cut = data.draw(st.integers(0, len(ids)))  # possibly inside a character
    whole = oracle.decode(ids, skip_special_tokens=True)
    before, rest = TextStream(ours, []), TextStream(ours, ids[:cut])
    assert "".join(before.push(i).text for i in ids[:cut]) + "".join(rest.push(i).text for i in ids[cut:]) == whole
    assert rest.flush() == Piece()


def test_any_byte_level_ids_match_the_whole_decode(make_folder, load_pair):
    ours, oracle = load_pair(make_folder("byte-level"))

    @quick
    @given(st.lists(st.integers(5, 260) | st.integers(5, len(oracle) + 500) | st.integers(0, 2), max_size=30))
    def check(ids):
        assert run(TextStream(ours, [9]), ids) == (oracle.decode(ids, skip_special_tokens=True), "")

    check()


def test_continuation_keeps_its_leading_space(pair):
    ids = pair.ours.encode("b a")
    assert run(TextStream(pair.ours, [*ids[:-1], *pair.ours.eos_ids]), [10**6, ids[-1]]) == (" a", "")


def test_only_flush_gives_up_on_a_character(pair):
    stream = TextStream(pair.ours, pair.ours.encode("a"))
    texts = [stream.push(i).text for i in byte_ids(pair.oracle, b"\xc3\xa9\xff\xe8\xaa")]
    assert texts == ["", "é", "\ufffd", "", ""]
    assert [stream.flush().text, stream.flush().text] == ["\ufffd", ""]


@quick
@given(st.text("ab é🙂", max_size=20), st.lists(st.text("ab é🙂", min_size=1, max_size=3), max_size=3))
def test_text_ends_before_the_earliest_stop_string(pair, text, stop):
    ours, oracle = pair
    prompt, ids = ours.encode("c"), oracle.encode(text, add_special_tokens=False)
    plain, stream = TextStream(ours, prompt), TextStream(ours, prompt, stop)
    seen = shown = ""
    for token_id in ids:
        seen += plain.push(token_id).text
        shown += stream.push(token_id).text
        starts = [seen.find(string) for string in stop if string in seen]
        assert stream.stopped == bool(starts)
        if starts:
            assert shown == seen[: min(starts)]
            assert run(stream, ids) == ("", "")
            return
        assert shown == seen or any(string.startswith(seen.removeprefix(shown)) for string in stop)
    assert shown + stream.flush().text == seen


def test_empty_stop_string(pair):
    with pytest.raises(LooplmError, match="stop string"):
        TextStream(pair.ours, [], [""])


@pytest.mark.parametrize(
    ("prompt", "output", "text", "reasoning"),
    [
        ("q<think>\n", "x.\n\ny.\n</think>\n\nz.\n", "z.\n", "x.\n\ny."),
        ("q", "\n<think>\nx\n</think>\n\nz", "z", "x"),
        ("q", "<think>\n\n</think>\n\nz", "z", ""),
        ("q<think>\n\n</think>\n\n", "z", "z", ""),
        ("<think>\nold<|im_end|>\n<|im_start|>assistant\n", "z", "z", ""),
        ("<think><|im_end|>\n", "z", "z", ""),
        ("q<think>\n", "unfinished\n", "", "unfinished\n"),
        ("q", "\n\nz", "\n\nz", ""),
        ("q<think>", "xSTOPy</think>zSTOPw", "z", "xSTOPy"),
    ],
)
def test_reasoning_is_split_from_the_answer(pair, prompt, output, text, reasoning):
    stream = TextStream(pair.ours, pair.ours.encode(prompt), ["STOP"], turn=Turn())
    assert run(stream, continuation(pair.oracle, output)) == (text, reasoning)


def test_tags_stay_visible_unless_split(pair):
    ids = continuation(pair.oracle, "<think>\nx\n</think>\n\nz<|im_end|>")
    assert run(TextStream(pair.ours, pair.ours.encode("q")), ids) == ("<think>\nx\n</think>\n\nz", "")


def test_tag_spelled_in_ordinary_tokens_is_text(pair):
    ids = continuation(pair.oracle, "</th") + continuation(pair.oracle, "ink>")
    assert run(TextStream(pair.ours, pair.ours.encode("<think>"), turn=Turn()), ids) == ("", "</think>")


def test_long_run_of_invalid_bytes_leaves_nothing_to_decode_again(make_folder, load_pair):
    ours, oracle = load_pair(make_folder())
    (lead_byte,) = byte_ids(oracle, b"\xe8")
    stream = TextStream(ours, [lead_byte], ["stop"], turn=Turn())
    tracemalloc.start()
    try:
        assert all(stream.push(lead_byte).text == "\ufffd" for _ in range(20_000))
        assert tracemalloc.get_traced_memory()[1] < 15_000
    finally:
        tracemalloc.stop()


def test_an_answer_loses_the_space_that_sentencepiece_puts_before_a_text(make_folder, load_pair):
    ours, oracle = load_pair(make_folder())
    words = oracle.convert_tokens_to_ids(["▁a", "▁b"])
    prompt = ours.encode("q")
    assert run(TextStream(ours, prompt, turn=Turn()), words) == (oracle.decode(words), "") == ("a b", "")
    assert run(TextStream(ours, prompt, turn=Turn(prefill="q")), words) == (" a b", "")
    thought = [ours.think_start_id, *words, ours.think_end_id, *words]
    assert run(TextStream(ours, prompt, turn=Turn()), thought) == ("a b", "a b")


@quick
@given(
    st.sampled_from(["q", "q<think>\n", "q<think>\n\n</think>\n\n"]),
    st.lists(st.sampled_from(["a", "\n", "<", "</th", "é"]), max_size=4).map("".join),
    st.lists(st.sampled_from(["b", "\n", "<th", "é"]), max_size=4).map("".join),
    st.booleans(),
)
def test_think_tags_of_several_tokens_split_as_single_ones_do(prompt, reasoning, answer, thinks):
    output = answer
    if prompt == "q<think>\n":
        output = f"{reasoning}</think>{answer}" if thinks else reasoning
    elif prompt == "q" and thinks:
        output = f"\n<think>{reasoning}</think>{answer}"
    found = []
    for tokenizer in (SINGLE_TAGS, SPELLED_TAGS):
        ids = tokenizer.encode(output)
        found.append(run(TextStream(tokenizer, tokenizer.encode(prompt), turn=Turn()), ids))
        stream = TextStream(tokenizer, tokenizer.encode(prompt), turn=Turn())
        found.append(Piece.joined([stream.push_all(ids), stream.flush()])[:2])
    assert len(set(found)) == 1


def test_an_answer_may_speak_of_spelled_tags():
    text = "Write <think> and </think>."
    assert run(TextStream(SPELLED_TAGS, [5], turn=Turn()), SPELLED_TAGS.encode(text)) == (text, "")


@pytest.mark.parametrize(
    ("output", "text"), [("a<|im_start|>userb", "a"), ("a<|im_start|>usb", "ausb"), ("a<|im_start|>us", "aus")]
)
def test_a_stop_string_may_hold_a_special_token(output, text):
    assert run(TextStream(SPELLED_TAGS, [5], ["<|im_start|>user"]), SPELLED_TAGS.encode(output)) == (text, "")
