"""Keeps a special token's spelling as plain text on its way through a chat template.

A mark goes inside each spelling. Special tokens are matched before normalisation, so the mark hides the spelling, and
a normaliser then removes it. The chat is still encoded in one piece: encoding it in parts would change merges and
SentencePiece's leading spaces at the seams.
"""

import re
import uuid
from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import Any

import tokenizers
from tokenizers import normalizers

from looplm.text.tags import MESSAGE_TAGS, MODEL_TAGS, RESPONSE_TAGS

_LONG_TEXT = 50_000  # characters: about 20 ms of encoding


class Escaper:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        added = dict(sorted(backend.get_added_tokens_decoder().items()))
        self._special = {
            token_id: token.content
            for token_id, token in added.items()
            if token.special or token.content in MODEL_TAGS + RESPONSE_TAGS + MESSAGE_TAGS
        }
        longest_first = sorted(self._special.values(), key=len, reverse=True)
        self._longest = max(map(len, longest_first), default=0)
        self._spellings = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        # Random, so that no message holds it; digits, so that tojson and case filters leave it alone.
        self.mark = str(uuid.uuid4().int)

        self.backend = tokenizers.Tokenizer(backend.model)  # shares the vocabulary
        unmark = normalizers.Replace(self.mark, "")
        own = backend.normalizer
        self.backend.normalizer = unmark if own is None else normalizers.Sequence([unmark, own])
        self.backend.pre_tokenizer = backend.pre_tokenizer
        self.backend.add_tokens([_unnormalized(token) if i in self._special else token for i, token in added.items()])

    def escape(self, value: Any, keep: Collection[str] = ()) -> Any:
        """Marks the spellings, except those in `keep`, in every string of a JSON-like value."""
        if isinstance(value, str):
            return self._marked(value, keep)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        return value

    def _marked(self, text: str, keep: Collection[str]) -> str:
        cuts = []
        for start in range(0, len(text), _LONG_TEXT):  # a search holds the GIL, so none is long
            end = start + _LONG_TEXT
            found = self._spellings.search(text, start, end + self._longest)
            while found and found.start() < end:
                after_first = found.start() + 1  # and spellings may overlap
                if found[0] not in keep:
                    cuts.append(after_first)
                found = self._spellings.search(text, after_first, end + self._longest)
        if not cuts:
            return text
        return self.mark.join(text[start:end] for start, end in pairwise([0, *cuts, len(text)]))

    def encode(self, text: str) -> list[int]:
        encoding = encoded(self.backend, text)
        ids = []
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_id in self._special and self.mark in text[start:end]:
                # The vocabulary's own merges rebuilt the special token, so spell it out.
                ids += [token.id for char in self._special[token_id] for token in self.backend.model.tokenize(char)]
            else:
                ids.append(token_id)
        return ids


def encoded(backend: tokenizers.Tokenizer, text: str) -> tokenizers.Encoding:
    if len(text) > _LONG_TEXT:  # only the batch call releases the GIL, which a server's engine is waiting for
        return backend.encode_batch([text], add_special_tokens=False)[0]
    return backend.encode(text, add_special_tokens=False)


def _unnormalized(token: tokenizers.AddedToken) -> tokenizers.AddedToken:
    return tokenizers.AddedToken(
        token.content, single_word=token.single_word, lstrip=token.lstrip, rstrip=token.rstrip, special=True
    )
