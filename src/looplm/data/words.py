"""Encodes each distinct word once. A look-up costs far less than the tokenizer's regular expressions and offsets.

Most tokenizers never join a word to the space after it, and all split before an added token. A text can be cut at
those places, and its tokens are those of its parts. A tokenizer of which that is not certain gets whole texts.
"""

import json
import re
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import chain
from typing import Any

import tokenizers

type Span = tuple[int, int]

_MOST_KEPT = 1 << 21  # characters of words
_CUT_TOGETHER = 1 << 18  # characters, whose words then stay in the processor's cache
_CODEC = ("utf-32-le", "surrogatepass")  # ids are kept as the characters of those numbers, since strings join fastest
# A word has the white space before it, and ends before a plain space. SentencePiece reads "▁" as one.
_WORD = re.compile(r"(?s:.)[^ ]*+(?:(?<=[\s▁]) [^ ]*+)*+")
# Line ends come in endless company, so it pays to cut there too. GPT-2's pattern joins none to the text before it,
# nor a single one to the text after. The later patterns join none to the text after it, but for a slash.
_WORD_BY_SPLITTER = {
    "ByteLevel": re.compile(r"\n(?=\S)|(?s:.)[^ \n]*+(?:(?<=\s)[ \n][^ \n]*+)*+"),
    "Split": re.compile(r"(?s:.)[^ \n]*+(?:(?:(?<=\s) |\n(?![^\s/]))[^ \n]*+)*+\n?"),
}
_JOINS_WORDS = re.compile("[^▁]▁")

