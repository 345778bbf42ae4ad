"""What has been said, and how much of it the model's context holds."""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from looplm.util.errors import ContextFullError
lazy from looplm.llm import LLM

type Message = dict[str, Any]

_MOST_ROOM = 4096  # tokens kept free for an answer whose length is not set
_DROPPED_SHARE = 4  # a drop makes the model read the whole chat again, so it takes at least one turn in so many


class Turn(NamedTuple):
    question: str
    answer: Message


@dataclass(frozen=True)
class Conversation:
    system: str = ""
    turns: list[Turn] = field(default_factory=list)
    dropped: int = 0  # how many of the oldest turns the model no longer sees

    def messages(self, skipped_turns: int = 0) -> list[Message]:
        messages = [{"role": "system", "content": self.system}] if self.system else []
        for turn in self.turns[skipped_turns:]:
            messages += [{"role": "user", "content": turn.question}, turn.answer]
        return messages

    def asking(self, question: str, skipped_turns: int = 0) -> list[Message]:
        return [*self.messages(skipped_turns), {"role": "user", "content": question}]

    def turns_to_drop(self, question: str, llm: LLM, options: dict[str, Any]) -> int:
        """What `dropped` must become, to leave room for the answer. All of them, if nothing does."""
        context = llm.spec.context
        room = options.get("max_tokens") or min(_MOST_ROOM, context // 4)
        one_token: dict[str, Any] = options | {"max_tokens": 1}

        def fits(skipped_turns: int) -> bool:
            try:
                prepared = llm.prepare(self.asking(question, skipped_turns), **one_token)
            except ContextFullError:
                return False
            return prepared.result.prompt_tokens + room <= context

        if fits(self.dropped):
            return self.dropped
        count = len(self.turns)
        fewest = self.dropped + (count - self.dropped) // _DROPPED_SHARE
        return bisect_left(range(count), True, lo=fewest, key=fits)
