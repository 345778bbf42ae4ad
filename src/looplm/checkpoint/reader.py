"""Replaced by `opening.open_source`."""

from typing import Any

from looplm.checkpoint.companions import COMPANION_FILES as COMPANION_FILES
from looplm.checkpoint.opening import open_source


class Checkpoint:
    def __init__(self, model: Any, **options: Any) -> None:
        source: Any = open_source(model, **options)
        self.spec, self.dtype, self.folder, self.read = source.spec, source.dtype, source.folder, source.read
        self.companions, self.fingerprint = lambda: dict(source.companions), lambda: source.fingerprint
