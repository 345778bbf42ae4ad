"""Tables for the terminal."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> Group:
    """The first column names each row, and the others hold its figures."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(columns):
        made.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in rows:
        made.add_row(*row)
    return Group(Text(title, "bold"), made)


def print_all(parts: Iterable[Group | str]) -> None:
    """Text is never read as markup. Into a file or a pipe, lines are not wrapped."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000
    for index, part in enumerate(parts):
        console.line(bool(index))
        console.print(part)
