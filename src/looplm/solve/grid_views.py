"""Draws a grid as it fills in, loop by loop. A cell is shown once the model is sure of it."""

import math
from typing import Literal, NamedTuple

from rich.columns import Columns
from rich.text import Text

from looplm.solve.grids import GridAnswer
from looplm.tasks import sudoku_rules

SURE = 0.9
_STYLES = {"clue": "bold", "unsure": "dim", "sure": "cyan", "new": "bold green", "broken": "bold reverse red"}


class Cell(NamedTuple):
    text: str
    kind: Literal["clue", "unsure", "sure", "new", "broken"]
    probability: float = 1.0


class Frame(NamedTuple):
    title: str
    cells: list[Cell]


class Layout(NamedTuple):
    columns: int
    box_rows: int
    box_columns: int


def layout(answer: GridAnswer) -> Layout:
    """Grids are taken to be square. Only a Sudoku has boxes."""
    side = math.isqrt(len(answer.input) - 1) + 1
    if answer.correct is None:
        return Layout(side, side, side)
    return Layout(side, math.isqrt(side), side // math.isqrt(side))


def frames(answer: GridAnswer, most: int | None = None) -> list[Frame]:
    """The input, and then each loop, or `most` of them from the first to the last."""
    count = min(answer.loops, most or answer.loops)
    loops = [1 + round(step * (answer.loops - 1) / max(1, count - 1)) for step in range(count)]
    shown = [Frame("given", [Cell(".", "unsure") if each == "0" else Cell(each, "clue") for each in answer.input])]
    for loop in loops:
        shown.append(Frame(f"loop {loop}", _cells(answer, loop, shown[-1].cells)))
    return shown


def _cells(answer: GridAnswer, loop: int, before: list[Cell]) -> list[Cell]:
    guess = answer.guesses[loop - 1]
    is_last = loop == answer.loops
    broken = _broken(answer) if is_last else set()
    cells = []
    for place, (text, probability) in enumerate(zip(guess.output, guess.probabilities, strict=True)):
        if place in broken:
            cells.append(Cell(text, "broken", probability))
        elif text == answer.input[place] != "0":
            cells.append(Cell(text, "clue", probability))
        elif probability < SURE and not is_last:
            cells.append(Cell(".", "unsure", probability))
        else:
            cells.append(Cell(text, "sure" if before[place].text == text else "new", probability))
    return cells


def _broken(answer: GridAnswer) -> set[int]:
    return sudoku_rules.broken_cells(list(map(int, answer.input)), answer.ids) if answer.correct is False else set()


def verdict(answer: GridAnswer) -> str:
    after = f"after {answer.loops} {'loop' if answer.loops == 1 else 'loops'}"
    if answer.correct is None:
        return f"The model's answer {after}:"
    if answer.correct:
        return f"Solved {after}:"
    return f"NOT solved {after}. This answer is wrong, and breaks the rules in {len(_broken(answer))} of its cells:"


def drawn(answer: GridAnswer, most: int) -> Columns:
    """For the terminal."""
    return Columns([_text(frame, layout(answer)) for frame in frames(answer, most)], padding=(1, 4))


def _text(frame: Frame, shape: Layout) -> Text:
    text = Text(frame.title)
    for place, cell in enumerate(frame.cells):
        row, column = divmod(place, shape.columns)
        if column:
            text.append(" " if column % shape.box_columns else "  ")
        else:
            text.append("\n\n" if row and not row % shape.box_rows else "\n")
        text.append(cell.text, _STYLES[cell.kind])
    return text
