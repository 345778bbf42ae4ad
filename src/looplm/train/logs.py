"""A run's figures: a line of JSON for each step, the same for TensorBoard, and a plot."""

import json
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
lazy from matplotlib.figure import Figure

from looplm.train.folder import LOG, PLOT, TENSORBOARD
from looplm.util.files import replacing

type Entry = dict[str, Any]


class Logs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._events: EventsWriter | None = None

    def rewind(self, step: int) -> None:
        """Forget the entries after `step`, since those steps will be taken again."""
        kept = sum(size for size, _ in takewhile(lambda line: line[1]["step"] <= step, self._lines()))
        with (self.folder / LOG).open("ab") as file:
            file.truncate(kept)

    def _lines(self) -> Iterator[tuple[int, Entry]]:
        if (self.folder / LOG).exists():
            with (self.folder / LOG).open("rb") as file:
                for line in takewhile(lambda line: line.endswith(b"\n"), file):  # a kill can leave half a line
                    try:
                        yield len(line), json.loads(line)
                    except ValueError:
                        return

    def entries(self) -> Iterator[Entry]:
        return (entry for _, entry in self._lines())

    def write(self, entry: Entry) -> None:
        with (self.folder / LOG).open("a") as file:
            file.write(json.dumps(entry) + "\n")
        if self._events is None:  # this writer has no thread, so a full disk is reported here
            (self.folder / TENSORBOARD).mkdir(exist_ok=True)
            self._events = EventsWriter(str(self.folder / TENSORBOARD / "events"), f".{entry['step']:010}")
            self._events.write_event(Event(step=entry["step"], session_log=SessionLog(status=SessionLog.START)))
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in _scalars("train", entry)]
        self._events.write_event(Event(step=entry["step"], wall_time=entry["time"], summary=Summary(value=values)))
        self._events.flush()

    def close(self) -> None:
        if self._events:
            self._events.close()

    def plot(self) -> None:
        steps, losses, checks = [], [], []
        for entry in self.entries():
            steps.append(entry["step"])
            losses.append(entry["loss"])
            checks += [entry["validation"] | {"step": entry["step"]}] if "validation" in entry else []
        if not steps:
            return
        last = checks[-1] if checks else entry
        titles = {"loop_losses": "loss after each loop", "state_norms": "state norm", "exit_shares": "share of exits"}
        shown = [key for key in titles if len(last.get(key, ())) > 1]
        figure = Figure((4 * (1 + len(shown)), 3.2), layout="constrained")
        course, *others = figure.subplots(1, 1 + len(shown), squeeze=False)[0]
        course.plot(steps, losses, linewidth=0.8, label="training")
        course.plot([each["step"] for each in checks], [each["loss"] for each in checks], "o-", label="validation")
        course.set(xlabel="step", title="loss")
        course.legend()
        for axes, key in zip(others, shown, strict=True):
            axes.plot(range(1, len(last[key]) + 1), last[key], "o-")
            axes.set(xlabel="loop", title=titles[key])
            axes.locator_params(axis="x", integer=True)
        with replacing(self.folder / PLOT) as file:
            figure.savefig(file, format="png")


def _scalars(group: str, entry: Entry) -> Iterator[tuple[str, float]]:
    for key, value in entry.items():
        if isinstance(value, dict):
            yield from _scalars(key, value)
        elif isinstance(value, list):
            yield from ((f"{group}_{key}/{loop}", each) for loop, each in enumerate(value, 1))
        elif isinstance(value, int | float) and key not in ("step", "time"):
            yield f"{group}/{key}", value
