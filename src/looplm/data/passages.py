"""Finds the passages that two texts share, and reads a text without them.

One text is hashed in blocks of `_BLOCK` tokens, and the other at every offset, so any shared passage of two blocks'
length is found, at little cost in the longer text. Documents shorter than that are compared whole.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from looplm.data.shuffle import keyed

type Span = tuple[int, int]

_BLOCK = 64  # tokens. Texts that share nothing else have shorter phrases in common
SHORT_DOCUMENT = 2 * _BLOCK
_HASHED_TOGETHER = 1 << 20  # offsets
_SCANNED_TOGETHER = 256 * _BLOCK
_WEIGHTS = np.array([keyed(str(place)) | 1 for place in range(_BLOCK)], np.uint64)


class Stretch(NamedTuple):
    """A part of a source's text."""

    tokens: np.ndarray  # all of that text
    start: int
    end: int


class Excerpt:
    """A stretch with some spans cut out. It copies no tokens."""

    def __init__(self, stretch: Stretch, cuts: list[Span]) -> None:
        self.stretch = stretch
        self.cuts = cuts
        starts = []
        lengths = []
        start = stretch.start
        for first, last in [*sorted(cuts), (stretch.end, stretch.end)]:
            first = min(first, stretch.end)
            if first > start:
                starts.append(start)
                lengths.append(first - start)
            start = max(start, last)
        self._offsets = np.cumsum([0, *lengths])  # of each kept span, in the excerpt
        self._shifts = np.array(starts, np.int64) - self._offsets[:-1]

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def take(self, positions: np.ndarray) -> np.ndarray:
        spans = np.searchsorted(self._offsets, positions, side="right") - 1
        return self.stretch.tokens[positions + self._shifts[spans]]


def shared_passages(held: Stretch, trained: Stretch, opening_id: int) -> tuple[list[Span], list[Span]]:
    """Where they are in `held`, and where in `trained`, which may be far longer."""
    in_held, in_trained = _shared_documents(held, trained, opening_id)
    for start in range(held.start, held.end - _BLOCK + 1, _HASHED_TOGETHER):
        tokens = held.tokens[start : min(start + _HASHED_TOGETHER + _BLOCK - 1, held.end)]
        hashes = np.correlate(tokens.astype(np.uint64), _WEIGHTS)  # [offset]
        ordered = np.sort(hashes)
        matched = np.zeros(len(ordered), np.bool_)
        for first, blocks in _block_hashes(trained):
            places = np.searchsorted(ordered, blocks).clip(max=len(ordered) - 1)
            found = ordered[places] == blocks
            matched[places[found]] = True
            in_trained += _around(first + _BLOCK * np.flatnonzero(found))
        in_held += _around(start + np.flatnonzero(np.isin(hashes, ordered[matched])))
    return in_held, in_trained


def _block_hashes(stretch: Stretch) -> Iterator[tuple[int, np.ndarray]]:
    for first in range(stretch.start, stretch.end, _SCANNED_TOGETHER):
        count = min(_SCANNED_TOGETHER, stretch.end - first) // _BLOCK
        blocks = stretch.tokens[first : first + count * _BLOCK].reshape(count, _BLOCK)
        yield first, blocks.astype(np.uint64) @ _WEIGHTS


def _around(blocks: np.ndarray) -> list[Span]:
    """Spans that cover the blocks at these ascending offsets. A passage may reach a block further on either side."""
    if not len(blocks):
        return []
    groups = np.split(blocks, 1 + np.flatnonzero(np.diff(blocks) > 3 * _BLOCK))
    return [(int(group[0]) - _BLOCK, int(group[-1]) + 2 * _BLOCK) for group in groups]


def _shared_documents(held: Stretch, trained: Stretch, opening_id: int) -> tuple[list[Span], list[Span]]:
    unmatched: dict[bytes, list[Span]] = {}
    widened = held._replace(start=max(0, held.start - SHORT_DOCUMENT))  # it may begin inside a document
    for start, end in _short_documents(widened, opening_id):
        if end > held.start:
            unmatched.setdefault(held.tokens[start:end].tobytes(), []).append((start, end))
    in_held: list[Span] = []
    in_trained: list[Span] = []
    if not unmatched:
        return in_held, in_trained
    for start, end in _short_documents(trained, opening_id):
        copies = unmatched.get(trained.tokens[start:end].tobytes())
        if copies is not None:
            in_trained.append((start, end))
            in_held += copies
            copies.clear()
    return in_held, in_trained


def _short_documents(stretch: Stretch, opening_id: int) -> Iterator[Span]:
    start = None
    for end in _boundaries(stretch, opening_id):
        if start is not None and end - start < SHORT_DOCUMENT:
            yield start, end
        start = end


def _boundaries(stretch: Stretch, opening_id: int) -> Iterator[int]:
    for first in range(stretch.start, stretch.end, _SCANNED_TOGETHER):
        tokens = stretch.tokens[first : min(first + _SCANNED_TOGETHER, stretch.end)]
        yield from (first + np.flatnonzero(tokens == opening_id)).tolist()
    yield stretch.end
