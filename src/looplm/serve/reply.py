"""What a protocol gives `Answer`: the work for the engine, and how to write what comes of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from looplm.llm.results import Chunk, Transcript
from looplm.serve.errors import ApiError

type Encode = Callable[[Any], str]


class News(NamedTuple):
    choice: int
    chunk: Chunk
    ended: bool


class Reply(ABC):
    """Either `whole` is called once the work is done, or the other methods give a stream's text in turn."""

    def __init__(self, transcripts: list[Transcript]) -> None:
        self.transcripts = transcripts

    @abstractmethod
    def whole(self) -> str: ...

    @abstractmethod
    def opening(self) -> str: ...

    @abstractmethod
    def events(self, batch: list[News], encode: Encode) -> str: ...

    @abstractmethod
    def closing(self) -> str: ...

    @abstractmethod
    def failure(self, error: ApiError) -> str:
        """In the place of `closing`."""

    @abstractmethod
    def keep_alive(self) -> str:
        """For a stream that has had nothing to say for a while."""

    def has_much_to_say(self, batch: list[News]) -> bool:
        """Whether these events are too much work for the event loop, which other streams need."""
        return False


def count_logprobs(transcript: Transcript) -> int:
    """The most that its result can come to hold."""
    request = transcript.sequence.request
    count = 0
    if request.logprobs is not None:
        count += request.max_tokens * (1 + request.logprobs)
    if request.prompt_logprobs is not None:
        count += len(request.prompt) * (1 + request.prompt_logprobs)
    return count
