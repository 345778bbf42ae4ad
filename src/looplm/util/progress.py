"""Progress on stderr, for work that is often too quick to need it."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

lazy from rich import progress
lazy from rich.console import Console

type Measure = Callable[[], tuple[float, float]]  # how much is done, and of how much

QUIET_SECONDS = 0.5
_SECONDS_BETWEEN_FRAMES = 0.2
_SECONDS_BETWEEN_LINES = 10


@contextmanager
def showing_progress(what: str, measure: Measure, is_download: bool = False) -> Iterator[None]:
    """A bar on a terminal, which leaves no trace. Elsewhere only a download shows, as a line now and then.

    Another thread calls `measure`.
    """
    done = threading.Event()

    def watch() -> None:
        if done.wait(QUIET_SECONDS):
            return
        console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        if console.is_interactive:
            _draw_bar(console, what, measure, is_download, done)
        elif is_download:
            _print_lines(console, what, measure, done)

    watcher = threading.Thread(target=watch, name="progress", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def in_batches[Item](items: Sequence[Item], size: int, what: str) -> Iterator[Sequence[Item]]:
    """With a bar for the batches that are done."""
    start = 0
    with showing_progress(what, lambda: (start, len(items))):
        while start < len(items):
            yield items[start : start + size]
            start += size


def _draw_bar(console: Console, what: str, measure: Measure, is_download: bool, done: threading.Event) -> None:
    columns = [
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn() if is_download else progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(compact=True),
    ]
    bar = progress.Progress(*columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False)
    task = bar.add_task(what, visible=False)
    with bar:
        while not done.is_set():
            completed, total = measure()
            bar.update(task, completed=completed, total=total, visible=total > 0, refresh=True)
            done.wait(_SECONDS_BETWEEN_FRAMES)


def _print_lines(console: Console, what: str, measure: Measure, done: threading.Event) -> None:
    while not done.wait(_SECONDS_BETWEEN_LINES):
        completed, total = measure()
        if total:
            console.out(f"{what}: {completed / total:.0%}")
