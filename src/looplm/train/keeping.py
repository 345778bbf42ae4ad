"""The models that a run keeps beside its newest: the best in `best/`, and the last few in `saves/step-N/`.

Each is a MODEL, with the run's record, so that it can be trained for longer, and a `save.json` that says which step it
is. A folder is replaced only if that file shows it to be ours, and removed only if nothing in it has changed.
"""

import json
import os
import re
import shutil
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

from looplm.checkpoint import native
from looplm.checkpoint.companions import read_companions
from looplm.checkpoint.model import Model
from looplm.train.record import RECORD, RunRecord, encoded_record
from looplm.train.settings import RunSettings
from looplm.util.atomic import Snapshot, creating
from looplm.util.errors import LooplmError
from looplm.util.files import read_json

BEST = "best"
SAVES = "saves"
FORMAT_VERSION = 1
_NOTE = "save.json"
KEPT_MODELS = (f"{BEST}/{_NOTE}", f"{SAVES}/step-*/{_NOTE}")  # as patterns
_SAVE_NAME = re.compile(r"step-([1-9][0-9]*)")
_UNFINISHED = re.compile(r"\.(best|step-[0-9]+)\.([0-9a-f]{8}\.partial|removed)")


class Standing(NamedTuple):
    """How a model did in validation."""

    loss: float  # lower is better, so a reward is negated
    basis: str  # what it was measured on; two losses compare only if this is the same


class Keeper:
    def __init__(self, folder: Path, run: RunSettings, record: RunRecord) -> None:
        self._best = folder / BEST
        self._saves = folder / SAVES
        self._run = run
        self._record = record

    def begin(self) -> None:
        """Refuse to write where the user has something, and clear away what a kill left."""
        if self._run.keep_best:
            self._refuse_foreign_best()
        if self._run.keep_last and os.path.lexists(self._saves) and not self._saves.is_dir():
            raise LooplmError(f"{self._saves} is not a folder, and --keep-last would write there; move it")
        for path in (*self._best.parent.glob(".*"), *self._saves.glob(".*")):
            if _UNFINISHED.fullmatch(path.name):
                shutil.rmtree(path, ignore_errors=True)

    def _refuse_foreign_best(self) -> None:
        if os.path.lexists(self._best) and (self._best.is_symlink() or not _note(self._best)):
            raise LooplmError(f"{self._best} is not from this run, and --keep-best would write there; move it")

    def is_best(self, standing: Standing) -> bool:
        """By the folder and not the log, which a kill may have taken back to an earlier step."""
        note = _note(self._best)
        return note.get("basis") != standing.basis or standing.loss < note["loss"]

    def keep_best(self, model: Model, step: int, standing: Standing) -> None:
        self._refuse_foreign_best()
        # As a companion, the note changes together with the weights. The user's edits of the others stay.
        files = read_companions(Snapshot(self._best)) | {_NOTE: _encoded(step, **standing._asdict())}
        with nullcontext(self._best) if self._best.exists() else creating(self._best, folder=True) as folder:
            self._write(model, folder, files)

    def _write(self, model: Model, folder: Path, files: dict[str, bytes]) -> None:
        native.save(model, model.companions | {RECORD: encoded_record(self._record)} | files, folder)

    def keep_recent(self, model: Model, step: int) -> None:
        folder = self._saves / f"step-{step}"
        _remove_if_untouched(folder)  # a kill has taken the run back, and it is here for the second time
        if not os.path.lexists(folder):
            with creating(folder, folder=True) as partial:
                self._write(model, partial, {})
                (partial / _NOTE).write_bytes(_encoded(step, files=_listing(partial)))
        numbered = (_SAVE_NAME.fullmatch(path.name) for path in self._saves.iterdir())
        steps = sorted(int(match[1]) for match in numbered if match and int(match[1]) <= step)
        for old in steps[: -self._run.keep_last]:
            _remove_if_untouched(self._saves / f"step-{old}")


def _encoded(step: int, **facts: Any) -> bytes:
    return json.dumps({"format_version": FORMAT_VERSION, "step": step, **facts}, indent=2).encode()


def _note(folder: Path) -> dict[str, Any]:
    """Empty if the folder is not one that a run kept."""
    with suppress(LooplmError):
        note = read_json(Snapshot(folder).path(_NOTE))
        if note.get("format_version") == FORMAT_VERSION:
            return note
    return {}


def _listing(folder: Path) -> dict[str, list[int]]:
    """Each file's size and time of writing."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    found = {path.relative_to(folder).as_posix(): path.lstat() for path in paths}
    ours = (_NOTE, ".DS_Store")  # macOS leaves one in any folder that it has shown
    return {name: [status.st_size, status.st_mtime_ns] for name, status in found.items() if name not in ours}


def _remove_if_untouched(folder: Path) -> None:
    note = _note(folder)
    if folder.is_symlink() or folder.name != f"step-{note.get('step')}" or note.get("files") != _listing(folder):
        return
    with suppress(OSError):  # Windows refuses while a reader has it open, and the next save tries again
        hidden = folder.rename(folder.with_name(f".{folder.name}.removed"))  # so that a kill leaves no half of a model
        shutil.rmtree(hidden)
