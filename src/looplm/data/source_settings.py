"""The settings that follow a source's name, as in `pairs.csv:question=problem` or `hf:owner/name:streaming=true`."""

import difflib
import os
import re
from dataclasses import dataclass, field

from looplm.data.id_files import ID_TYPES
from looplm.data.records import FIELDS
from looplm.util.errors import LooplmError

_HUB_SETTINGS = ("name", "split", "revision", "data_dir", "data_files")
_OWN_SETTINGS = ("streaming", "skip_bad", "dtype")
_START_OF_SETTINGS = re.compile(r":(?=\s*\w+\s*=)")
_URL = re.compile(r"[a-z][a-z0-9]+://", re.IGNORECASE)


@dataclass(frozen=True)
class SourceSettings:
    columns: dict[str, str] = field(default_factory=dict)  # a record's field -> the column that holds it
    streaming: bool = False
    skip_bad: bool = False  # a record that cannot be used is left out, and does not stop the run
    dtype: str | None = None  # of the ids in a file that does not say
    hub: dict[str, str] = field(default_factory=dict)  # for `load_dataset`


def is_url(name: str) -> bool:
    return _URL.match(name) is not None


def split_settings(source: str) -> tuple[str, str]:
    """Where the data is, and the text of its settings. A file's own name may look like both."""
    if source.startswith("hf:") and not is_url(source):
        repository, _, settings = source.removeprefix("hf:").partition(":")
        return f"hf:{repository}", settings
    if os.path.lexists(os.path.expanduser(source)):
        return source, ""
    place, *settings_given = _START_OF_SETTINGS.split(source, maxsplit=1)
    return place, "".join(settings_given)


def read_settings(source: str) -> tuple[str, SourceSettings]:
    place, text = split_settings(source)
    known = _OWN_SETTINGS + (_HUB_SETTINGS if place.startswith("hf:") else ())
    given: dict[str, str] = {}
    for item in filter(str.strip, text.split(",")):
        key, _, value = (part.strip() for part in item.partition("="))
        key = key.lower()
        if key not in known and key not in FIELDS:
            raise LooplmError(f"{source}: unknown setting {key!r:.40}; {_advice(key, value, known)}")
        if not value or key in given:
            raise LooplmError(f"{source}: give '{key}' one value, as in {key}=VALUE")
        given[key] = value
    if given.get("dtype", ID_TYPES[0]) not in ID_TYPES:
        raise LooplmError(f"{source}: dtype is one of {', '.join(ID_TYPES)}")
    return place, SourceSettings(
        columns={key: value.lower() for key, value in given.items() if key in FIELDS},
        streaming=_switch(source, "streaming", given),
        skip_bad=_switch(source, "skip_bad", given),
        dtype=given.get("dtype"),
        hub={key: value for key, value in given.items() if key in _HUB_SETTINGS},
    )


def _switch(source: str, key: str, given: dict[str, str]) -> bool:
    value = given.get(key, "false").lower()
    if value not in ("true", "false"):
        raise LooplmError(f"{source}: {key} is true or false, not {value!r:.40}")
    return value == "true"


def _advice(key: str, value: str, known: tuple[str, ...]) -> str:
    if value.lower() in FIELDS:
        return f"the field comes first and its column second, as in {value.lower()}={key}"
    nearest = difflib.get_close_matches(key, [*known, *FIELDS], 1)
    if nearest:
        return f"did you mean '{nearest[0]}'?"
    return f"there are {', '.join(known)}, and FIELD=COLUMN for a field such as text, messages, question or answer"
