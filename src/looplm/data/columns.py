"""Reads a record's fields from columns that have other names."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from looplm.data.readers import RECORDS, Schema
from looplm.data.records import OPTIONAL_FIELDS, rival_fields
from looplm.util.errors import LooplmError

_ABSENT = object()


class Columns:
    def __init__(self, columns: Mapping[str, str]) -> None:
        """By field, in lower case. Dots lead into a nested value, as in `answers.text.0`."""
        self._columns = columns
        self._found: set[str] = set()

    def applied_to(self, schema: Schema) -> Schema:
        if not self._columns:
            return schema
        is_for_training = schema.interpret is RECORDS.interpret

        def interpret(row: Any, place: str) -> Iterator[Any]:
            if not isinstance(row, Mapping):
                raise LooplmError(f"{place}: a record with columns is an object, not {row!r:.40}")
            fields = self._renamed(row, place, may_lack=OPTIONAL_FIELDS if is_for_training else ())
            if is_for_training:  # the columns that were asked for decide what kind of record it is
                for name in rival_fields(frozenset(self._columns), frozenset(fields)):
                    del fields[name]
            return schema.interpret(fields, place)

        def layout(names: Iterable[str]) -> tuple[str, ...] | None:
            present = {name.strip().lower() for name in names}
            wanted = tuple(self._columns.values())
            return wanted if present.issuperset(wanted) else None

        return schema._replace(interpret=interpret, layout=layout, expected=", ".join(self._columns.values()))

    def check_found(self, source: str) -> None:
        """Once a source has been read. Only some records need have a field such as `system`, but one must."""
        for field, column in self._columns.items():
            if field not in self._found:
                raise LooplmError(f"{source}: no record has a column {column!r:.40}, for its {field}")

    def _renamed(self, row: Mapping[Any, Any], place: str, may_lack: Iterable[str]) -> dict[str, Any]:
        cells = _by_name(row)
        fields = dict(cells)
        for column in self._columns.values():
            fields.pop(column if column in cells else column.partition(".")[0], None)
        for field, column in self._columns.items():
            value = _cell(cells, column)
            if value is None and field not in may_lack:
                raise LooplmError(f"{place}: the column {column!r:.40}, for the {field}, is null")
            if value is not _ABSENT:
                self._found.add(field)
                fields[field] = value
            elif field in may_lack:
                fields.pop(field, None)
            else:
                has = ", ".join(map(str, row)) or "none"
                raise LooplmError(f"{place}: there is no column {column!r:.40}, for the {field}; it has {has:.200}")
        return fields


def _by_name(row: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(name).strip().lower(): value for name, value in row.items()}


def _cell(cells: dict[str, Any], column: str) -> Any:
    if column in cells:
        return cells[column]
    value: Any = cells
    for step in column.split("."):
        if isinstance(value, Mapping):
            value = _by_name(value).get(step, _ABSENT)
        elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            return _ABSENT
    return value
