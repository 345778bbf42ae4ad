"""Cuts a document into pieces, so that one of any size is tokenised in bounded memory."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

PIECE_CHARACTERS = 1 << 15
_BLANK_LINES = re.compile(r"\A\s*\n")
_LAST_WORD = re.compile(r".*\w(?= \w)|.*\w(?=\W)", re.DOTALL)  # before a space if there is one


class Text(NamedTuple):
    """A document, or a piece of a long one."""

    text: str
    opens: bool = True
    closes: bool = True


def pieces(blocks: Iterable[str]) -> Iterator[Text]:
    """One document, cut between words, where tokenizers cut anyway. Blank lines around it are left out."""
    text = ""
    opens = True
    for block in blocks:
        if len(text) >= PIECE_CHARACTERS // 2:
            last_word = _LAST_WORD.match(text, len(text) // 2)
            cut = last_word.end() if last_word else len(text)
            yield Text(text[:cut], opens, closes=False)
            text = text[cut:]
            opens = False
        text += block
        if opens:
            text = _BLANK_LINES.sub("", text)
    last_line_end = text.find("\n", len(text.rstrip()))
    if last_line_end >= 0:
        text = text[: last_line_end + 1]
    if opens and text.isspace():
        text = ""
    yield Text(text, opens)


def pieces_of(text: str) -> Iterator[Text]:
    return pieces(text[start : start + PIECE_CHARACTERS] for start in range(0, len(text), PIECE_CHARACTERS))
