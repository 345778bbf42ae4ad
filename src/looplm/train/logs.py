"""A run's figures: a line of JSON for each step, the same for TensorBoard, and a plot."""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorboardX.writer
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
lazy from matplotlib.figure import Figure

from looplm.train.folder import ENTRY_START, LOG, LOSS_PLOT, TENSORBOARD
from looplm.util.atomic import replacing
from looplm.util.jsons import parse_json

type Entry = dict[str, Any]  # its first key is "step"

_LOOP_PANELS = {"loop_losses": "loss after each loop", "state_norms": "state norm", "exit_shares": "share of exits"}


class Logs:
    plot_name = LOSS_PLOT

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._events: EventsWriter | None = None

    def rewind(self, step: int) -> None:
        """Forget the entries after `step`, since those steps will be taken again. Lines that the user added stay."""
        if all(line.endswith(b"\n") and not _is_undone(line, step) for line in self._lines()):
            return
        with replacing(self.folder / LOG) as partial, partial.open("wb") as file:
            for line in self._lines():
                if not _is_undone(line, step):
                    file.write(line.removesuffix(b"\n") + b"\n")

    def _lines(self) -> Iterator[bytes]:
        if (self.folder / LOG).exists():
            with (self.folder / LOG).open("rb") as file:
                yield from file

    def entries(self) -> Iterator[Entry]:
        return filter(None, map(_entry, self._lines()))

    def write(self, entry: Entry) -> None:
        with (self.folder / LOG).open("ab") as file:
            file.write(json.dumps(entry).encode() + b"\n")
        if self._events is None:
            self._events = self._open_events(entry["step"])
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in _scalars("train", entry)]
        self._events.write_event(Event(step=entry["step"], wall_time=entry["time"], summary=Summary(value=values)))
        self._events.flush()

    def _open_events(self, step: int) -> EventsWriter:
        """This writer has no thread, so a full disk is reported to its caller."""
        folder = (self.folder / TENSORBOARD).absolute()  # tensorboardX would take "s3:run" for an address
        folder.mkdir(exist_ok=True)
        if "wandb" in sys.modules:  # with `sync_tensorboard=True`, it follows the folders that this class is given
            tensorboardX.writer.EventFileWriter(str(folder)).close()
        events = EventsWriter(str(folder / "events"), f".{step:010}")
        # From this event on, TensorBoard drops what a killed run had logged for the same steps.
        events.write_event(Event(step=step, session_log=SessionLog(status=SessionLog.START)))
        return events

    def close(self) -> None:
        if self._events:
            self._events.close()

    def plot(self) -> None:
        """A run is plotted once, at its end. So a file that is there already is that plot, or else the user's."""
        path = self.folder / self.plot_name
        if os.path.lexists(path):
            return
        entries = list(self.entries())
        if entries:
            with replacing(path) as partial:
                self.figure(entries).savefig(partial, format="png")

    def figure(self, entries: list[Entry]) -> Figure:
        """The loss at each step, and beside it the last figures for each loop."""
        validated = [entry for entry in entries if "validation" in entry]
        last = validated[-1]["validation"] if validated else entries[-1]
        shown = [key for key in _LOOP_PANELS if len(last.get(key, ())) > 1]
        figure = Figure((4 * (1 + len(shown)), 3.2), layout="constrained")
        course, *loop_axes = figure.subplots(1, 1 + len(shown), squeeze=False)[0]
        course.plot(_steps(entries), [entry["loss"] for entry in entries], linewidth=0.8, label="training")
        course.plot(_steps(validated), [entry["validation"]["loss"] for entry in validated], "o-", label="validation")
        course.set(xlabel="step", title="loss")
        course.legend()
        for axes, key in zip(loop_axes, shown, strict=True):
            axes.plot(range(1, len(last[key]) + 1), last[key], "o-")
            axes.set(xlabel="loop", title=_LOOP_PANELS[key])
            axes.locator_params(axis="x", integer=True)
        return figure


def _steps(entries: list[Entry]) -> list[int]:
    return [entry["step"] for entry in entries]


def _entry(line: bytes) -> Entry | None:
    """None for a line that the trainer did not write, or did not finish."""
    try:
        value = parse_json(line)
    except ValueError:
        return None
    return value if isinstance(value, dict) and {"step", "stage", "seconds"} <= value.keys() else None


def _is_undone(line: bytes, step: int) -> bool:
    """Whether it is the entry of a step after `step`, or the half of one that a kill has left."""
    entry = _entry(line)
    if entry:
        return bool(entry["step"] > step)
    return not line.endswith(b"\n") and ENTRY_START.startswith(line[: len(ENTRY_START)])


def _scalars(group: str, entry: Entry) -> Iterator[tuple[str, float]]:
    for key, value in entry.items():
        if isinstance(value, dict):
            yield from _scalars(key, value)
        elif isinstance(value, list):
            yield from ((f"{group}_{key}/{loop}", each) for loop, each in enumerate(value, 1))
        elif isinstance(value, int | float) and key not in ("step", "time"):
            yield f"{group}/{key}", value
