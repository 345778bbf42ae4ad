"""`looplm compare`"""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from looplm.cli.output import note
from looplm.util.errors import LooplmError
lazy from looplm import experiments
lazy from looplm.evaluate.plotting import check_plot
lazy from looplm.experiments.plot import add_plot, write_plot
lazy from looplm.experiments.text import tables
lazy from looplm.util.tables import print_all


def compare(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Folders of train or rl, or folders that hold them.")],
    plot: Annotated[
        Path | None, Option(help="A new .png, .svg or .pdf file. By default compare.png, or the next free number.")
    ] = None,
    no_plot: Annotated[bool, Option("--no-plot", help="Write no file.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the table as one line of JSON.")] = False,
) -> None:
    """Compare runs in a table, and in a plot against steps, FLOPs and time."""
    if plot and no_plot:
        raise BadParameter("give --plot or --no-plot, and not both")
    if plot:
        plot = plot.expanduser()
        check_plot(plot)
    comparison = experiments.compare(runs)
    _print(comparison, as_json)
    if plot:
        write_plot(comparison, plot)
    if not no_plot:
        note(f"The plot is in {plot or add_plot(comparison, Path())}.")


def show_outcome(outcome: experiments.Outcome, out: str, as_json: bool) -> None:
    """How `looplm train` ends an experiment."""
    if outcome.finished:
        comparison = experiments.compare(outcome.finished)
        _print(comparison, as_json)
        note(f"The plot is in {add_plot(comparison, Path(out).expanduser())}.")
    if outcome.diverged:
        raise LooplmError(
            f"these runs diverged, or were to follow one that did: {', '.join(map(str, outcome.diverged))}"
        )


def _print(comparison: experiments.Comparison, as_json: bool) -> None:
    report = comparison.report()
    if as_json:
        print(json.dumps(report))
    else:
        print_all(tables(report))
