"""A comparison as tables for the terminal."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from rich.console import Group

from looplm.spec.recipe_file import Table
from looplm.util.tables import table

METRIC_NAMES = {
    "loss": "validation loss",
    "bits_per_byte": "validation bits per byte",
    "training_loss": "training loss",
    "reward": "validation reward",
    "training_reward": "training reward",
}

type _Column = tuple[str, Callable[[Table], str]]  # its heading, and the cell that it makes of a row


def as_text(name: str) -> str:
    """A name on one line, with nothing in it that could steer a terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in name)


def row_name(row: Table) -> str:
    return as_text(row["name"]) + ("" if row["finished"] else " (unfinished)")


def tables(report: Table) -> list[Group]:
    """One for the runs, and another if a recipe had them evaluated."""
    metric = report["metric"]
    columns = [
        ("run", row_name),
        ("seeds", _seeds),
        ("params", _cell("parameters", _count)),
        ("steps", _cell("steps", "{:,.0f}".format)),
        ("tokens", _cell("tokens", _count)),
        ("FLOPs", _cell("flops", lambda flops: f"{flops:.2e}".replace("e+", "e"))),
        ("time", _cell("seconds", _duration)),
        ("last", _mean(metric)),
    ]
    if any(row.get("best") != row.get(metric) for row in report["runs"]):
        columns.append(("best", _cell("best", "{:.3f}".format)))
    title = METRIC_NAMES[metric].capitalize()
    if metric == "bits_per_byte":
        title += ", since the tokenizers differ"
    made = [_table(title, columns, report["runs"])]
    results = [row | {"run": row_name(run)} for run in report["runs"] for row in run["eval"]]
    if results:
        columns = [
            ("run", lambda row: row["run"]),
            ("on", lambda row: as_text(row["on"])),
            ("seeds", _seeds),
            ("bits per byte", _mean("bits_per_byte")) if metric == "bits_per_byte" else ("loss", _mean("loss")),
            ("accuracy", _mean("accuracy")),
            ("mean depth", _cell("mean_depth", "{:.2f}".format)),
            ("\u00b5s a token", _cell("microseconds_per_token", "{:.0f}".format)),
        ]
        made.append(_table("Evaluation", columns, results))
    return made


def _table(title: str, columns: list[_Column], rows: list[Table]) -> Group:
    """Without the columns that say nothing."""
    has_seeds = any(row["seeds"] > 1 for row in rows)
    shown = [(name, cell) for name, cell in columns if any(map(cell, rows)) and (has_seeds or cell is not _seeds)]
    if has_seeds:
        title += " (the mean over seeds \u00b1 their standard deviation)"
    return table(title, [name for name, _ in shown], [[cell(row) for _, cell in shown] for row in rows])


def _seeds(row: Table) -> str:
    return str(row["seeds"])


def _cell(key: str, written: Callable[[Any], str]) -> Callable[[Table], str]:
    return lambda row: written(row[key]) if key in row else ""


def _mean(key: str) -> Callable[[Table], str]:
    mean = _cell(key, "{:.3f}".format)
    deviation = _cell(f"{key}_deviation", "\u00b1{:.3f}".format)
    return lambda row: mean(row) + deviation(row)


def _count(number: float) -> str:
    """Such as 5.21M."""
    for letter in ("", "k", "M", "B"):
        if number < 999.5:
            return f"{number:.3g}{letter}"
        number /= 1000
    return f"{number:.3g}T"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f}s" if seconds < 60 else str(timedelta(seconds=round(seconds)))
