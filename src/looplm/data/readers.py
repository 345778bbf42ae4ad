"""Reads each file format as records, a little at a time."""

import csv
import gzip
import json
import re
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import IO, Any, NamedTuple

from looplm.data.records import EXPECTED_FIELDS, PIECE_CHARACTERS, Record, check_text, interpret, layout, pieces
from looplm.util.errors import LooplmError
from looplm.util.files import reading

MAX_RECORD_CHARACTERS = 1 << 24
_SPACE = re.compile(r"[ \t\n\r\ufeff]*")  # files that were joined may have a BOM inside


class Schema(NamedTuple):
    """What the rows of a file are read as."""

    interpret: Callable[[Any, str], Iterator[Any]]  # a row and its place
    layout: Callable[[Iterable[str]], tuple[str, ...] | None]  # the columns that it uses, if these will do
    expected: str  # the same in words


RECORDS = Schema(interpret, layout, EXPECTED_FIELDS)


def read_file(path: Path, schema: Schema = RECORDS) -> Iterator[Any]:
    """A file that was named outright is text unless its extension says otherwise."""
    reader = READERS.get(extension(path), _text)
    with reading(path):
        try:
            yield from reader(path, schema)
            return
        except LooplmError as error:  # which names its place already
            bad_record = error
    raise bad_record


def extension(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def optional(module: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        raise LooplmError(f"this data needs {module.partition('.')[0]}: pip install 'looplm[data]'") from None


def _open(path: Path, mode: str = "rt") -> IO[Any]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, mode, **({"encoding": "utf-8-sig", "errors": "surrogateescape"} if mode == "rt" else {}))


def _text(path: Path, _: Schema) -> Iterator[Record]:
    def blocks() -> Iterator[str]:
        line = 1
        with _open(path) as file:
            while block := file.read(PIECE_CHARACTERS):
                check_text(block, path, line)
                line += block.count("\n")
                yield block

    return pieces(blocks())


class _JsonReader:
    """Values one after another, in a buffer that holds little more than the current one."""

    def __init__(self, path: Path, file: IO[str]) -> None:
        self._path, self._file, self._decoder = path, file, json.JSONDecoder()
        self._buffer, self._at, self._line = "", 0, 1

    @property
    def place(self) -> str:
        return f"{self._path}, line {self._line}"

    def _advance(self, to: int) -> None:
        self._line, self._at = self._line + self._buffer.count("\n", self._at, to), to

    def _read_more(self) -> bool:
        block = self._file.read(max(1 << 16, len(self._buffer) - self._at))
        check_text(block, self._path, self._line + self._buffer.count("\n", self._at))
        if block:
            self._buffer, self._at = self._buffer[self._at :] + block, 0
        return bool(block)

    def peek(self) -> str:
        """The next character that is not space, or nothing at the end."""
        while True:
            self._advance(_SPACE.match(self._buffer, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def records(self, schema: Schema) -> Iterator[Record]:
        """Those in the next value."""
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
                break
            except (ValueError, RecursionError) as error:
                cause = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else "too deep or long"
                if len(self._buffer) - self._at > MAX_RECORD_CHARACTERS:
                    cause += f", or the record is over {MAX_RECORD_CHARACTERS} characters"
                elif self._read_more():  # the buffer may have ended inside the value
                    continue
                raise LooplmError(f"{self.place}: the record is not valid JSON: {cause}") from None
        yield from schema.interpret(value, self.place)
        self._advance(end)


def _json(path: Path, schema: Schema) -> Iterator[Record]:
    """JSON Lines or an array, whichever the file holds."""
    with _open(path) as file:
        reader = _JsonReader(path, file)
        while reader.peek():
            if not reader.take("["):
                yield from reader.records(schema)
                continue
            while not reader.take("]"):
                yield from reader.records(schema)
                if not reader.take(",") and reader.peek() != "]":
                    raise LooplmError(f"{reader.place}: expected a comma, or the ] that ends the array")


def _lines(path: Path) -> Iterator[str]:
    with _open(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS), ""), 1):
            if len(line) == MAX_RECORD_CHARACTERS:
                raise LooplmError(f"{path}, line {number}: the record is over {MAX_RECORD_CHARACTERS} characters")
            check_text(line, path, number)
            yield line


def _table(path: Path, schema: Schema) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    lines = _lines(path)
    top, header = next(((number, line) for number, line in enumerate(lines, 1) if line.strip(',;" \t\n')), (0, ""))
    if not header:
        return
    separators = [
        each for each in ("\t,;|" if extension(path) == ".tsv" else ",;\t|") if schema.layout(_cells(header, each))
    ]
    if not separators:
        raise LooplmError(
            f"{path}, line {top}: the first row must name the columns ({schema.expected}), not {header.strip()!r:.80}"
        )
    spaced = f"{separators[0]} " in header  # elsewhere a leading space may be meant, as in a completion
    rows = csv.reader(chain([header], lines), delimiter=separators[0], skipinitialspace=spaced, strict=True)
    names = [name.strip().lower() for name in next(rows)]
    if repeated := [name for name in schema.layout(names) or () if names.count(name) > 1]:
        raise LooplmError(f"{path}, line {top}: two columns are named '{repeated[0]}'")
    while True:
        place = f"{path}, line {top + rows.line_num}"
        try:
            if (cells := next(rows, None)) is None:
                return
        except csv.Error as error:
            raise LooplmError(f"{place}: the row's quotes do not match: {error}") from None
        if any(cell.strip() for cell in cells[len(names) :]):
            raise LooplmError(f"{place}: {len(cells)} cells under {len(names)} columns; quote a cell with a separator")
        if any(cell.strip() for cell in cells):
            yield from schema.interpret(dict(zip(names, cells, strict=False)), place)


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def _parquet(path: Path, schema: Schema) -> Iterator[Record]:
    parquet = optional("pyarrow.parquet")
    with _open(path, "rb") as file:
        batches = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(256)
        for number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
            yield from schema.interpret(row, f"{path}, row {number}")


READERS: dict[str, Callable[[Path, Schema], Iterator[Record]]] = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), _text),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _json),
    **dict.fromkeys((".csv", ".tsv"), _table),
    ".parquet": _parquet,
}
