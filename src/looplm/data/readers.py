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

from looplm.data.documents import PIECE_CHARACTERS, pieces
from looplm.data.id_files import read_id_file
from looplm.data.records import EXPECTED_FIELDS, MAPPING_ADVICE, Record, interpret, layout, left_out
from looplm.util.errors import LooplmError
from looplm.util.files import reading
from looplm.util.jsons import MAX_NESTING, check_nesting

MAX_RECORD_CHARACTERS = 1 << 24
ID_FILES = (".bin", ".npy")
_ARROW_ROWS = 256  # turned into Python's values at once
_ARROW_FILE = b"ARROW1"
_SPACE = re.compile(r"[ \t\n\r\ufeff]*")  # files that were joined may have a BOM inside
_NAMES_SEPARATOR = re.compile(r"sep=.\n?", re.IGNORECASE)  # a first line that is meant for Excel
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # files are read with bad bytes as surrogates


class Schema(NamedTuple):
    """What the rows of a file are read as."""

    interpret: Callable[[Any, str], Iterator[Any]]  # a row and its place
    layout: Callable[[Iterable[str]], tuple[str, ...] | None]  # the columns that it uses, if these will do
    expected: str  # the same in words
    id_type: str | None = None  # in a file of token ids that does not say
    skip_bad: bool = False  # a line that cannot be parsed is left out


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


def has_columns(path: Path) -> bool:
    return READERS.get(extension(path), _text) not in (_text, _ids)


def optional(module: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        raise LooplmError(f"this data needs {module.partition('.')[0]}: pip install 'looplm[data]'") from None


def _open(path: Path, mode: str = "rt") -> IO[Any]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    if mode == "rb":
        return opener(path, mode)
    return opener(path, mode, encoding="utf-8-sig", errors="surrogateescape")


def _check_text(text: str, path: Path, line: int) -> None:
    """`line` is the one on which `text` starts."""
    bad = _NOT_TEXT.search(text)
    if bad:
        line += text.count("\n", 0, bad.start())
        cause = "it holds a NUL" if bad[0] == "\0" else f"byte {ord(bad[0]) & 0xFF:#x}"
        raise LooplmError(f"{path}, line {line}: this is not UTF-8 text ({cause}); save the file as UTF-8")


def _text(path: Path, _: Schema) -> Iterator[Record]:
    def blocks() -> Iterator[str]:
        line = 1
        with _open(path) as file:
            while block := file.read(PIECE_CHARACTERS):
                _check_text(block, path, line)
                line += block.count("\n")
                yield block

    return pieces(blocks())


class _NotJsonError(LooplmError):
    pass


class _JsonReader:
    """Values one after another, in a buffer that holds little more than the current one."""

    def __init__(self, path: Path, file: IO[str]) -> None:
        self._path = path
        self._file = file
        self._decoder = json.JSONDecoder()
        self._buffer = ""
        self._at = 0
        self._line = 1

    @property
    def place(self) -> str:
        return f"{self._path}, line {self._line}"

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        block = self._file.read(max(1 << 16, len(self._buffer) - self._at))
        _check_text(block, self._path, self._line + self._buffer.count("\n", self._at))
        if block:
            self._buffer = self._buffer[self._at :] + block
            self._at = 0
        return bool(block)

    def peek(self) -> str:
        """The next character that is not space, or nothing at the end."""
        while True:
            self._advance(_SPACE.match(self._buffer, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        if self.peek() != character:
            return False
        self._at += 1
        return True

    def skip_line(self) -> None:
        while (end := self._buffer.find("\n", self._at)) < 0:
            self._advance(len(self._buffer))
            if not self._read_more():
                return
        self._advance(end)

    def records(self, schema: Schema) -> Iterator[Record]:
        """Those in the next value."""
        self.peek()
        value, end = self._decode()
        if self._buffer.count("[", self._at, end) + self._buffer.count("{", self._at, end) > MAX_NESTING:
            try:
                check_nesting(value)
            except LooplmError as error:
                raise LooplmError(f"{self.place}: {error}") from None
        yield from schema.interpret(value, self.place)
        self._advance(end)

    def _decode(self) -> tuple[Any, int]:
        """The next value, and where it ends in the buffer."""
        while True:
            try:
                return self._decoder.raw_decode(self._buffer, self._at)
            except RecursionError:
                cause = f"it is nested more than {MAX_NESTING} levels deep"
            except ValueError as error:
                cause = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else "too many digits"
                if len(self._buffer) - self._at > MAX_RECORD_CHARACTERS:
                    cause += f", or the record is over {MAX_RECORD_CHARACTERS} characters"
                elif self._read_more():  # the buffer may have ended inside the value
                    continue
            raise _NotJsonError(f"{self.place}: the record is not valid JSON: {cause}")


def _json(path: Path, schema: Schema) -> Iterator[Record]:
    """JSON Lines or an array, whichever the file holds."""
    with _open(path) as file:
        reader = _JsonReader(path, file)
        while reader.peek():
            if not reader.take("["):
                try:
                    yield from reader.records(schema)
                except _NotJsonError as error:
                    if not schema.skip_bad or extension(path) == ".json":  # whose records may span lines
                        raise
                    yield left_out(error)
                    reader.skip_line()
                continue
            while not reader.take("]"):
                yield from reader.records(schema)
                if not reader.take(",") and reader.peek() != "]":
                    raise LooplmError(f"{reader.place}: expected a comma, or the ] that ends the array")


def lines_of(path: Path) -> Iterator[str]:
    with _open(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS), ""), 1):
            if len(line) == MAX_RECORD_CHARACTERS:
                raise LooplmError(f"{path}, line {number}: the record is over {MAX_RECORD_CHARACTERS} characters")
            _check_text(line, path, number)
            yield line


def _table(path: Path, schema: Schema) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    lines = lines_of(path)
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip(',;" \t\n'))
    top, header = next(filled, (0, ""))
    if _NAMES_SEPARATOR.fullmatch(header):
        top, header = next(filled, (0, ""))
    if not header:
        return
    separator = _separator(path, header, schema)
    if separator is None:
        cause = f"the first row must name the columns ({schema.expected}), not {header.strip()!r:.80}"
        advice = f"; {MAPPING_ADVICE}" if schema.layout is layout else ""
        raise LooplmError(f"{path}, line {top}: {cause}{advice}")
    spaced = f"{separator} " in header  # elsewhere a leading space may be meant, as in a completion
    rows = csv.reader(chain([header], lines), delimiter=separator, skipinitialspace=spaced, strict=True)
    names = [name.strip().lower() for name in next(rows)]
    for name in schema.layout(names) or ():
        if names.count(name) > 1:
            raise LooplmError(f"{path}, line {top}: two columns are named '{name}'")
    while True:
        place = f"{path}, line {top + rows.line_num}"
        try:
            cells = next(rows, None)
        except csv.Error as error:
            raise LooplmError(f"{place}: the row's quotes do not match: {error}") from None
        if cells is None:
            return
        if any(cell.strip() for cell in cells[len(names) :]):
            cause = f"{len(cells)} cells under {len(names)} columns; quote a cell with a separator"
            refusal = LooplmError(f"{place}: {cause}")
            if not schema.skip_bad:
                raise refusal
            yield left_out(refusal)
        elif any(cell.strip() for cell in cells):
            yield from schema.interpret(dict(zip(names, cells, strict=False)), place)


