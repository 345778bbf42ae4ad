"""One choice of an answer in OpenAI's shapes: token by token for a stream, or whole."""

import codecs
import json
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from looplm.llm.results import Chunk, Transcript
from looplm.text import Piece, Tokenizer
from looplm.text.calls import Call, CallParser
from looplm.text.tools import Tool

type Json = dict[str, Any]


class Choice:
    def __init__(self, transcript: Transcript, tokenizer: Tokenizer, top_logprobs: int | None) -> None:
        self.transcript, self._tokenizer, self._top = transcript, tokenizer, top_logprobs
        self.reasoning_tokens = 0

    @property
    def has_much_to_say(self) -> bool:
        """Whether its next parts are too much work for the event loop, which other streams need."""
        return False

    def opening(self) -> list[Json]:
        """What a stream can say before the first token."""
        return []

    def parts(self, chunk: Chunk, ended: bool) -> Iterator[Json]:
        """A part for each token, and at the end one with the reason."""
        logprobs: Sequence[Any] = chunk.logprobs or [None] * len(chunk.token_ids)
        for token, piece, loops, likeliest in zip(chunk.token_ids, chunk.pieces, chunk.loops, logprobs, strict=True):
            yield self._token_part(token, piece, likeliest) | {"loops": [loops], "finish_reason": None}
        if ended:
            yield {"logprobs": None, "loops": []} | self._last_part()

    def whole(self, parts: list[Json]) -> Json:
        """The parts joined, so that a stream and a single response cannot differ."""
        logprobs: Json = {}
        for part in parts:
            for key, values in (part["logprobs"] or {}).items():
                logprobs.setdefault(key, []).extend(values)
        return self._joined(parts) | {
            "logprobs": logprobs or None,
            "loops": [loops for part in parts for loops in part["loops"]],
            "finish_reason": parts[-1]["finish_reason"],
        }

    def _token_part(self, token: int, piece: Piece, logprobs: dict[int, float] | None) -> Json:
        raise NotImplementedError

    def _last_part(self) -> Json:
        raise NotImplementedError

    def _joined(self, parts: list[Json]) -> Json:
        raise NotImplementedError

    def _likeliest(self, logprobs: dict[int, float]) -> list[int]:
        return sorted(logprobs, key=logprobs.__getitem__, reverse=True)[: self._top]


class ChatChoice(Choice):
    def __init__(self, transcript: Transcript, tokenizer: Tokenizer, tools: Sequence[Tool], top: int | None) -> None:
        super().__init__(transcript, tokenizer, top)
        self._parser, self._calls = CallParser(tools) if tools else None, 0
        final_tag = tokenizer.final_tag(transcript.sequence.request.prompt)
        self._thinking = final_tag is not None and final_tag == tokenizer.think_start_id

    def opening(self) -> list[Json]:
        return [{"delta": {"role": "assistant", "content": ""}, "logprobs": None, "loops": [], "finish_reason": None}]

    def _token_part(self, token: int, piece: Piece, logprobs: dict[int, float] | None) -> Json:
        self._thinking |= token == self._tokenizer.think_start_id
        self.reasoning_tokens += self._thinking
        self._thinking &= token != self._tokenizer.think_end_id
        delta = self._delta(self._parser.push(piece.text) if self._parser else [piece.text])
        if piece.reasoning:
            delta["reasoning_content"] = piece.reasoning
        if logprobs is None:
            return {"delta": delta, "logprobs": None}
        if token in self.transcript.sequence.request.stop_ids:  # no part of the message
            return {"delta": delta, "logprobs": {"content": []}}
        top = [self._described(each, logprobs) for each in self._likeliest(logprobs)]
        return {"delta": delta, "logprobs": {"content": [self._described(token, logprobs) | {"top_logprobs": top}]}}

    def _described(self, token: int, logprobs: dict[int, float]) -> Json:
        data = self._tokenizer.spelled_bytes(token)
        return {"token": _name(data), "logprob": _finite(logprobs[token]), "bytes": list(data)}

    def _last_part(self) -> Json:
        delta, reason = self._delta(self._parser.flush() if self._parser else []), self.transcript.result.finish_reason
        return {"delta": delta, "finish_reason": "tool_calls" if self._calls and reason == "stop" else reason}

    def _delta(self, found: Sequence[str | Call]) -> Json:
        delta: Json = {}
        for each in found:
            if isinstance(each, Call):
                function = {"name": each.name, "arguments": json.dumps(each.arguments, ensure_ascii=False)}
                call = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
                delta.setdefault("tool_calls", []).append({"index": self._calls, **call})
                self._calls += 1
            elif each:
                delta["content"] = delta.get("content", "") + each
        return delta

    def _joined(self, parts: list[Json]) -> Json:
        deltas = [part["delta"] for part in parts]
        message: Json = {"role": "assistant", "content": "".join(delta.get("content", "") for delta in deltas)}
        if reasoning := "".join(delta.get("reasoning_content", "") for delta in deltas):
            message["reasoning_content"] = reasoning
        if calls := [call for delta in deltas for call in delta.get("tool_calls", [])]:
            message["tool_calls"] = [{key: call[key] for key in call if key != "index"} for call in calls]
            message["content"] = message["content"] or None
        return {"message": message | {"refusal": None}}


