"""One choice of an answer in OpenAI's shapes: token by token for a stream, or whole."""

import codecs
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import islice

from looplm.llm.results import Chunk, Transcript
from looplm.llm.tools import ToolCall
from looplm.serve.encoding import Json
from looplm.text import Piece, Tokenizer

type Logprobs = dict[int, float]


class Choice(ABC):
    def __init__(self, transcript: Transcript, tokenizer: Tokenizer) -> None:
        self.transcript = transcript
        self._tokenizer = tokenizer
        self._request = transcript.sequence.request

    @property
    def has_much_to_say(self) -> bool:
        """Whether its next parts are too much work for the event loop, which other streams need."""
        return False

    def opening(self) -> list[Json]:
        """What a stream can say before the first token."""
        return []

    def parts(self, chunk: Chunk, ended: bool) -> Iterator[Json]:
        """A stream's part for each token, and at the end one with the reason."""
        calls = iter(chunk.tool_calls)
        for index, token in enumerate(chunk.token_ids):
            piece = chunk.pieces[index]
            logprobs = self._logprobs([token], [chunk.logprobs[index]]) if chunk.logprobs else None
            said = self._said(piece, list(islice(calls, len(piece.calls))))
            yield said | _details(logprobs, [chunk.loops[index]])
        if ended:
            said = self._said(Piece.joined(chunk.pieces[len(chunk.token_ids) :]), list(calls))
            yield said | _details(None, [], self.transcript.result.finish_reason)

    @abstractmethod
    def whole(self) -> Json:
        """For `to_json_gently`: a long list may be an iterator."""

    @abstractmethod
    def _said(self, piece: Piece, calls: list[ToolCall]) -> Json: ...

    @abstractmethod
    def _logprobs(self, tokens: Sequence[int], logprobs: Sequence[Logprobs]) -> Json: ...

    def _likeliest(self, logprobs: Logprobs) -> list[int]:
        return sorted(logprobs, key=logprobs.__getitem__, reverse=True)[: self._request.logprobs]


class ChatChoice(Choice):
    def __init__(self, transcript: Transcript, tokenizer: Tokenizer) -> None:
        super().__init__(transcript, tokenizer)
        self._calls_sent = 0

    def opening(self) -> list[Json]:
        return [{"delta": {"role": "assistant", "content": ""}} | _details(None, [])]

    def whole(self) -> Json:
        result = self.transcript.result
        logprobs = {"content": self._entries(result.token_ids, result.logprobs)} if result.logprobs else None
        return {"message": result.message | {"refusal": None}} | _details(logprobs, result.loops, result.finish_reason)

    def _said(self, piece: Piece, calls: list[ToolCall]) -> Json:
        delta: Json = {}
        if piece.text:
            delta["content"] = piece.text
        if piece.reasoning:
            delta["reasoning_content"] = piece.reasoning
        if calls:
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls, self._calls_sent)]
            self._calls_sent += len(calls)
        return {"delta": delta}

    def _logprobs(self, tokens: Sequence[int], logprobs: Sequence[Logprobs]) -> Json:
        return {"content": list(self._entries(tokens, logprobs))}

    def _entries(self, tokens: Sequence[int], all_logprobs: Sequence[Logprobs]) -> Iterator[Json]:
        for token, logprobs in zip(tokens, all_logprobs, strict=True):
            if token not in self._request.stop_ids:  # which is no part of the message
                top = [self._described(each, logprobs) for each in self._likeliest(logprobs)]
                yield self._described(token, logprobs) | {"top_logprobs": top}

    def _described(self, token: int, logprobs: Logprobs) -> Json:
        data = self._tokenizer.spelled_bytes(token)
        return {"token": _name(data), "logprob": _finite(logprobs[token]), "bytes": list(data)}


class TextChoice(Choice):
    def __init__(self, transcript: Transcript, tokenizer: Tokenizer, prompt: str, echo: bool) -> None:
        super().__init__(transcript, tokenizer)
        self._prompt = prompt
        self._echo = echo
        self._offset = len(prompt)  # of the next token, in the prompt's text and the answer's
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    @property
    def has_much_to_say(self) -> bool:
        return self._echo and self._request.logprobs is not None

    def parts(self, chunk: Chunk, ended: bool) -> Iterator[Json]:
        if self._echo:
            yield {"text": self._prompt} | _details(_columns(self._prompt_rows()), [])
            self._echo = False
        yield from super().parts(chunk, ended)

    def whole(self) -> Json:
        result = self.transcript.result
        rows = self._prompt_rows() if self._echo else []
        if result.logprobs:
            rows += self._rows(result.token_ids, result.logprobs)
        text = self._prompt + result.text if self._echo else result.text
        return {"text": text} | _details(_columns(rows), result.loops, result.finish_reason)

    def _said(self, piece: Piece, calls: list[ToolCall]) -> Json:
        return {"text": piece.text}

    def _logprobs(self, tokens: Sequence[int], logprobs: Sequence[Logprobs]) -> Json:
        return _columns(self._rows(tokens, logprobs)) or {}

    def _prompt_rows(self) -> list[Json]:
        if self._request.logprobs is None:
            return []
        found = [None, *(self.transcript.result.prompt_logprobs or [])]  # nothing predicts the first token
        prefix = self._tokenizer.prefix_ids  # such as BOS
        is_spelled = self._prompt.startswith(self._tokenizer.decode(prefix))
        is_added = self._request.prompt[: len(prefix)] == prefix and not is_spelled
        added = len(prefix) if is_added else 0
        rows = []
        offset = 0
        for index, (token, logprobs) in enumerate(zip(self._request.prompt, found, strict=True)):
            rows.append(self._row(token, offset, logprobs))
            if index >= added:
                offset += len(self._utf8.decode(self._tokenizer.spelled_bytes(token, starts_text=index == added)))
        return rows

    def _rows(self, tokens: Sequence[int], all_logprobs: Sequence[Logprobs]) -> list[Json]:
        rows = []
        for token, logprobs in zip(tokens, all_logprobs, strict=True):
            rows.append(self._row(token, self._offset, logprobs))
            self._offset += len(self._utf8.decode(self._tokenizer.visible_bytes(token)))
        return rows

    def _row(self, token: int, offset: int, logprobs: Logprobs | None) -> Json:
        spelled = self._tokenizer.spelled_bytes
        row = {"tokens": _name(spelled(token)), "text_offset": offset}
        if logprobs is None:
            return row | {"token_logprobs": None, "top_logprobs": None}
        top = {_name(spelled(each)): _finite(logprobs[each]) for each in [*self._likeliest(logprobs), token]}
        return row | {"token_logprobs": _finite(logprobs[token]), "top_logprobs": top}


def _details(logprobs: Json | None, loops: list[int], finish_reason: str | None = None) -> Json:
    return {"logprobs": logprobs, "loops": loops, "finish_reason": finish_reason}


def _name(data: bytes) -> str:
    """Part of a character is shown as its bytes, so that two such tokens never share a name."""
    return data.decode(errors="backslashreplace")


def _finite(logprob: float) -> float:
    """As OpenAI reports what cannot happen; JSON has no infinity."""
    return max(logprob, -9999.0)


def _columns(rows: list[Json]) -> Json | None:
    return {key: [row[key] for row in rows] for key in rows[0]} if rows else None
