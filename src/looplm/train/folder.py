"""A run's folder: a MODEL, with the logs beside it and what resuming needs under `training/`."""

import json
import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import torch.distributed.checkpoint as dcp
from torch import Tensor

from looplm.checkpoint.model import Model
from looplm.checkpoint.reader import COMPANION_FILES
from looplm.train.ranks import Ranks
from looplm.util.errors import LooplmError
from looplm.util.files import read_json, replacing

FORMAT_VERSION = 1
LOG, PLOTS, TENSORBOARD = "log.jsonl", ("loss.png", "reward.png"), "tensorboard"
PLOT, REWARD_PLOT = PLOTS
_WRITTEN = ("config.json", "model*.safetensors*", *COMPANION_FILES, LOG, *PLOTS, TENSORBOARD, "training/*")
_SCRATCH = ".tmp??????"  # safetensors writes there first


class RunFolder:
    def __init__(self, path: str | os.PathLike[str], ranks: Ranks) -> None:
        self.path, self.ranks = Path(path).expanduser(), ranks
        self.training = self.path / "training"
        self._record, self._lock = self.training / "run.json", filelock.FileLock(self.training / ".lock", timeout=0)

    def record(self) -> dict[str, Any] | None:
        """The description of the run that was saved here, if one was."""
        if os.path.exists(self.path) and not self.path.is_dir():
            raise LooplmError(f"--out {self.path} is a file; give a folder")
        if not os.path.exists(self._record):
            begun = os.path.exists(self._lock.lock_file) and not os.path.exists(self.path / "config.json")
            if not begun and (found := [each for pattern in _WRITTEN for each in self.path.glob(pattern)]):
                raise LooplmError(f"{found[0]} is not from a run that can be resumed; choose another --out")
            return None
        record = read_json(self._record)
        if (version := record.get("format_version")) != FORMAT_VERSION:
            raise LooplmError(f"{self._record} has format {version!r}, and this looplm reads {FORMAT_VERSION}; upgrade")
        if not isinstance(record.get("identity"), dict) or not isinstance(record.get("defaults"), list):
            raise LooplmError(f"{self._record} is damaged: it does not describe a run")
        return record

    def saved_step(self) -> int:
        return max((int(each.name[5:]) for each in self.training.glob("step-*") if each.name[5:].isdigit()), default=0)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other trainers out, and clear away what a killed one left half written."""
        self.ranks.on_first(self._claim)
        try:
            yield
        finally:
            self._lock.release()

    def _claim(self) -> None:
        with self.writing():
            self.training.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except filelock.Timeout:
                raise LooplmError(f"another process is training in {self.path}") from None
            self._tidy()

    def _tidy(self) -> None:
        for stale in [*self.training.glob("step-*"), *self.training.glob(".step-*")]:
            if stale != self._state(self.saved_step()):
                shutil.rmtree(stale, ignore_errors=True)
        for stale in [*self.path.glob(".*.partial"), *self.training.glob(".*.partial"), *self.path.glob(_SCRATCH)]:
            stale.unlink()

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, dcp.CheckpointException) as error:
            raise LooplmError(f"cannot write to {self.path}: {_cause(error)}{self.what_is_left()}") from error

    def what_is_left(self) -> str:
        return f"; the save of step {step} is intact" if (step := self.saved_step()) else "; nothing was saved"

    def save(self, step: int, record: dict[str, Any], model: Model | None, state: dict[str, Tensor]) -> None:
        """The state comes last, and appears by one rename: a step that has a state has all else too."""
        partial = self.training / f".step-{step}"

        def begin() -> None:
            assert model is not None
            with self.writing():
                if not self._record.exists():
                    with replacing(self._record) as file:
                        file.write_text(json.dumps({"format_version": FORMAT_VERSION} | record, indent=2))
            try:
                model.save(self.path)
            except LooplmError as error:
                raise LooplmError(f"{error}{self.what_is_left()}") from error

        def commit() -> None:
            with self.writing():
                partial.rename(self._state(step))
                _sync(self.training)
                self._tidy()

        self.ranks.on_first(begin)
        try:
            # Safetensors, because the default format is a pickle, which would run code when it is opened.
            with self.writing(), _without_warnings():
                dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(partial), save_distributed=True))
            self.ranks.on_first(commit)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def restore(self, step: int, state: dict[str, Tensor]) -> None:
        try:
            with _without_warnings():
                dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(self._state(step))))
        except (Exception, dcp.CheckpointException) as error:  # safetensors raises nothing narrower
            raise LooplmError(f"cannot resume from {self._state(step)}: {_cause(error)}") from error

    def _state(self, step: int) -> Path:
        return self.training / f"step-{step}"


def _cause(error: BaseException) -> str:
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    return getattr(error, "strerror", None) or str(error)


def _sync(folder: Path) -> None:
    """Put a rename on disk, before the save that it replaces is removed."""
    with suppress(PermissionError):  # Windows opens no folder
        descriptor = os.open(folder, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def _without_warnings() -> Any:
    return warnings.catch_warnings(action="ignore")  # it warns when there is only one process
