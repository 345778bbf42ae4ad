"""Turns generated tokens into text as they come."""

import codecs
from collections.abc import Sequence
from typing import NamedTuple

from looplm.text.stops import StopFilter
from looplm.text.tokenizer import Tokenizer


class Piece(NamedTuple):
    text: str
    reasoning: str


class TextStream:
    """Decodes a continuation of `prompt_ids`, in constant time per token. Call `flush` after the last one.

    It works on bytes because the library's DecodeStream decodes a run of invalid bytes again at every token, and
    fails when such a run follows a character made of fallback bytes.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt_ids: Sequence[int], stop: Sequence[str] = (), split_reasoning: bool = False
    ) -> None:
        self._tokenizer = tokenizer
        self._stops = StopFilter(stop)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # A prompt given as ids may end inside a character, which has at most three bytes so far.
        self._utf8.decode(b"".join(map(tokenizer.visible_bytes, prompt_ids[-3:])))
        self._starts_text = not any(map(tokenizer.visible_bytes, prompt_ids))

        tags = (tokenizer.think_start_id, tokenizer.think_end_id)
        self._tags = tags if split_reasoning and tokenizer.has_think_tags else ()
        final_tag = tokenizer.final_tag(prompt_ids)
        self._after_tag = final_tag in self._tags
        self._in_reasoning = self._after_tag and final_tag == tokenizer.think_start_id
        self._answer_begun = not self._tags
        self._held_newlines = 0  # padding, if a tag comes next

    @property
    def stopped(self) -> bool:
        """Whether a stop string has appeared. Later tokens give nothing."""
        return self._stops.stopped

    def push(self, token_id: int) -> Piece:
        if self._stops.stopped:
            return Piece("", "")
        data = self._tokenizer.visible_bytes(token_id, self._starts_text)
        if self._starts_text:
            self._starts_text = not self._tokenizer.visible_bytes(token_id)
        if token_id not in self._tags:
            return self._route(self._unpad(self._utf8.decode(data)))
        piece = self._route(self._unpad(self._utf8.decode(b"", final=True)))  # no character spans a tag
        self._in_reasoning = token_id == self._tokenizer.think_start_id
        self._after_tag, self._held_newlines = True, 0
        return piece

    def flush(self) -> Piece:
        """Releases what was held back."""
        if self._stops.stopped:
            return Piece("", "")
        text, reasoning = self._route("\n" * self._held_newlines + self._utf8.decode(b"", final=True))
        self._held_newlines = 0
        return Piece(text + self._stops.flush(), reasoning)

    def _unpad(self, text: str) -> str:
        """Drops newlines after a tag, and holds those where one may follow: in reasoning, or before the answer."""
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        if self._answer_begun and not self._in_reasoning:
            return text
        body = text.rstrip("\n")
        if not body:
            self._held_newlines += len(text)
            return ""
        held = "\n" * self._held_newlines
        if self._in_reasoning:
            self._held_newlines = len(text) - len(body)
            return held + body
        self._answer_begun, self._held_newlines = True, 0
        return held + text

    def _route(self, text: str) -> Piece:
        return Piece("", text) if self._in_reasoning else Piece(self._stops.push(text), "")
