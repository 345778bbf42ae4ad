"""An experiment's folder: `VARIANT/seed-N/` is a run, and `VARIANT/variant.json` has the name as it was written."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from looplm.data import Sources
from looplm.data.source_settings import split_settings
from looplm.train.record import TRAINING
from looplm.util.atomic import replacing
from looplm.util.errors import LooplmError
from looplm.util.files import read_json

FORMAT_VERSION = 1
_LABEL = "variant.json"


class Label(NamedTuple):
    position: int  # in the recipe
    name: str


def read_label(folder: Path) -> Label | None:
    """None if the folder is not a variant's."""
    if not (folder / _LABEL).is_file():
        return None
    match read_json(folder / _LABEL):
        case {"format_version": version, "position": int(position), "name": str(name)} if version == FORMAT_VERSION:
            return Label(position, name)
    return None


def refuse_taken(out: Path, folder_names: list[str], sources: list[Sources]) -> None:
    """Each run looks after its own folder."""
    if os.path.lexists(out) and not out.is_dir():
        raise LooplmError(f"--out {out} is a file; give a folder")
    if (out / TRAINING / ".lock").exists():
        raise LooplmError(f"--out {out} holds a single run; give an experiment a folder of its own")
    for data in sources:
        for name in data if isinstance(data, list | tuple | dict) else [data]:
            if not isinstance(name, str | os.PathLike):  # `looplm.data` refuses it
                continue
            folder = Path(os.path.expanduser(split_settings(os.fspath(name))[0]))
            if os.path.isdir(folder) and out.resolve().is_relative_to(folder.resolve()):
                raise LooplmError(f"--out {out} is among the data of {name}; give the experiment a folder elsewhere")
    for folder in (out / name for name in folder_names):
        if os.path.lexists(folder / _LABEL) and not read_label(folder):
            raise LooplmError(f"{folder / _LABEL} is not from an experiment; choose another --out")


def write_label(folder: Path, label: Label) -> None:
    if read_label(folder) == label:
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / _LABEL) as file:
            file.write_text(json.dumps({"format_version": FORMAT_VERSION, **label._asdict()}), "utf-8")
    except OSError as error:
        raise LooplmError(f"cannot write to {folder}: {error.strerror}") from error
