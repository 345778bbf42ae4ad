"""Files in memory, for readers that take a folder. A temporary one would fail where the disk is full."""

import io
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self


class MemoryPath(Path):
    """With no `segments` it is the folder. It has only what our readers use: `exists`, `glob` and reading."""

    def __init__(self, files: Mapping[str, bytes], *segments: str | os.PathLike[str]) -> None:
        """The names in `files` have forward slashes."""
        super().__init__(*segments)
        self._files = files

    def with_segments(self, *segments: str | os.PathLike[str]) -> Self:
        return type(self)(self._files, *segments)

    def exists(self, **_: Any) -> bool:
        return self.as_posix() in self._files

    def glob(self, pattern: Any, **_: Any) -> Iterator[Self]:
        return (path for path in map(self.with_segments, self._files) if path.full_match(str(self / pattern)))

    def open(self, mode: str = "r", *_: Any, encoding: str | None = None, **__: Any) -> Any:
        content = io.BytesIO(self._files[self.as_posix()])
        return content if "b" in mode else io.TextIOWrapper(content, encoding)

    def read_bytes(self) -> bytes:
        return self._files[self.as_posix()]
