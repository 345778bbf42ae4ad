"""Turns generated tokens into text as they come.

Each token goes through up to four stages: its bytes become characters, reasoning is set apart, the answer is cut at a
stop string, and tool calls are taken out of it. A stage may hold text back until it knows what the text is.
"""

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from looplm.text.call_forms import Call, CallForm
from looplm.text.calls import CallParser
from looplm.text.reasoning import Phase, ReasoningSplitter
from looplm.text.stops import StopFilter
from looplm.text.tags import THINK_END, THINK_START
from looplm.text.tokenizer import Tokenizer
from looplm.text.tools import Tool
from looplm.text.typed_messages import MessageTokens

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Piece(NamedTuple):
    text: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()

    @classmethod
    def joined(cls, pieces: Sequence[Piece]) -> Piece:
        if len(pieces) == 1:
            return pieces[0]
        text = "".join([piece.text for piece in pieces])
        reasoning = "".join([piece.reasoning for piece in pieces])
        return cls(text, reasoning, tuple(call for piece in pieces for call in piece.calls))


NOTHING = Piece()


@dataclass(frozen=True)
class Turn:
    """How to read an assistant's turn."""

    prefill: str = ""  # what the prompt already holds of it, with any think tags
    tools: Sequence[Tool] = ()  # that it may call
    forms: Sequence[CallForm] = ()  # in which it may call them
    call_tokens: Mapping[int, str] = field(default_factory=dict)  # the hidden tokens that these forms are written with
    short_ids: bool = False  # whether the template takes back only calls whose ids have nine letters and digits
    continues: bool = False  # whether the prompt has left a message open, even an empty one

    @property
    def prefilled_answer(self) -> str:
        return "" if self._is_left_reasoning else self.prefill.rpartition(THINK_END)[2]

    def phase(self, final_tag: str | None) -> Phase:
        """In which the model goes on, after a prompt that ends in this think tag."""
        if final_tag == THINK_START or self._is_left_reasoning:
            return Phase.REASONING
        return Phase.ANSWER if final_tag or self.prefill.strip() else Phase.UNDECIDED

    @property
    def _is_left_reasoning(self) -> bool:
        return self.prefill.rfind(THINK_START) > self.prefill.rfind(THINK_END)