class TextChoice(Choice):
    def __init__(
        self, transcript: Transcript, tokenizer: Tokenizer, prompt: str | list[int], echo: bool, top: int | None
    ) -> None:
        super().__init__(transcript, tokenizer, top)
        self._prompt = prompt if isinstance(prompt, str) else tokenizer.decode(prompt)
        self._added_tokens = len(tokenizer.encode("")) if isinstance(prompt, str) else 0  # such as BOS
        self._echo = echo
        self._offset, self._utf8 = len(self._prompt), codecs.getincrementaldecoder("utf-8")(errors="replace")

    @property
    def has_much_to_say(self) -> bool:
        return self._echo and self._top is not None

    def parts(self, chunk: Chunk, ended: bool) -> Iterator[Json]:
        if self._echo:
            self._echo = False
            logprobs = None if self._top is None else self._prompt_logprobs()
            yield {"text": self._prompt, "logprobs": logprobs, "loops": [], "finish_reason": None}
        yield from super().parts(chunk, ended)

    def _prompt_logprobs(self) -> Json:
        ids, found = self.transcript.sequence.request.prompt, self.transcript.result.prompt_logprobs or []
        self._offset, rows = 0, []
        for index, (token, logprobs) in enumerate(zip(ids, [None, *found], strict=True)):
            data = self._tokenizer.spelled_bytes(token, starts_text=index == self._added_tokens)
            rows.append(self._row(token, data if index >= self._added_tokens else b"", logprobs))
        self._offset = len(self._prompt)
        return _columns(rows)

    def _token_part(self, token: int, piece: Piece, logprobs: dict[int, float] | None) -> Json:
        if logprobs is None:
            return {"text": piece.text, "logprobs": None}
        return {
            "text": piece.text,
            "logprobs": _columns([self._row(token, self._tokenizer.visible_bytes(token), logprobs)]),
        }

    def _row(self, token: int, shown: bytes, logprobs: dict[int, float] | None) -> Json:
        offset = self._offset
        self._offset += len(self._utf8.decode(shown))
        row = {"tokens": _name(self._tokenizer.spelled_bytes(token)), "text_offset": offset}
        if logprobs is None:  # nothing predicts a prompt's first token
            return row | {"token_logprobs": None, "top_logprobs": None}
        spelled = self._tokenizer.spelled_bytes
        top = {_name(spelled(each)): _finite(logprobs[each]) for each in [*self._likeliest(logprobs), token]}
        return row | {"token_logprobs": _finite(logprobs[token]), "top_logprobs": top}

    def _last_part(self) -> Json:
        return {"text": "", "finish_reason": self.transcript.result.finish_reason}

    def _joined(self, parts: list[Json]) -> Json:
        return {"text": "".join(part["text"] for part in parts)}


def _name(data: bytes) -> str:
    """Part of a character is shown as its bytes, so that two such tokens never share a name."""
    return data.decode(errors="backslashreplace")


def _finite(logprob: float) -> float:
    """As OpenAI reports what cannot happen; JSON has no infinity."""
    return max(logprob, -9999.0)


def _columns(rows: list[Json]) -> Json:
    return {key: [row[key] for row in rows] for key in rows[0]}
