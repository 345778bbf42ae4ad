"""What a GGUF file says before its weights: metadata, and the place and type of each tensor.

The library's own reader maps the file, which rules out one that is still on the hub, and it takes many seconds over a
large vocabulary.
"""

import math
import os
import struct
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, BinaryIO, NamedTuple

lazy import gguf
lazy import numpy as np

from looplm.util.errors import LooplmError

MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}  # by value type
_STRING = 8
_ARRAY = 9
_MOST_AXES = 4
_TRUNCATED = "it is truncated"


class Part(NamedTuple):
    """A file, or one of those that a model is split into."""

    name: str
    open: Callable[[], AbstractContextManager[BinaryIO]]  # whatever its block raises becomes one line, with the name


class StoredTensor(NamedTuple):
    part: Part
    offset: int
    kind: str  # such as Q4_K
    shape: tuple[int, ...]  # in PyTorch's order

    @property
    def row_bytes(self) -> int:
        weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.kind]]
        return self.shape[-1] // weights * size

    @property
    def size(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes

    def read_into(self, target: np.ndarray) -> None:
        with self.part.open() as file:
            file.seek(self.offset)
            if file.readinto(target.data) != self.size:  # type: ignore[attr-defined]
                raise ValueError(_TRUNCATED)


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


def read_header(parts: Sequence[Part]) -> Header:
    """The first part has the metadata, and each has some of the tensors."""
    headers = list(map(_read_part, parts))
    metadata = headers[0].metadata
    tensors = {name: tensor for header in headers for name, tensor in header.tensors.items()}
    count = metadata.get("split.count") or 1
    if count != len(parts):
        naming = "NAME-00001-of-00002.gguf"
        raise LooplmError(f"{parts[0].name} is one of {count} parts, which must keep their names, as in {naming}")
    numbers = [header.metadata.get("split.no", 0) for header in headers]
    if numbers != list(range(count)) or metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise LooplmError(f"{parts[0].name}: its {count} parts are not those of one model")
    return Header(metadata, tensors)


def _read_part(part: Part) -> Header:
    with part.open() as file:
        cursor = _Cursor(file)
        if file.read(len(MAGIC)) != MAGIC:
            raise ValueError("it is not a GGUF file")
        version = cursor.number("I")
        if version not in _VERSIONS:
            raise ValueError(f"its version is {version}, not 2 or 3" if version & 0xFFFF else "it is big-endian")
        tensor_count = cursor.count()
        metadata = {cursor.text(): cursor.value(cursor.number("I")) for _ in range(cursor.count())}
        tensors = dict(_tensor(cursor, part) for _ in range(tensor_count))
        alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or len(tensors) != tensor_count:
            raise ValueError("its list of tensors is damaged")
        start = file.tell() + -file.tell() % alignment
        tensors = {name: tensor._replace(offset=start + tensor.offset) for name, tensor in tensors.items()}
        if any(tensor.offset + tensor.size > cursor.file_size for tensor in tensors.values()):
            raise ValueError(_TRUNCATED)
    return Header(metadata, tensors)


def _tensor(cursor: _Cursor, part: Part) -> tuple[str, StoredTensor]:
    name = cursor.text()
    axes = cursor.number("I")
    if not 1 <= axes <= _MOST_AXES:
        raise ValueError("its list of tensors is damaged")
    shape = tuple(reversed(cursor.numbers("Q", axes)))
    code = cursor.number("I")
    kind = gguf.GGMLQuantizationType(code) if code in gguf.GGMLQuantizationType else None
    if kind is None or not _is_readable(kind):
        named = f"number {code}" if kind is None else kind.name
        raise ValueError(f"tensor {name!r:.80} has the type {named}, which looplm does not know")
    if shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
        raise ValueError(f"the rows of tensor {name!r:.80} are not whole blocks of {kind.name}")
    return name, StoredTensor(part, cursor.number("Q"), kind.name, shape)


def _is_readable(kind: gguf.GGMLQuantizationType) -> bool:
    return kind.name in ("F32", "F16") or hasattr(gguf.quants, kind.name)


class _Cursor:
    """No length is believed that the file has no room for."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.file_size = file.seek(0, os.SEEK_END)
        file.seek(0)

    def _bytes(self, size: int) -> bytes:
        data = self._file.read(size) if size <= self.file_size else b""
        if len(data) != size:
            raise ValueError(_TRUNCATED)
        return data

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self._bytes(count * struct.calcsize(code)))

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def count(self) -> int:
        count = int.from_bytes(self._bytes(8), "little")
        if count > self.file_size:
            raise ValueError(_TRUNCATED)
        return count

    def text(self) -> str:
        return self._bytes(self.count()).decode(errors="replace")

    def value(self, value_type: int) -> Any:
        if value_type == _STRING:
            return self.text()
        if value_type in _NUMBERS:
            number = self.number(_NUMBERS[value_type])
            # The shortest decimal that gives this float32, which is what its writer had: 1e-05, not 9.99999975e-06.
            return float(str(np.float32(number))) if _NUMBERS[value_type] == "f" else number
        item_type = self.number("I") if value_type == _ARRAY else value_type
        if item_type == _STRING:
            return [self.text() for _ in range(self.count())]
        if item_type in _NUMBERS:
            return list(self.numbers(_NUMBERS[item_type], self.count()))
        raise ValueError(f"its metadata has a value of the unknown type {item_type}")
