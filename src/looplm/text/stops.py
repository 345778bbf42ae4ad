"""Cuts streamed text at a stop string."""

from collections.abc import Mapping, Sequence

from looplm.util.errors import LooplmError

_SURROGATES = range(0xD800, 0xE000)  # decoded text never holds one


class StopFilter:
    def __init__(self, stop: Sequence[str], hidden: Mapping[int, str]) -> None:
        """`hidden` has the tokens that the strings spell, but that add nothing to the text.

        Each gets a character as its stand-in, which the caller pushes for it, and which never comes out.
        """
        if not all(isinstance(string, str) and string for string in stop):
            raise LooplmError("every stop string must be a non-empty string")
        longest_first = sorted(hidden, key=lambda token_id: -len(hidden[token_id]))
        self.stand_ins = dict(zip(longest_first, map(chr, _SURROGATES), strict=False))
        self._stop = {string: string for string in stop}  # as it may appear -> as it was given
        for given in stop:
            string = given
            for token_id, stand_in in self.stand_ins.items():
                string = string.replace(hidden[token_id], stand_in)
            self._stop[string] = given
        self._unseen = dict.fromkeys(map(ord, self.stand_ins.values()))
        self._initials = {string[0] for string in self._stop}
        self._held = ""
        self.found: str | None = None

    def push(self, text: str) -> str:
        """Returns the text that is now known to lie before any stop string."""
        text = self._held + text
        starts = [(text.index(string), given) for string, given in self._stop.items() if string in text]
        end, self.found = min(starts) if starts else (self._first_doubt(text), None)
        self._held = "" if starts else text[end:]
        return text[:end].translate(self._unseen)

    def flush(self) -> str:
        held = self._held
        self._held = ""
        return held.translate(self._unseen)

    def _first_doubt(self, text: str) -> int:
        """Where the text's end may be the start of a stop string."""
        for start, char in enumerate(text):
            if char not in self._initials:
                continue
            ending = text[start:]
            if any(string.startswith(ending) for string in self._stop):
                return start
        return len(text)
