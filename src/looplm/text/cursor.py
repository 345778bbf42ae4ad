"""Reads forward through a text whose end may not have come yet."""

import re
from functools import lru_cache

from looplm.util.jsons import MAX_NESTING

TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
ANY_ID = "anyCallId"  # in a literal, stands for whatever id the model gives its call

_WORD = re.compile(rf"{TAG}|\w+|\S")
_SPACE = re.compile(r"\s*")
_ID = re.compile(r"\s*([\w.:-]*)")
_STRUCTURE = re.compile(r""""(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+'|[][{}(),<"']""", re.DOTALL)


class Incomplete(Exception):
    """The text ends before the question is settled."""


@lru_cache(maxsize=256)
def words(literal: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(literal))


class Cursor:
    """A method raises ValueError where the text is not as expected. With `final`, no more text will come."""

    def __init__(self, text: str, final: bool) -> None:
        self._text = text
        self._final = final
        self.position = 0

    def accept(self, literal: str) -> bool:
        """Moves past `literal` if it comes next, white space aside."""
        start = self.position
        if all(map(self._accept_word, words(literal))):
            return True
        self.position = start
        return False

    def expect(self, literal: str) -> None:
        if not self.accept(literal):
            raise ValueError(f"expected {literal!r}")

    def sees(self, literal: str) -> bool:
        start = self.position
        found = self.accept(literal)
        self.position = start
        return found

    def peek(self, pattern: re.Pattern[str]) -> str:
        """The first group of a pattern that always matches."""
        return self._match(pattern)[1]

    def take(self, pattern: re.Pattern[str]) -> str:
        """The same, which must not be empty, and moves past it."""
        found = self._match(pattern)
        if not found[1]:
            raise ValueError("expected a name")
        self.position = found.end()
        return found[1]

    def take_until(self, end: re.Pattern[str]) -> str:
        found = end.search(self._text, self.position)
        if not found:
            self._wait_for_more()
            raise ValueError("a value is not closed")
        text = self._text[self.position : found.start()]
        self.position = found.end()
        return text

    def take_value(self) -> str:
        """The text of one value of JSON or Python: up to its closing bracket, or to the comma or bracket after it."""
        depth = 0
        for found in _STRUCTURE.finditer(self._text, self.position):
            match found[0]:
                case '"' | "'":  # opens a string that is not closed
                    break
                case "," | ")" | "]" | "}" if depth == 0:
                    return self._take_to(found.start())
                case ")" | "]" | "}" if depth == 1:
                    return self._take_to(found.end())
                case ")" | "]" | "}":
                    depth -= 1
                case "(" | "[" | "{" if depth < MAX_NESTING:
                    depth += 1
                case "(" | "[" | "{" | "<":
                    raise ValueError("not a value")
        self._wait_for_more()
        raise ValueError("a value is not closed")

    def skip_newline(self) -> None:
        if self._text.startswith("\n", self.position):
            self.position += 1

    def is_at_end(self) -> bool:
        """Whether only white space is left of the whole text."""
        return self._final and not self._text[self.position :].strip()

    def _accept_word(self, word: str) -> bool:
        if word == ANY_ID:
            self.position = self._match(_ID).end()
            return True
        start = self._match(_SPACE).end()
        seen = self._text[start : start + len(word)]
        if seen == word:
            self.position = start + len(word)
            return True
        if word.startswith(seen):
            self._wait_for_more()
        return False

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        found = pattern.match(self._text, self.position)
        assert found
        if found.end() == len(self._text):
            self._wait_for_more()
        return found

    def _take_to(self, end: int) -> str:
        text = self._text[self.position : end]
        self.position = end
        return text

    def _wait_for_more(self) -> None:
        if not self._final:
            raise Incomplete
