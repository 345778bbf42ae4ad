"""Tells a model's reasoning from its answer, and drops the think tags with the newlines that pad them."""

from enum import Enum, auto

from looplm.text.tags import THINK_END, THINK_START


class Phase(Enum):
    UNDECIDED = auto()  # only white space has come, so the model may yet open its reasoning
    REASONING = auto()
    ANSWER = auto()


class ReasoningSplitter:
    """Its methods return (answer, reasoning).

    Where tags are tokens, the caller reports them with `tag`. Where they are `spelled`, they are found in the text:
    the first only before any answer, and the second only in reasoning, so an answer can still speak of them.
    """

    def __init__(self, phase: Phase, after_tag: bool, spelled: bool) -> None:
        self.phase = phase
        self._after_tag = after_tag
        self._spelled = spelled
        self._held = ""  # may be padding before a tag, or the start of a spelled one

    @property
    def is_idle(self) -> bool:
        """Whether text would pass through unchanged."""
        return self.phase is Phase.ANSWER and not self._after_tag

    def push(self, text: str) -> tuple[str, str]:
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        if self.phase is Phase.ANSWER:
            return text, ""
        text = self._held + text
        self._held = ""
        return self._reason(text) if self.phase is Phase.REASONING else self._decide(text)

    def tag(self, tag: str) -> None:
        self.phase = Phase.REASONING if tag == THINK_START else Phase.ANSWER
        self._after_tag = True
        self._held = ""

    def flush(self) -> tuple[str, str]:
        held = self._held
        self._held = ""
        return ("", held) if self.phase is Phase.REASONING else (held, "")

    def _decide(self, text: str) -> tuple[str, str]:
        body = text.lstrip(" \n") if self._spelled else text.lstrip("\n")
        if self._spelled and body.startswith(THINK_START):
            self.tag(THINK_START)
            return self.push(body.removeprefix(THINK_START))
        if not body or (self._spelled and THINK_START.startswith(body)):
            self._held = text
            return "", ""
        self.phase = Phase.ANSWER
        return text, ""

    def _reason(self, text: str) -> tuple[str, str]:
        end = len(text)
        if self._spelled:
            reasoning, found, answer = text.partition(THINK_END)
            if found:
                self.tag(THINK_END)
                return self.push(answer)[0], reasoning.rstrip("\n")
            last = text.rfind("<")
            if last >= 0 and THINK_END.startswith(text[last:]):
                end = last
        reasoning = text[:end].rstrip("\n")
        self._held = text[len(reasoning) :]
        return "", reasoning
