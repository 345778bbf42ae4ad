"""A run's folder: a MODEL, with the logs beside it and what resuming needs under `training/`.

A save writes the training state under a hidden name, then replaces the model, which is atomic in itself, and last
gives the state its name, `step-N`. So a step that has a state has all else too, whenever the process is killed.

The folder may also hold the user's files. A new run refuses one that has a file of a name that the run would write,
and a run removes only the files that it wrote.
"""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import torch.distributed.checkpoint as dcp
from torch import Tensor

from looplm.checkpoint.companions import COMPANION_FILES, read_companions
from looplm.checkpoint.model import Model
from looplm.data import Sources
from looplm.train.keeping import KEPT_MODELS
from looplm.train.overlap import refuse_out_among
from looplm.train.ranks import Ranks
from looplm.train.record import RECORD, TRAINING, RunRecord, has_minutes, read_record, write_record
from looplm.util.atomic import Snapshot, sync_folder
from looplm.util.errors import LooplmError

LOG = "log.jsonl"
LOSS_PLOT = "loss.png"
REWARD_PLOT = "reward.png"
TENSORBOARD = "tensorboard"
ENTRY_START = b'{"step": '  # of each line of the log

_MODEL_FILES = ("config.json", "model.safetensors", "model*.safetensors*", *COMPANION_FILES)
_EARLY_FILES = (LOG, TENSORBOARD, f"{TRAINING}/*", ".save-*")  # what a run that never saved may have left
_OTHER_FILES = (LOG, LOSS_PLOT, REWARD_PLOT, RECORD, f"{TENSORBOARD}/events.out.tfevents")
_STATE_NAME = re.compile(r"\.?step-[1-9][0-9]*")
_STATE_FILES = "shard-*.safetensors"


def saved_step(folder: Path) -> int:
    """0 if nothing has been saved there."""
    whole = [state for state in _states(folder) if not state.name.startswith(".") and any(state.glob(_STATE_FILES))]
    return max((int(state.name.removeprefix("step-")) for state in whole), default=0)


def _states(folder: Path) -> list[Path]:
    return [path for path in (folder / TRAINING).glob("*step-*") if _STATE_NAME.fullmatch(path.name)]


