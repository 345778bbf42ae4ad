"""Encoding word by word gives what the library gives for the whole text."""

from functools import cache
from itertools import pairwise

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers, trainers

from looplm.data.words import _WORD_PATTERNS, WordEncoder

PARTS = ["a", "b", "Ab", " ", " ", "  ", "\n", "\r\n", "\t", "1", "23", ".", "/", "'s", "▁", "e\u0301", "字", "😀"]
PARTS += ["\xa0", "\x1c", "\u180e", "<|a|>", "<|a|>b", "<|", "|>", "<n>", "\n\n"]
TRAINING = [first + second + " a" for first in PARTS for second in PARTS]


def split_by(pattern):
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


CUT = {
    "gpt-2": pre_tokenizers.ByteLevel(add_prefix_space=False),
    "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]),
    **{f"pattern {number}": split_by(pattern) for number, pattern in enumerate(sorted(_WORD_PATTERNS))},
    **{scheme: pre_tokenizers.Metaspace(prepend_scheme=scheme) for scheme in ("first", "always", "never")},
    "llama-2": pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
}
WHOLE = {
    "merges across words": pre_tokenizers.Metaspace(split=False),
    "unknown pattern": split_by(r"\S+ ?"),
    "a space before each part": pre_tokenizers.ByteLevel(add_prefix_space=True),
    "a token that takes spaces": CUT["gpt-2"],
}


@cache
def backend(kind):
    made = tokenizers.Tokenizer(models.BPE())
    made.normalizer = normalizers.NFC()
    made.pre_tokenizer = CUT["first"] if kind == "llama-2" else (CUT | WHOLE)[kind]
    made.train_from_iterator(TRAINING, trainers.BpeTrainer(vocab_size=300, show_progress=False))
    made.pre_tokenizer = (CUT | WHOLE)[kind]
    made.add_special_tokens(["<|a|>", AddedToken("<|a|>b", rstrip=kind == "a token that takes spaces"), "|><|"])
    made.add_tokens(["<n>", AddedToken("\n\n", normalized=False)])
    return made


@pytest.mark.parametrize("kind", CUT | WHOLE)
@settings(max_examples=10)
@given(texts=st.lists(st.lists(st.sampled_from(PARTS), min_size=1, max_size=20).map("".join), min_size=3, max_size=6))
def test_the_tokens_and_spans_are_those_of_the_whole_text(kind, texts):
    encoder = WordEncoder(backend(kind))
    assert encoder.cuts_words == (kind in CUT)
    spans = [list(pairwise(range(len(text) + 1))) for text in texts]
    found = encoder.encode(texts, spans)
    encoder.cuts_words = False
    assert [(list(ids), own) for ids, own in found] == encoder.encode(texts, spans)
    assert [list(ids) for ids, _ in found] == [backend(kind).encode(text).ids for text in texts]
