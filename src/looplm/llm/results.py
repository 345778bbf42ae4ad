"""What generation returns, and how a sequence's tokens become it."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Self

from looplm.engine.sequence import Sequence, Stats
from looplm.text import Piece, TextStream


@dataclass
class Result:
    """The new tokens only. An end-of-text token is in `token_ids`, and not in `text`."""

    text: str = ""
    reasoning: str = ""  # in a chat, what stood between the think tags
    token_ids: list[int] = field(default_factory=list)
    loops: list[int] = field(default_factory=list)  # how many were run for each token
    logprobs: list[dict[int, float]] | None = None  # for each token: its own, then the likeliest tokens'
    finish_reason: str | None = None  # "stop" or "length"
    prompt_tokens: int = 0
    prompt_logprobs: list[dict[int, float]] | None = None  # as `logprobs`, for prompt tokens from `score_from` on
    prompt_loops: list[int] | None = None  # how many were run to predict each of those
    seed: int = 0  # repeats this result
    stats: Stats = field(default_factory=Stats, compare=False)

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
    pieces: list[Piece]  # what each token added

    @property
    def text(self) -> str:
        return str(self)


class Transcript:
    """Follows a sequence, and builds its result."""

    def __init__(self, sequence: Sequence, text: TextStream | None) -> None:
        self.sequence, self._text, request = sequence, text, sequence.request
        logprobs: list[dict[int, float]] | None = None if request.logprobs is None else []
        self.result = Result(
            logprobs=logprobs, prompt_tokens=len(request.prompt), seed=request.seed, stats=sequence.stats
        )
        self._pieces: list[Piece] = []

    def update(self) -> Chunk:
        """Take the tokens that are new. A stop string ends the result, wherever the sequence has got to."""
        result, sequence, text = self.result, self.sequence, self._text
        first, pieces = len(result.token_ids), self._pieces
        if not first and sequence.request.prompt_logprobs is not None:
            result.prompt_logprobs = [token.logprobs for token in sequence.scored if token.logprobs]
            result.prompt_loops = [token.loops for token in sequence.scored]
        for token in sequence.output[first:]:
            result.token_ids.append(token.id)
            result.loops.append(token.loops)
            if result.logprobs is not None and token.logprobs:
                result.logprobs.append(token.logprobs)
            pieces.append(text.push(token.id) if text and token.id not in sequence.request.stop_ids else Piece("", ""))
            if text and text.stopped:
                break
        if sequence.finish_reason or (text and text.stopped):
            if text and len(pieces) > first:
                pieces[-1] = _joined([pieces[-1], text.flush()])
            result.finish_reason = "stop" if text and text.stopped else sequence.finish_reason
            result.text, result.reasoning = _joined(pieces)
        new = _joined(pieces[first:])
        chunk = Chunk(new.text)
        chunk.reasoning, chunk.token_ids, chunk.loops = new.reasoning, result.token_ids[first:], result.loops[first:]
        chunk.logprobs, chunk.pieces = result.logprobs and result.logprobs[first:], pieces[first:]
        return chunk


def _joined(pieces: list[Piece]) -> Piece:
    return Piece("".join(piece.text for piece in pieces), "".join(piece.reasoning for piece in pieces))


class Stream(Iterator[Chunk]):
    """Chunks as they come. `result` is whole at the end. Closing or dropping a stream frees its cache."""

    def __init__(self, chunks: Generator[Chunk], result: Result) -> None:
        self._chunks, self.result = chunks, result

    def __next__(self) -> Chunk:
        return next(self._chunks)

    def close(self) -> None:
        self._chunks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
