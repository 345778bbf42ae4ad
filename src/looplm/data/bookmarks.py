"""Where the latest blocks of each stream begin, so that a resumed run need not read it again from its start.

They only save time: with none, reading arrives at the same rows.
"""

import json
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from looplm.data.stream_reader import Cursor
from looplm.util.atomic import replacing
from looplm.util.files import read_json, reading

FORMAT_VERSION = 1
_MOST_KEPT = 256  # of each stream


class Bookmark(NamedTuple):
    row: int = 0  # the block's first
    cursor: Cursor = Cursor()
    fingerprint: str | None = None  # of the block's tokens, once it has been read


class Bookmarks:
    def __init__(self, path: Path | None = None) -> None:
        """Those that were saved at `path`, if any were."""
        self._marks: dict[str, list[Bookmark]] = {}
        if path and path.exists():
            stored = read_json(path)
            with reading(path):
                if stored.get("format_version") != FORMAT_VERSION:
                    raise ValueError(f"this looplm reads only format {FORMAT_VERSION}; upgrade")
                self._marks = TypeAdapter(dict[str, list[Bookmark]]).validate_python(stored.get("streams"))

    def save(self, path: Path) -> None:
        if self._marks:
            with replacing(path) as file:
                file.write_text(json.dumps({"format_version": FORMAT_VERSION, "streams": self._marks}), "utf-8")

    def before(self, stream: str, row: int) -> Bookmark:
        """The last block that is known to begin at `row` or earlier."""
        return max((mark for mark in self._marks.get(stream, []) if mark.row <= row), default=Bookmark())

    def agrees(self, stream: str, mark: Bookmark) -> bool:
        """Whether a block is what it was when it was last read."""
        return all(known == mark for known in self._marks.get(stream, []) if known.cursor == mark.cursor)

    def add(self, stream: str, mark: Bookmark) -> None:
        self._marks[stream] = sorted({*self._marks.get(stream, []), mark})[-_MOST_KEPT:]
