"""One sitting of a run, whatever it learns from: resuming, steps, logs, saves, and stopping without loss."""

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
from looplm.train.compiling import explaining_failure, keep_freed_memory
from looplm.train.folder import RunFolder
from looplm.train.learner import Diverged, Learner
from looplm.train.logs import Entry, Logs
from looplm.train.progress import Display
from looplm.train.ranks import Ranks
from looplm.train.settings import RunSettings
from looplm.util.errors import LooplmError

SECONDS_BETWEEN_SAVES = 300


class Session(ABC):
    run: RunSettings
    folder: RunFolder
    ranks: Ranks
    display: Display
    logs: Logs
    model: Model
    learner: Learner
    record: dict[str, Any]
    steps: int

    @abstractmethod
    def _remaining(self, done: int) -> Iterator[tuple[int, ...]]:
        """The arguments of `_step`: the step from 1, the stage from 0, and any others."""

    _step: Callable[..., Entry]

    @abstractmethod
    def _check(self, index: int) -> None:
        """Raise `Diverged` if the last update, in this stage, has ruined the model."""

    def _memory_advice(self, index: int) -> str:
        """What to try when a step of this stage does not fit on the GPU."""
        return "try a smaller --micro-batch, or --recompute"

    def _state(self) -> dict[str, Tensor]:
        return self.learner.state()

    def _run(self) -> None:
        with self.folder.claimed():
            if done := self.ranks.on_first(self.folder.saved_step):
                self.folder.restore(done, self._state())
                self.display.note(f"Resuming after step {done}." if done < self.steps else "This run has finished.")
            self._log(self.logs.rewind, done)
            keep_freed_memory()
            try:
                with self.display.bar, explaining_failure():
                    self._steps(done)
            finally:
                keep_freed_memory(False)
                with suppress(OSError):  # a full disk has been reported
                    self.logs.close()
            self._log(self.logs.plot)

    def _log(self, action: Callable[..., None], *arguments: Any) -> None:
        """The first rank alone keeps the logs."""

        def attempt() -> None:
            with self.folder.writing():
                action(*arguments)

        self.ranks.on_first(attempt)

    def _steps(self, done: int) -> None:
        saved_at = time.monotonic()
        with _interruption() as interrupted:
            for step, index, *rest in self._remaining(done):
                try:
                    with explaining_memory(self._memory_advice(index)):
                        entry = self._step(step, index, *rest)
                    self._log(self.logs.write, entry)
                    self.display.show(entry, self.steps)
                    late = not self.run.save_every and time.monotonic() > saved_at + SECONDS_BETWEEN_SAVES
                    stop, late = self.ranks.any(interrupted.is_set(), late)
                    if stop or late or step % (self.run.save_every or self.steps) == 0 or step == self.steps:
                        self._save(step, index)
                        saved_at = time.monotonic()
                except Diverged:
                    left = self.folder.what_is_left()
                    raise LooplmError(f"the loss is not finite at step {step} (try a lower --lr){left}") from None
                if stop and step < self.steps:
                    self.display.note(f"Saved step {step}. The same command resumes.")
                    raise KeyboardInterrupt

    def _save(self, step: int, index: int) -> None:
        self._check(index)
        plain, dtype = Model(self.model.spec, self.model.companions), getattr(torch, self.run.save_dtype)
        values: dict[str, torch.Tensor] = {}
        for name, _ in plain.named_parameters():
            value = lora.merged(self.model, name)
            values |= {name: value.to("cpu", dtype)} if self.ranks.index == 0 else {}
        if values:
            plain.assign(values.__getitem__)
        self.folder.save(step, self.record, plain if values else None, self._state())


class Sitting(Session):
    def _sit(self) -> None:
        self._run()

    def _memory_advice(self, index: int) -> str:
        return self._thriftier(index)  # type: ignore[attr-defined]


@contextmanager
def _interruption() -> Iterator[threading.Event]:
    """Ctrl-C or SIGTERM sets the event, so that the step can end and be saved. A second Ctrl-C does not wait."""
    event = threading.Event()

    def handle(number: int, _: Any) -> None:
        if event.is_set() and number == signal.SIGINT and "LOCAL_RANK" not in os.environ:  # torchrun repeats signals
            raise KeyboardInterrupt
        event.set()

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield event
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
