"""What `solve` and `inspect` do with a model that answers in place."""

import json
from dataclasses import asdict
from typing import Any

from typer import BadParameter
lazy from rich.console import Console

from looplm.cli.output import note
lazy from looplm.checkpoint.translation import read_spec
lazy from looplm.solve import GridAnswer, GridSolver, grid_views
lazy from looplm.tasks.sudoku import refuse_unsolvable

_MOST_FRAMES = 8
_LOADING = ("dtype", "quantize", "device", "initial_state", "halting", "threads")


def answers_in_place(model: str) -> bool:
    return read_spec(model).in_place


def answer_grid(model: str, grid: str | list[int], options: dict[str, Any]) -> GridAnswer:
    """`options` are those that the user has set."""
    for name in options.keys() - {*_LOADING, "loops", "exit_threshold"}:
        raise BadParameter(f"--{name.replace('_', '-')} has no effect with a model that answers in place")
    solver = GridSolver(model, **{name: value for name, value in options.items() if name in _LOADING})
    ids = solver.read(grid)
    if solver.is_for_sudoku:
        refuse_unsolvable(ids)
    note(f"Running on {solver.running_on}.")
    return solver.solve([ids], options.get("loops"), options.get("exit_threshold"), guesses=True)[0]


def changed(given: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if value != defaults.get(name)}


def show_grid(answer: GridAnswer, as_json: bool) -> None:
    """The last line is the answer's cells alone."""
    if as_json:
        print(json.dumps(asdict(answer)))
        return
    Console().print(grid_views.drawn(answer, _MOST_FRAMES))
    print(f"\n{grid_views.verdict(answer)}\n{answer.output}")