class TextStream:
    """Decodes a continuation of `prompt_ids`, or with `turn` the answer to a chat. Call `flush` after the last token.

    It works on bytes because the library's DecodeStream decodes a run of invalid bytes again at every token, and
    fails when such a run follows a character made of fallback bytes.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt_ids: Sequence[int], stop: Sequence[str] = (), turn: Turn | None = None
    ) -> None:
        self.stopped = False  # whether a stop string has appeared; later tokens give nothing
        self.reasoning_tokens = 0  # the tags included
        self._tokenizer = tokenizer
        self._bytes = tokenizer.later_bytes
        self._utf8 = _Utf8Decoder(errors="replace")
        # A prompt given as ids may end inside a character, which has at most three bytes so far.
        self._utf8.decode(b"".join(map(self._bytes.__getitem__, prompt_ids[-3:])))
        # SentencePiece puts a space before a text's first word, which is no part of the text.
        self._starts_text = not turn.prefill if turn else not any(map(self._bytes.__getitem__, prompt_ids))
        self._stops = StopFilter(stop, tokenizer.hidden_in("\0".join(stop))) if stop else None
        self._stop = stop
        self._ends_with_reasoning = THINK_END in stop
        self._spellings = dict(self._stops.stand_ins) if self._stops else {}  # of tokens that would add nothing
        self._tags: Mapping[int, str] = {}
        self._message_tokens = tokenizer.message_tokens if turn else None
        self._in_header = False  # of a typed message; it holds a tool's name, which the call gives again
        self._splitter: ReasoningSplitter | None = None
        self._parser: CallParser | None = None
        if turn:
            final_tag = tokenizer.think_tag_at_end(prompt_ids)
            self._tags = tokenizer.think_ids
            spelled = not self._tags and not self._message_tokens
            self._splitter = ReasoningSplitter(turn.phase(final_tag), bool(final_tag), spelled)
            self._spellings |= turn.call_tokens
            if turn.tools:
                self._parser = CallParser(turn.tools, turn.forms, turn.prefilled_answer)

    def push(self, token_id: int) -> Piece:
        if self.stopped:
            return NOTHING
        if self._message_tokens and token_id in self._message_tokens:
            return self._push_message_token(self._message_tokens, token_id)
        if self._in_header:
            return NOTHING
        if token_id in self._tags:
            return self._push_tag(self._tags[token_id])
        if token_id in self._spellings and not self._is_reasoning():
            text = self._utf8.decode(b"", final=True) + self._spellings[token_id]
        elif self._starts_text:
            text = self._utf8.decode(self._tokenizer.visible_bytes(token_id, starts_text=True))
            self._starts_text = not self._bytes[token_id]
        else:
            text = self._utf8.decode(self._bytes[token_id])
        if self._splitter is None or self._splitter.is_idle:
            return self._piece(text)
        return self._split(self._splitter, text)

    def push_all(self, token_ids: Sequence[int]) -> Piece:
        """The same as `push` for each, but where no stage has to see each token, they are decoded in one go."""
        pieces = []
        marked = self._tags.keys() | self._spellings.keys() | set(self._message_tokens or ())
        last_marked = -1
        if not marked.isdisjoint(token_ids):
            last_marked = max(index for index, token_id in enumerate(token_ids) if token_id in marked)
        for index, token_id in enumerate(token_ids):
            is_plain = not (self._starts_text or self._stops) and (self._splitter is None or self._splitter.is_idle)
            if is_plain and index > last_marked and not self._in_header:
                data = b"".join(map(self._bytes.__getitem__, token_ids[index:]))
                pieces.append(self._piece(self._utf8.decode(data)))
                break
            pieces.append(self.push(token_id))
        return Piece.joined(pieces)

    def flush(self) -> Piece:
        """Releases what was held back."""
        pieces = []
        if not self.stopped:
            pieces.append(self._finish_character())
        if self._splitter and not self.stopped:
            pieces.append(self._piece(*self._splitter.flush()))
        held = self._stops.flush() if self._stops else ""
        parts = [*self._parser.push(held), *self._parser.flush()] if self._parser else [held]
        return Piece.joined([*pieces, _piece_of(parts, "")])

    def stop_string(self, last_token: int) -> str | None:
        """The one that ended the text. It may be the spelling of a last token that was never pushed."""
        if self.stopped and self._stops:
            return self._stops.found or THINK_END
        spelling = self._tokenizer.hidden.get(last_token)
        return spelling if spelling in self._stop else None

    def _is_reasoning(self) -> bool:
        return self._splitter is not None and self._splitter.phase is Phase.REASONING

    def _push_tag(self, tag: str) -> Piece:
        assert self._splitter
        piece = self._finish_character()
        if tag == THINK_START or self._is_reasoning():
            self.reasoning_tokens += 1
        self._splitter.tag(tag)
        self._starts_text = True
        self.stopped |= tag == THINK_END and self._ends_with_reasoning
        return piece

    def _push_message_token(self, tokens: MessageTokens, token_id: int) -> Piece:
        self._in_header = token_id == tokens.start
        if token_id == tokens.thinking:
            return self._push_tag(THINK_START)
        piece = self._push_tag(THINK_END) if self._is_reasoning() else self._finish_character()
        if token_id == tokens.call and not self.stopped:
            return Piece.joined([piece, self._piece(self._spellings.get(token_id, ""))])
        return piece

    def _split(self, splitter: ReasoningSplitter, text: str) -> Piece:
        was_reasoning = splitter.phase is Phase.REASONING
        answer, reasoning = splitter.push(text)
        if was_reasoning or splitter.phase is Phase.REASONING:
            self.reasoning_tokens += 1
        if was_reasoning and splitter.phase is Phase.ANSWER and self._ends_with_reasoning:
            self.stopped = True
            return Piece("", reasoning)
        return self._piece(answer, reasoning)

    def _finish_character(self) -> Piece:
        text = self._utf8.decode(b"", final=True)
        return self._piece(*self._splitter.push(text)) if self._splitter else self._piece(text)

    def _piece(self, answer: str, reasoning: str = "") -> Piece:
        if self._stops and answer:
            answer = self._stops.push(answer)
            self.stopped = self._stops.found is not None
        if self._parser and answer:
            return _piece_of(self._parser.push(answer), reasoning)
        return Piece(answer, reasoning)


def _piece_of(parts: Sequence[str | Call], reasoning: str) -> Piece:
    text = "".join(part for part in parts if isinstance(part, str))
    return Piece(text, reasoning, tuple(part for part in parts if isinstance(part, Call)))
