"""One session of a run, from its start or its last save until it ends or is stopped.

This is what `train` and `rl` share: resuming, logs, saves, and stopping without loss. Each supplies its own step.
"""

import os
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from looplm.checkpoint.model import Model
from looplm.ops.devices import explaining_memory
from looplm.train import lora
from looplm.train.allocator import keeping_freed_memory
from looplm.train.folder import RunFolder
from looplm.train.keeping import Keeper, Standing
from looplm.train.learner import Diverged, Learner
from looplm.train.logs import Entry, Logs
from looplm.train.progress import Display
from looplm.train.ranks import Ranks
from looplm.train.record import RunRecord
from looplm.train.schedule import Schedule
from looplm.train.settings import RunSettings
from looplm.util.errors import LooplmError

SECONDS_BETWEEN_SAVES = 300
# Only Windows has SIGBREAK.
_STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGBREAK")]


class DivergedError(LooplmError):
    """The run cannot go on with these settings, though one with others might."""


class Session(ABC):
    run: RunSettings
    folder: RunFolder
    ranks: Ranks
    display: Display
    logs: Logs
    model: Model
    learner: Learner
    record: RunRecord
    schedules: list[Schedule]  # of the stages

    @property
    def steps(self) -> int:
        return sum(schedule.steps for schedule in self.schedules)

    @property
    def _keeper(self) -> Keeper:
        return Keeper(self.folder.path, self.run, self.record)

    @property
    @abstractmethod
    def _validates(self) -> bool:
        """Whether any stage has data to validate on."""

    @abstractmethod
    def _standing(self, entry: Entry, index: int) -> Standing | None:
        """None if that step had no validation."""

    @abstractmethod
    def _introduce(self, index: int) -> None:
        """Tell the user of the stage whose steps come next."""

    @abstractmethod
    def _step(self, step: int, index: int, stage_step: int, /) -> Entry:
        """`step` counts from 1 over the run. The stage's `index`, and the step within it, count from 0."""

    @abstractmethod
    def _check(self, index: int) -> None:
        """Raise `Diverged` if the last update, in this stage, has ruined the model."""

    @abstractmethod
    def _memory_advice(self, index: int) -> str:
        """What to try when a step of this stage does not fit on the GPU."""

    def _state(self) -> dict[str, Tensor]:
        return self.learner.state()

    def _restore(self, step: int) -> None:
        self.folder.restore(step, self._state())

    def _show(self, entry: Entry) -> None:
        self.display.show(entry, self.steps)

    def _run(self) -> None:
        if self.run.keep_best and not self._validates:
            raise LooplmError("--keep-best chooses by validation, and this run has none; give --validation")
        with self.folder.claimed():
            self._log(self._keeper.begin)
            done = self.ranks.on_first(self.folder.saved_step)
            if done:
                self._restore(done)
                self.display.note(f"Resuming after step {done}." if done < self.steps else "This run has finished.")
            self._log(self.logs.rewind, done)
            try:
                with keeping_freed_memory(), self.display.bar:
                    self._take_steps(done)
            finally:
                with suppress(OSError):  # a full disk has been reported
                    self.logs.close()
            self._log(self.logs.plot)

    def _log(self, action: Callable[..., None], *arguments: Any) -> None:
        """The first rank alone keeps the logs."""

        def attempt() -> None:
            with self.folder.writing():
                action(*arguments)

        self.ranks.on_first(attempt)

    def _remaining(self, done: int) -> Iterator[tuple[int, int, int]]:
        """The arguments of each `_step` that comes after the first `done`. A step may change its stage's length."""
        before = 0
        for index in range(len(self.schedules)):
            stage_step = max(0, done - before)
            if stage_step < self.schedules[index].steps:
                self._introduce(index)
            while stage_step < self.schedules[index].steps:
                yield before + stage_step + 1, index, stage_step
                stage_step += 1
            before += self.schedules[index].steps

    def _stage_title(self, index: int) -> str:
        """Empty if there is only one."""
        if len(self.schedules) == 1:
            return ""
        name = self.schedules[index].name
        return f"Stage {index + 1} ({name}): " if name else f"Stage {index + 1}: "

    def _take_steps(self, done: int) -> None:
        saved_at = time.monotonic()
        with _interruption() as interrupted:
            for step, index, stage_step in self._remaining(done):
                with self._explaining_divergence(step):
                    with explaining_memory(self._memory_advice(index)):
                        entry = self._step(step, index, stage_step)
                    self._log(self.logs.write, entry)
                    self._show(entry)
                    best = self._new_best(entry, index)
                    # A signal or a clock may tell one rank alone, and all must save together.
                    stop, due = self.ranks.any(interrupted.is_set(), self._save_is_due(step, saved_at))
                    if stop or due or best:
                        self._save(step, index, best, is_regular=due)
                    if due:
                        saved_at = time.monotonic()
                if stop and step < self.steps:
                    self.display.note(f"Saved step {step}. The same command resumes.")
                    raise KeyboardInterrupt

    @contextmanager
    def _explaining_divergence(self, step: int) -> Iterator[None]:
        try:
            yield
        except Diverged:
            left = self.folder.what_is_left()
            raise DivergedError(f"the loss is not finite at step {step} (try a lower --lr){left}") from None

    def _save_is_due(self, step: int, saved_at: float) -> bool:
        if step == self.steps:
            return True
        if self.run.save_every:
            return step % self.run.save_every == 0
        return time.monotonic() > saved_at + SECONDS_BETWEEN_SAVES

    def _new_best(self, entry: Entry, index: int) -> Standing | None:
        standing = self._standing(entry, index) if self.run.keep_best else None
        if standing and self.ranks.on_first(lambda: self._keeper.is_best(standing)):
            return standing
        return None

    def _save(self, step: int, index: int, best: Standing | None = None, is_regular: bool = False) -> None:
        """Only regular saves are among the last few, so that stopping and resuming does not push them out."""

        def keep(model: Model) -> None:
            if best:
                self._keeper.keep_best(model, step, best)
            if is_regular and self.run.keep_last:
                self._keeper.keep_recent(model, step)

        self._check(index)
        self.folder.save(step, self.record, self._plain_model(), self._state(), keep)
        self._after_save()

    def _after_save(self) -> None:  # noqa: B027 (most runs have nothing)
        """Write what makes resuming faster, and may be lost without harm."""

    def _plain_model(self) -> Model | None:
        """The model as it is saved: whole, with LoRA merged. Every rank helps to gather it, and the first gets it."""
        plain = Model(self.model.spec, self.model.companions)
        dtype = getattr(torch, self.run.save_dtype)
        values: dict[str, Tensor] = {}
        for name, _ in plain.named_parameters():
            value = lora.merged(self.model, name)
            if self.ranks.index == 0:
                values[name] = value.to("cpu", dtype)
        if self.ranks.index:
            return None
        plain.assign(values.__getitem__)
        return plain


@contextmanager
def _interruption() -> Iterator[threading.Event]:
    """Ctrl-C or SIGTERM sets the event, so that the step can end and be saved. A second Ctrl-C does not wait."""
    event = threading.Event()

    def handle(number: int, _: Any) -> None:
        if event.is_set() and number == signal.SIGINT and "LOCAL_RANK" not in os.environ:  # torchrun repeats signals
            raise KeyboardInterrupt
        event.set()

    numbers = _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield event
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)  # None is a handler that was not set from Python
