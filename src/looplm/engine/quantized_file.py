"""Matrices for weights that a file has already quantised.

A type that the CPU has a kernel for keeps its values. Any other is rounded again, to int8: each has fewer bits, so that
adds little to the file's own error.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, cast

import numpy as np
from torch import Tensor

from looplm.ops.cpu.formats import FORMATS, Kind
from looplm.ops.cpu.gguf_blocks import BlockTable, StackedMatrix, fill_from_blocks
from looplm.ops.cpu.microscaled import fill_from_codes
from looplm.ops.cpu.packing import PackedMatrix
from looplm.ops.cpu.pool import Pool

_FLOATS = {"F32": 32, "F16": 32, "BF16": 16}  # the bits that hold each exactly


class StoredRows(Protocol):
    """A stored tensor that is one of our parameters, or the next rows of one."""

    @property
    def kind(self) -> str:
        """One of `FORMATS`, or else as GGUF names its types."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def values(self) -> Tensor: ...


class _GgufRows(Protocol):
    def blocks(self) -> np.ndarray:
        """Its bytes: [row, byte]."""


class _MicroscaledRows(Protocol):
    def experts(self) -> Iterable[tuple[Tensor, Tensor, float]]: ...


type Pieces = Callable[[str], Sequence[StoredRows]]  # of a parameter, by its name


def pieces_of(read: Callable[[str], Tensor]) -> Pieces | None:
    """They belong to the file's own `read`, so whatever wraps that to change the weights leaves them behind."""
    return getattr(read, "pieces", None)


def stacked_matrix(pieces: Sequence[StoredRows], most_bits: int) -> StackedMatrix | PackedMatrix:
    parts = [PackedMatrix(piece.shape, _kind(piece.kind, most_bits)) for piece in pieces]
    return parts[0] if len(parts[0].shape) == 3 else StackedMatrix(parts)  # all experts are in one piece


def _kind(stored: str, most_bits: int) -> Kind:
    kind = stored if stored in FORMATS else _FLOATS.get(stored, 8)
    return kind if FORMATS[kind].bits <= most_bits else most_bits


def fill_pieces(
    matrix: StackedMatrix | PackedMatrix, pieces: Sequence[StoredRows], pool: Pool, moments: Tensor | None
) -> None:
    for part, piece in zip(matrix.parts if isinstance(matrix, StackedMatrix) else [matrix], pieces, strict=True):
        if part.kind != piece.kind:
            part.fill(piece.values(), pool, moments)
        elif FORMATS[part.kind].is_gguf:
            fill_from_blocks(part, cast(_GgufRows, piece).blocks(), pool)
        else:
            fill_from_codes(part, cast(_MicroscaledRows, piece).experts(), pool)


def kept_table(pieces: Sequence[StoredRows]) -> BlockTable | None:
    """An embedding that can be looked up as it is stored."""
    first = pieces[0]
    if len(first.shape) != 2 or first.kind not in FORMATS:
        return None
    return BlockTable(first.kind, first.shape, cast(_GgufRows, first).blocks())
