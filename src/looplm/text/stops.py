"""Cuts streamed text at a stop string."""

from collections.abc import Sequence

from looplm.util.errors import LooplmError


class StopFilter:
    def __init__(self, stop: Sequence[str]) -> None:
        self._stop = (stop,) if isinstance(stop, str) else tuple(stop)
        if not all(isinstance(string, str) and string for string in self._stop):
            raise LooplmError("every stop string must be a non-empty string")
        self._initials = {string[0] for string in self._stop}
        self._held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        """Returns the text that is now known to lie before any stop string."""
        if not self._stop:
            return text
        text, self._held = self._held + text, ""
        if starts := [text.index(string) for string in self._stop if string in text]:
            self.stopped = True
            return text[: min(starts)]
        for start, char in enumerate(text):
            if char in self._initials and any(string.startswith(text[start:]) for string in self._stop):
                self._held = text[start:]
                return text[:start]
        return text

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
