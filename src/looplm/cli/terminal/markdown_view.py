"""Shows an answer as Markdown while it streams.

A finished block is printed once. The last block is drawn again as it grows. The cursor cannot reach what has scrolled
away, so of a block that is taller than the screen only the end shows until it is finished.
"""

from time import monotonic

from rich.console import Console
from rich.live import Live
from rich.segment import SegmentLines

from looplm.cli.output import TextView, printable
from looplm.cli.terminal.markdown import draw, split_finished

_SECONDS_BETWEEN_FRAMES = 0.05
_PAUSE_PER_DRAWING_SECOND = 20  # drawing holds up decoding, so it gets a twentieth of the time at most


def answer_view() -> TextView:
    """Markdown on a terminal, and the text itself in a file or a pipe."""
    console = Console()
    return MarkdownView(console) if console.file.isatty() and not console.is_dumb_terminal else TextView()


class MarkdownView(TextView):
    def __init__(self, console: Console) -> None:
        self._console = console
        self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
        self._unprinted = ""
        self._next_frame = 0.0

    def add(self, chunk: str) -> None:
        self._unprinted += printable(chunk)
        began = monotonic()
        if chunk and began >= self._next_frame:
            self._draw_frame()
            pause = max(_SECONDS_BETWEEN_FRAMES, _PAUSE_PER_DRAWING_SECOND * (monotonic() - began))
            self._next_frame = began + min(pause, 1)

    def close(self) -> None:
        self._live.update(SegmentLines([]))
        self._live.stop()
        self._print(self._unprinted)

    def _draw_frame(self) -> None:
        self._live.start()
        finished, rest = split_finished(self._unprinted)
        lines = draw(rest, self._console)[:-1]
        room = max(1, self._console.height - 1)
        self._live.update(SegmentLines(lines[-room:], new_lines=True))
        self._unprinted = rest
        with self._console:  # one write, so that nothing flickers
            self._live.refresh()
            self._print(finished)

    def _print(self, text: str) -> None:
        if lines := draw(text, self._console):
            self._console.print(SegmentLines(lines, new_lines=True))