class RunFolder:
    def __init__(self, path: str | os.PathLike[str], ranks: Ranks) -> None:
        self.path = Path(path).expanduser()
        self.ranks = ranks
        self.training = self.path / TRAINING
        self._lock_file = self.training / ".lock"  # it stays, and so marks the folder as a run's
        self._lock = filelock.FileLock(self._lock_file, timeout=0)
        self._record_seen: RunRecord | None = None

    def refuse_overlap(self, sources: list[Sources], start: Path | None = None) -> None:
        """A run must not write where it reads, or the same command would not find the same inputs again."""
        if start and os.path.exists(self.path) and self.path.samefile(start):
            raise LooplmError(f"--out {self.path} is the model to start from, which is never overwritten; give another")
        if start and os.path.isfile(start) and os.path.isdir(self.path) and self.path.samefile(start.parent):
            raise LooplmError(f"--out {self.path} holds {start.name}, which the run's model would hide; give another")
        for each in sources:
            refuse_out_among(each, self.path, (*_MODEL_FILES, *_OTHER_FILES))

    def record(self) -> RunRecord | None:
        """That of the run which was saved here, if one was."""
        if os.path.lexists(self.path) and not self.path.is_dir():
            raise LooplmError(f"--out {self.path} is a file; give a folder")
        self._record_seen = read_record(self.path)
        if self._record_seen is None:
            self._refuse_files(*_MODEL_FILES, *KEPT_MODELS, LOSS_PLOT, REWARD_PLOT)
            if not self._has_unsaved_run():
                self._refuse_files(*_EARLY_FILES)
        return self._record_seen

    def _refuse_files(self, *patterns: str) -> None:
        paths = (path for pattern in patterns for path in self.path.glob(pattern))
        for path in paths:
            if path.name != ".DS_Store":  # macOS leaves one in any folder that it has shown
                raise LooplmError(f"{path} is not from a run that can be resumed; choose another --out")

    def _has_unsaved_run(self) -> bool:
        """Whether a run began here, and ended before its first save."""
        if not os.path.exists(self._lock_file) or self.saved_step():
            return False
        if not os.path.lexists(self.path / LOG):
            return True
        with self.writing(), (self.path / LOG).open("rb") as log:
            return ENTRY_START.startswith(log.read(len(ENTRY_START)))

    def saved_step(self) -> int:
        return saved_step(self.path)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other trainers out, and clear away what a killed one left half written."""
        try:
            self.ranks.on_first(self._claim)
            yield
        finally:
            if self._lock.is_locked:
                self._lock.release()
                with suppress(OSError):
                    self._lock_file.touch()  # on Windows the lock has removed it

    def _claim(self) -> None:
        busy = LooplmError(f"another process is training in {self.path}")
        has_had_a_run = os.path.exists(self._lock_file)
        with self.writing():
            self.training.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except filelock.Timeout:
                raise busy from None
            if read_record(self.path) != self._record_seen:  # it saved while this one was preparing
                raise busy
            if has_had_a_run:
                self._remove_other_states()
                self._remove_partial_files()

    def _remove_other_states(self) -> None:
        newest = self._state(self.saved_step())
        for state in _states(self.path):
            if state != newest:
                _remove_state(state)

    def _remove_partial_files(self) -> None:
        """What `replacing` had begun. The model's save clears away its own."""
        for path in (self.path / name for name in (LOG, LOSS_PLOT, REWARD_PLOT, RECORD)):
            for partial in path.parent.glob(f".{path.name}.{'[0-9a-f]' * 8}.partial"):
                partial.unlink()

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, dcp.CheckpointException) as error:
            raise LooplmError(f"cannot write to {self.path}: {_cause(error)}{self.what_is_left()}") from error

    def what_is_left(self) -> str:
        step = self.saved_step()
        return f"; the save of step {step} is intact" if step else "; nothing was saved"

    def save(
        self, step: int, record: RunRecord, model: Model | None, state: dict[str, Tensor], keep: Callable[[Model], None]
    ) -> None:
        """Every rank writes its share of `state`. Only the first has the `model`, of which `keep` may write copies."""
        partial = self.training / f".step-{step}"
        try:
            with self.writing(), _without_warnings():
                # Safetensors, because the default format is a pickle, which would run code when it is opened.
                dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(partial), save_distributed=True))
            self.ranks.on_first(lambda: self._commit(step, partial, record, model, keep))
        finally:
            _remove_state(partial)

    def _commit(
        self, step: int, partial: Path, record: RunRecord, model: Model | None, keep: Callable[[Model], None]
    ) -> None:
        assert model is not None
        with self.writing():
            for shard in partial.glob(_STATE_FILES):
                with shard.open("rb+") as file:
                    os.fsync(file.fileno())
            if not os.path.exists(self.path / RECORD):
                self._refuse_files(*_MODEL_FILES)  # again, since the first save may come hours after the start
                write_record(self.path, record)
            elif has_minutes(record):  # such a stage's length is known only as it runs
                write_record(self.path, record)
            # The run's own copies of these never change, so any difference is the user's edit.
            model.companions = model.companions | read_companions(Snapshot(self.path))
        try:
            model.save(self.path)
            keep(model)
        except (LooplmError, OSError) as error:
            raise LooplmError(f"{error}{self.what_is_left()}") from error
        with self.writing():
            partial.rename(self._state(step))
            sync_folder(self.training)  # before the save that it replaces is removed
            self._remove_other_states()

    def restore(self, step: int, state: dict[str, Tensor]) -> None:
        try:
            with _without_warnings():
                dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(self._state(step))))
        except (Exception, dcp.CheckpointException) as error:  # safetensors raises nothing narrower
            raise LooplmError(f"cannot resume from {self._state(step)}: {_cause(error)}") from error

    def _state(self, step: int) -> Path:
        return self.training / f"step-{step}"


def _remove_state(state: Path) -> None:
    """A folder that holds anything else stays. So does a file that Windows has open, until the next save."""
    if state.is_symlink():
        return
    with suppress(OSError):
        for shard in state.glob(_STATE_FILES):
            shard.unlink()
        state.rmdir()


def _cause(error: BaseException) -> str:
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    return getattr(error, "strerror", None) or str(error)


def _without_warnings() -> warnings.catch_warnings[None]:
    return warnings.catch_warnings(action="ignore")  # PyTorch warns when there is only one process
