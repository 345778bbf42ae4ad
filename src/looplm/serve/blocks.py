"""An answer as a row of blocks: reasoning, text and tool calls. Responses calls them items, and Messages content."""

import secrets
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal

from looplm.llm.results import Transcript
from looplm.llm.tools import ToolCall
from looplm.serve.encoding import Json, to_json_gently
from looplm.serve.reply import Encode, News, Reply

type Kind = Literal["reasoning", "text", "call"]


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(24)}"


@dataclass
class Block:
    index: int
    kind: Kind
    call: ToolCall | None = None
    parts: list[str] = field(default_factory=list)  # of a call, its arguments

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlocksReply(Reply):
    """A protocol says which events open, extend and close a block. Each event is named by its `type`."""

    def __init__(self, transcript: Transcript) -> None:
        super().__init__([transcript])
        self.result = transcript.result
        self.blocks: list[Block] = []

    def whole(self) -> str:
        for _ in chain(self._added(self.result.reasoning, self.result.text, self.result.tool_calls), self._ended()):
            pass  # the blocks are made as for a stream, whose events nobody needs
        return to_json_gently(self.final())

    def events(self, batch: list[News], encode: Encode) -> str:
        events: list[Json] = []
        for news in batch:
            calls = iter(news.chunk.tool_calls)
            for piece in news.chunk.pieces:
                events += self._added(piece.reasoning, piece.text, [next(calls) for _ in piece.calls])
        return self.written(events, encode)

    def closing(self) -> str:
        return self.written([*self._ended(), *self.last_events()])

    def written(self, events: Iterable[Json], encode: Encode = to_json_gently) -> str:
        return "".join(f"event: {event['type']}\ndata: {encode(event)}\n\n" for event in events)

    @abstractmethod
    def opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def extended(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def closed(self, block: Block, is_last: bool) -> list[Json]: ...

    @abstractmethod
    def final(self) -> Json:
        """The whole answer, once every block is closed."""

    @abstractmethod
    def last_events(self) -> list[Json]: ...

    def _added(self, reasoning: str, text: str, calls: list[ToolCall]) -> Iterator[Json]:
        if reasoning:
            yield from self._add("reasoning", reasoning)
        if text:
            yield from self._add("text", text)
        for call in calls:
            yield from self._add("call", call["function"]["arguments"], call)

    def _add(self, kind: Kind, text: str, call: ToolCall | None = None) -> Iterator[Json]:
        if call or not self.blocks or self.blocks[-1].kind != kind:
            if self.blocks:
                yield from self.closed(self.blocks[-1], is_last=False)
            self.blocks.append(Block(len(self.blocks), kind, call))
            yield from self.opened(self.blocks[-1])
        self.blocks[-1].parts.append(text)
        yield from self.extended(self.blocks[-1], text)

    def _ended(self) -> Iterator[Json]:
        # Clients take an answer that has ended without a text or a call for one that is still to come.
        has_only_reasoned = all(block.kind == "reasoning" for block in self.blocks)
        if not self.blocks or (has_only_reasoned and self.result.finish_reason != "length"):
            yield from self._add("text", "")
        yield from self.closed(self.blocks[-1], is_last=True)
