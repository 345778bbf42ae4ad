"""The progress bar, or a line now and then where stderr is no terminal."""

import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from looplm.train.logs import Entry

_SECONDS_BETWEEN_LINES = 10


class Display:
    def __init__(self, quiet: bool, headline: str = "loss") -> None:
        self._headline = headline
        self.console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
        self.bar = Progress(*columns, console=self.console, auto_refresh=False, disable=not self.console.is_terminal)
        self._task = self.bar.add_task("", total=None)
        self._last_line = 0.0  # when it was printed
        self._seconds: float | None = None  # of a step, smoothed

    def note(self, line: str) -> None:
        self.console.print(line)

    def show(self, entry: Entry, steps: int) -> None:
        step = entry["step"]
        seconds = entry["seconds"]
        if not self._seconds or self._seconds > 5 * seconds:  # the first step compiles, and says little about the rest
            self._seconds = seconds
        else:
            self._seconds = 0.9 * self._seconds + 0.1 * seconds
        text = f"{self._headline} {entry[self._headline]:.3f}, {entry['tokens_per_second']:,.0f} tokens/s"
        self.show_count("step", step, steps, text, self._seconds)
        if "validation" in entry:
            validation = entry["validation"]
            solved = f", {validation['solved']:.1%} of grids solved" if "solved" in validation else ""
            agreement = validation.get("loop_agreement")
            agrees = f", the first loop agrees with the last on {agreement[0]:.1%}" if agreement else ""
            self.note(f"step {step}: validation loss {validation['loss']:.3f}{solved}{agrees}")

    def show_count(self, unit: str, done: int, total: int, text: str, seconds_each: float) -> None:
        text = f"{text}, {timedelta(seconds=round(seconds_each * (total - done)))} left"
        self.bar.update(self._task, total=total, completed=done, description=text, refresh=True)
        if self.bar.disable and (done == total or time.monotonic() > self._last_line + _SECONDS_BETWEEN_LINES):
            self._last_line = time.monotonic()
            self.note(f"{unit} {done}/{total}: {text}")
