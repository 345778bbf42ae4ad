"""What generation returns, and how a sequence's tokens become it."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from looplm.engine import Sequence, Stats
from looplm.llm.tools import ToolCall, tool_call
from looplm.text import Piece, TextStream, Tokenizer
from looplm.text.stream import NOTHING, Turn


@dataclass
class Result:
    """The new tokens only. A token that ends the answer is in `token_ids`, and not in `text`."""

    text: str = ""
    reasoning: str = ""  # in a chat, what stood between the think tags
    token_ids: list[int] = field(default_factory=list)
    loops: list[int] = field(default_factory=list)  # how many were run for each token
    logprobs: list[dict[int, float]] | None = None  # each token's own, then the likeliest; before penalties
    finish_reason: str | None = None  # "stop", "length" or "tool_calls"
    prompt_tokens: int = 0
    prompt_logprobs: list[dict[int, float]] | None = None  # as `logprobs`, for prompt tokens from `score_from` on
    prompt_loops: list[int] | None = None  # how many were run to predict each of those
    seed: int = 0  # repeats this result
    stats: Stats = field(default_factory=Stats, compare=False)
    tool_calls: list[ToolCall] = field(default_factory=list)  # as the server returns them; they are not in `text`
    reasoning_tokens: int = 0  # the think tags included
    stop_string: str | None = None  # the one of `stop` that ended it

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to append to the chat."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["content"] = self.text or None
            message["tool_calls"] = self.tool_calls
        return message

    @property
    def tokens_per_second(self) -> float:
        """After the first token, as is `passes_per_token`."""
        return (len(self.token_ids) - 1) / self.stats.decode_seconds if self.stats.decode_seconds else 0.0

    @property
    def passes_per_token(self) -> float:
        return self.stats.passes / max(1, len(self.token_ids) - 1)


class Chunk(str):
    """The next part of a stream's text, never part of a character. It is empty while text is held back."""

    reasoning: str
    token_ids: list[int]
    loops: list[int]
    logprobs: list[dict[int, float]] | None
    tool_calls: list[ToolCall]  # each comes whole, once it is closed
    pieces: list[Piece]  # with `Transcript.piece_per_token`, what each token added

    @property
    def text(self) -> str:
        return str(self)


class Decoding(NamedTuple):
    """How a sequence's tokens become text."""

    tokenizer: Tokenizer
    stop: list[str]
    turn: Turn | None  # in a chat


class Transcript:
    """Follows a sequence, and builds its result."""

    def __init__(self, sequence: Sequence, decoding: Decoding | None) -> None:
        request = sequence.request
        self.sequence = sequence
        self.result = Result(prompt_tokens=len(request.prompt), seed=request.seed, stats=sequence.stats)
        if request.logprobs is not None:
            self.result.logprobs = []
        # Whether a stop string may end it early. If not, one `update` at the end is enough, and is the cheapest.
        self.needs_each_token = bool(decoding and decoding.stop)
        self.piece_per_token = False
        self._decoding = decoding
        self._pieces: list[Piece] = []

    def sibling(self, sample: int) -> Transcript:
        """Another sample of the same request, which need not be checked or tokenised again."""
        request = replace(self.sequence.request, sample=sample)
        return Transcript(Sequence(request), self._decoding)

    def update(self) -> Chunk:
        """Take the tokens that are new. A stop string ends the result, wherever the sequence has got to."""
        result = self.result
        sequence = self.sequence
        text = self._text
        if not result.token_ids and sequence.request.prompt_logprobs is not None:
            result.prompt_logprobs = [token.logprobs for token in sequence.scored if token.logprobs]
            result.prompt_loops = [token.loops for token in sequence.scored]
        tokens = [] if result.finish_reason else sequence.output[len(result.token_ids) :]
        ids = [token.id for token in tokens]
        pieces = self._decode(text, ids) if text else [NOTHING]
        reason = "stop" if text and text.stopped else sequence.finish_reason
        if reason and text and not result.finish_reason:
            if text.stopped and self.needs_each_token:
                del tokens[len(pieces) :]
                del ids[len(pieces) :]
            pieces[-1:] = [Piece.joined([*pieces[-1:], text.flush()])]

        new = Piece.joined(pieces)
        self._pieces.append(new)
        chunk = Chunk(new.text)
        chunk.reasoning = new.reasoning
        chunk.pieces = pieces
        chunk.token_ids = ids
        chunk.loops = [token.loops for token in tokens]
        chunk.logprobs = None
        chunk.tool_calls = [tool_call(call, self._short_ids) for call in new.calls]
        result.token_ids += ids
        result.loops += chunk.loops
        result.tool_calls += chunk.tool_calls
        if result.logprobs is not None:
            chunk.logprobs = [token.logprobs for token in tokens if token.logprobs]
            result.logprobs += chunk.logprobs
        if reason and not result.finish_reason:
            self._finish(reason)
        return chunk

    @cached_property
    def _text(self) -> TextStream | None:
        if self._decoding is None:
            return None
        tokenizer, stop, turn = self._decoding
        return TextStream(tokenizer, self.sequence.request.prompt, stop, turn)

    @property
    def _short_ids(self) -> bool:
        return bool(self._decoding and self._decoding.turn and self._decoding.turn.short_ids)

    def _decode(self, text: TextStream, ids: list[int]) -> list[Piece]:
        stop_ids = self.sequence.request.stop_ids
        if len(ids) > 1 and not (self.needs_each_token or self.piece_per_token):
            return [text.push_all(ids[:-1] if ids[-1] in stop_ids else ids)]
        pieces = []
        for token_id in ids:
            pieces.append(NOTHING if token_id in stop_ids else text.push(token_id))
            if text.stopped:
                break
        return pieces

    def _finish(self, reason: str) -> None:
        result = self.result
        whole = Piece.joined(self._pieces)
        self._pieces.clear()
        result.text = whole.text
        result.reasoning = whole.reasoning
        result.reasoning_tokens = self._text.reasoning_tokens if self._text else 0
        if self._text and reason == "stop":
            result.stop_string = self._text.stop_string(result.token_ids[-1])
        result.finish_reason = "tool_calls" if result.tool_calls and reason == "stop" else reason


class Stream(Iterator[Chunk]):
    """Chunks as they come. `result` is whole at the end. Closing or dropping a stream frees its cache."""

    def __init__(self, chunks: Generator[Chunk], transcript: Transcript) -> None:
        self._chunks = chunks
        self._sequence = transcript.sequence
        self._texts: list[str] = []
        self.result = transcript.result

    def __next__(self) -> Chunk:
        chunk = next(self._chunks)
        self._texts.append(chunk.text)
        return chunk

    @property
    def text_so_far(self) -> str:
        """Of the chunks that have been taken, even if the stream was then closed."""
        return "".join(self._texts)

    def prompt_progress(self) -> tuple[int, int]:
        """How many of the prompt's tokens have been run, and how many it has. Any thread may call it."""
        total = self.result.prompt_tokens
        return min(len(self._sequence.depths), total), total

    def close(self) -> None:
        self._chunks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