# No match of these has a space after anything but white space, and none looks behind.
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_WORD_PATTERNS = frozenset(
    rf"{letters}|{digits}| ?[^\s\p{{L}}\p{{N}}]+{after_signs}{_SPACES}"
    for letters, after_signs in (
        (rf"{_ENDINGS}|{_LEAD}\p{{L}}+", r"[\r\n]*"),  # Llama 3 and Qwen
        (rf"{_LEAD}{_UPPER}*{_LOWER}+{_ENDINGS}?|{_LEAD}{_UPPER}+{_LOWER}*{_ENDINGS}?", r"[\r\n/]*"),  # o200k
        (rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*", r"[\r\n/]*"),  # Tekken
    )
    for digits in (r"\p{N}", r"\p{N}{1,3}")
)


class WordEncoder:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self.cuts_words = _can_cut(backend)
        splitters = [step["type"] for step in _steps(backend.pre_tokenizer) if _splits_words(step)]
        self._word = _WORD_BY_SPLITTER[splitters[0]] if len(splitters) == 1 else _WORD
        # The library finds these first, and of two that start at one place takes the longer.
        spellings = [token.content for token in backend.get_added_tokens_decoder().values() if not token.normalized]
        self._added = re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")
        self._ids: dict[str, str] = {}  # by word
        self._kept = 0  # characters
        self._spans: dict[tuple[str, int], Span] = {}  # what `_inside` has found

    def encode(self, texts: list[str], spans: list[list[Span]]) -> list[tuple[Sequence[int], list[Span]]]:
        """Each text's ids, and for each of its spans, which are in order, the tokens that have a character in it."""
        if not self.cuts_words:
            encodings = self._backend.encode_batch(texts, add_special_tokens=False)
            pairs = zip(encodings, spans, strict=True)
            return [(encoding.ids, [_token_span(encoding, span) for span in own]) for encoding, own in pairs]
        encoded: list[tuple[Sequence[int], list[Span]]] = []
        step = max(1, _CUT_TOGETHER * len(texts) // (1 + sum(map(len, texts))))
        for first in range(0, len(texts), step):
            some = texts[first : first + step]
            cut = list(map(self._words, some))
            self._learn(set(chain.from_iterable(cut)))
            encoded += map(self._joined, some, cut, spans[first : first + step], strict=True)
        return encoded

    def _words(self, text: str) -> list[str]:
        words = []
        start = 0
        for added in self._added.finditer(text):
            end = added.start()
            words += self._word.findall(text, start, end)
            start = end
        return words + self._word.findall(text, start)

    def _learn(self, words: set[str]) -> None:
        if self._kept > _MOST_KEPT:
            self._ids.clear()
            self._spans.clear()
            self._kept = 0
        new = list(words.difference(self._ids))
        self._kept += sum(map(len, new))
        for word, encoding in zip(new, self._backend.encode_batch_fast(new, add_special_tokens=False), strict=True):
            self._ids[word] = "".join(map(chr, encoding.ids))

    def _joined(self, text: str, words: list[str], spans: list[Span]) -> tuple[Sequence[int], list[Span]]:
        encoded = list(map(self._ids.__getitem__, words))
        ids = memoryview("".join(encoded).encode(*_CODEC)).cast("I")
        index = 0  # of the word that has been reached
        start = 0  # its first character
        before = 0  # its first token

        def around(character: int) -> Span:
            """The first token that ends after this place, and the first that starts there or later."""
            nonlocal index, start, before
            if character == len(text):
                return len(ids), len(ids)
            while start + len(words[index]) <= character:
                start += len(words[index])
                before += len(encoded[index])
                index += 1
            if start == character:
                return before, before
            first, last = self._inside(words[index], character - start)
            return before + first, before + last

        return ids, [(around(first)[0], around(end)[1]) for first, end in spans]

    def _inside(self, word: str, character: int) -> Span:
        key = (word, character)
        if key not in self._spans:
            self._spans[key] = _token_span(self._backend.encode(word, add_special_tokens=False), (character, character))
        return self._spans[key]


def _token_span(encoding: tokenizers.Encoding, span: Span) -> Span:
    """The tokens that have a character in `span`."""
    offsets: Any = encoding.token_to_chars  # `encoding.offsets` would build them all

    def start_of(token: int) -> int:
        return offsets(token)[0]

    def end_of(token: int) -> int:
        start, end = offsets(token)
        return max(end, start + 1)  # offsets may be trimmed of spaces, down to nothing

    tokens = range(len(encoding))
    return bisect_right(tokens, span[0], key=end_of), bisect_left(tokens, span[1], key=start_of)


def _can_cut(backend: tokenizers.Tokenizer) -> bool:
    for token in backend.get_added_tokens_decoder().values():
        if token.lstrip or token.rstrip or token.single_word or re.search(r"\S\s|\n\S", token.content):
            return False
    model = backend.model
    if backend.get_vocab_size() > sys.maxunicode // 2:  # ids may have gaps
        return False
    if getattr(model, "dropout", None) or any(step["type"] != "NFC" for step in _steps(backend.normalizer)):
        return False
    match _steps(backend.pre_tokenizer):
        case [{"type": "Metaspace", "replacement": "▁", "split": splits}]:
            return splits or _merges_only_within_words(backend)
        case steps:
            kinds = [step["type"] for step in steps]
            is_known = all(_splits_words(step) or _is_local(step) for step in steps)
            return is_known and any(map(_splits_words, steps)) and "ByteLevel" not in kinds[:-1]  # it respells spaces


def _merges_only_within_words(backend: tokenizers.Tokenizer) -> bool:
    model = backend.model
    if not isinstance(model, tokenizers.models.BPE):
        return False
    marks_words = model.continuing_subword_prefix or model.end_of_word_suffix or model.ignore_merges
    vocabulary = backend.get_vocab(with_added_tokens=False)
    return not marks_words and "▁" in vocabulary and not any(map(_JOINS_WORDS.search, vocabulary))


def _splits_words(step: dict[str, Any]) -> bool:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}:
            return True
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return pattern in _WORD_PATTERNS
    return False


def _is_local(step: dict[str, Any]) -> bool:
    return step["type"] == "Digits" or (step["type"] == "ByteLevel" and not step["add_prefix_space"])


def _steps(stage: Any) -> list[dict[str, Any]]:
    """The settings of a normaliser or pre-tokenizer, or of each in a sequence of them."""
    if stage is None:
        return []
    settings = json.loads(stage.__getstate__())
    return settings.get("pretokenizers", settings.get("normalizers", [settings]))
