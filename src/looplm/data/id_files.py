"""Files that hold nothing but token ids: NumPy's, and the `.bin` of nanoGPT, llm.c and Megatron.

Complaints are ValueErrors, to which the caller adds the file's name.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from looplm.data.ids import Ids

ID_TYPES = ("uint16", "uint32", "int32", "int64")

_PIECE = 1 << 13  # ids
_NUMPY_MAGIC = b"\x93NUMPY"
_LLMC_TYPES = {20240520: "uint16", 20240801: "uint32"}  # by the first number of the header
_LLMC_HEADER = 1024  # bytes
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_TYPES = {1: "uint8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_MEGATRON_TYPE_AT = 17  # in the index: after the magic, and a version of 8 bytes
_FEWEST_TO_JUDGE = 16  # ids
_LARGEST_UPPER_HALF = 3  # of an id below 262,144


def read_id_file(path: Path, dtype: str | None) -> Iterator[Ids]:
    """Each row of a table is a document. A flat file has its own tokens between documents."""
    if path.suffix.lower() == ".gz":
        raise ValueError("ids are mapped from the disk, so unpack it first")
    with path.open("rb") as file:
        start = file.read(_LLMC_HEADER)
    array = np.load(path, mmap_mode="r") if start.startswith(_NUMPY_MAGIC) else _flat(path, start, dtype)
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2):
        raise ValueError(f"ids are whole numbers in one or two dimensions, not {array.dtype} of shape {array.shape}")
    for number, row in enumerate(np.atleast_2d(array), 1):
        place = f"{path}, row {number}" if array.ndim == 2 else str(path)
        for first in range(0, len(row), _PIECE):
            ids = np.array(row[first : first + _PIECE], np.int64)
            yield Ids(place, ids, opens=not first, closes=first + _PIECE >= len(row))


def _flat(path: Path, start: bytes, dtype: str | None) -> np.ndarray:
    size = path.stat().st_size
    llmc_type = _LLMC_TYPES.get(int.from_bytes(start[:4], "little"))
    offset = _LLMC_HEADER if llmc_type else 0
    stated = llmc_type or _megatron_type(path)
    kind = np.dtype(stated or dtype or ID_TYPES[0])
    count, rest = divmod(size - offset, kind.itemsize)
    if rest or (llmc_type and count != int.from_bytes(start[8:12], "little")):
        raise ValueError(f"its {size:,} bytes are not all of a file of {kind} ids; it may have been cut short")
    ids = np.memmap(path, kind, "r", offset) if count else np.empty(0, kind)
    wider = None if stated else _wider_type(ids[:_PIECE])
    if wider == "int64" or (wider and not dtype):  # a tiny vocabulary may look like uint32, so there the user decides
        raise ValueError(f"its ids seem to be wider than {kind}; say which they are, as in {path.name}:dtype={wider}")
    return ids


def _wider_type(ids: np.ndarray) -> str | None:
    """Ids that are read in too narrow a type have their upper parts, which are next to nothing, between them."""
    if len(ids) < _FEWEST_TO_JUDGE or ids.itemsize == np.dtype("int64").itemsize:
        return None
    quarters = ids[: len(ids) // 4 * 4].view("uint16").reshape(-1, 4)  # of what would be an int64
    if not quarters[:, 2:].any():
        return "int64"
    is_short = ids.itemsize == quarters.itemsize
    return "uint32" if is_short and quarters[:, 1::2].max() <= _LARGEST_UPPER_HALF else None


def _megatron_type(path: Path) -> str | None:
    index = path.with_suffix(".idx")
    if not index.is_file():
        return None
    with index.open("rb") as file:
        header = file.read(_MEGATRON_TYPE_AT + 1)
    return _MEGATRON_TYPES.get(header[-1]) if header.startswith(_MEGATRON_MAGIC) else None