def _separator(path: Path, header: str, schema: Schema) -> str | None:
    """The first that splits the header into the columns of a record."""
    for separator in "\t,;|" if extension(path) == ".tsv" else ",;\t|":
        if schema.layout(next(csv.reader([header], delimiter=separator, skipinitialspace=True))):
            return separator
    return None


def _parquet(path: Path, schema: Schema) -> Iterator[Record]:
    parquet = optional("pyarrow.parquet")
    with _open(path, "rb") as file:
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        yield from _batch_records(table.iter_batches(_ARROW_ROWS), table.schema_arrow, path, schema)


def _arrow(path: Path, schema: Schema) -> Iterator[Record]:
    """`datasets` saves Arrow's stream format, and other tools its file format."""
    ipc = optional("pyarrow.ipc")
    with _open(path, "rb") as file:
        is_file_format = file.read(len(_ARROW_FILE)) == _ARROW_FILE
        file.seek(0)
        if is_file_format:
            table = ipc.open_file(file)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            table = batches = ipc.open_stream(file)
        slices = (batch.slice(row, _ARROW_ROWS) for batch in batches for row in range(0, len(batch), _ARROW_ROWS))
        yield from _batch_records(slices, table.schema, path, schema)


def _batch_records(batches: Iterable[Any], columns: Any, path: Path, schema: Schema) -> Iterator[Record]:
    rows = chain.from_iterable(batch.to_pylist(maps_as_pydicts="strict") for batch in batches)
    return arrow_records(rows, columns, str(path), schema)


def _ids(path: Path, schema: Schema) -> Iterator[Record]:
    return read_id_file(path, schema.id_type)


def arrow_records(rows: Iterable[dict[str, Any]], columns: Any, name: str, schema: Schema) -> Iterator[Any]:
    """`columns` is the rows' Arrow schema."""
    cleaners = {column.name: _null_remover(column.type) for column in columns}
    for number, row in enumerate(rows, 1):
        place = f"{name}, row {number}"
        for column, cleaner in cleaners.items():
            if cleaner and row.get(column) is not None:
                row[column] = cleaner(row[column])
        yield from schema.interpret(row, place)


def _null_remover(kind: Any) -> Callable[[Any], Any] | None:
    """Arrow gives each object in a column the keys of all the others, as nulls. None if `kind` holds no objects."""
    if optional("pyarrow.types").is_struct(kind):
        inner = {field.name: _null_remover(field.type) or _unchanged for field in kind}
        return lambda value: {key: inner[key](each) for key, each in value.items() if each is not None}
    cleaner = _null_remover(kind.value_type) if hasattr(kind, "value_field") else None
    if cleaner is None:
        return None
    return lambda values: [None if each is None else cleaner(each) for each in values]


def _unchanged(value: Any) -> Any:
    return value


READERS: dict[str, Callable[[Path, Schema], Iterator[Record]]] = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), _text),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _json),
    **dict.fromkeys((".csv", ".tsv"), _table),
    ".parquet": _parquet,
    ".arrow": _arrow,
    **dict.fromkeys(ID_FILES, _ids),
}
