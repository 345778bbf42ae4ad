"""Rows as a plot and as tables: the mean over seeds, and their range."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from rich.console import Group

from evidence.study import Row
from looplm.util.atomic import replacing
from looplm.util.tables import table

_LABELS = {"training_seconds": "CPU seconds of training", "microseconds": "CPU microseconds a token"}


@dataclass(frozen=True)
class Panel:
    """A row is on the line `series`, at the point `at`. One that has a `panel` is only in the panel of that title."""

    title: str
    y: str
    x: str | None = None  # None lists the variants down the side
    doubling: bool = False  # whether x is on a logarithmic scale

    def lines(self, rows: Sequence[Row]) -> dict[str, list[list[Row]]]:
        """For each line, each point's rows, one a seed."""
        found: dict[str, dict[object, list[Row]]] = {}
        for row in rows:
            if row.get("panel", self.title) == self.title and (not self.x or self.x in row):
                found.setdefault(row.get("series", row["variant"]), {}).setdefault(row.get("at"), []).append(row)
        return {name: list(points.values()) for name, points in found.items()}


def _label(key: str) -> str:
    return _LABELS.get(key, key.replace("_", " "))


def _mean(point: list[Row], key: str) -> float:
    return fmean(row[key] for row in point)


def _extremes(point: list[Row], key: str) -> tuple[float, float]:
    values = [row[key] for row in point]
    return min(values), max(values)


def tables(panels: Sequence[Panel], rows: Sequence[Row]) -> list[Group]:
    made = []
    for panel in panels:
        keys = [key for key in (panel.x, panel.y) if key]
        cells = [
            [name, *(f"{_mean(point, key):.4g}" for key in keys), _range(point, panel.y), str(len(point))]
            for name, points in panel.lines(rows).items()
            for point in points
        ]
        made.append(table(panel.title, ["", *map(_label, keys), "range", "seeds"], cells))
    return made


def _range(point: list[Row], key: str) -> str:
    low, high = _extremes(point, key)
    return f"{low:.4g} to {high:.4g}" if len(point) > 1 else ""


def plot(panels: Sequence[Panel], rows: Sequence[Row], path: Path) -> None:
    across = min(2, len(panels))
    down = len(panels) // across
    figure = Figure((1.5 + 4.2 * across, 3.6 * down), layout="constrained")
    for axes, panel in zip(figure.subplots(down, across, squeeze=False).flat, panels, strict=True):
        draw = _curves if panel.x else _dots
        draw(axes, panel, panel.lines(rows))
        axes.set_title(panel.title, fontsize=10)
        axes.grid(alpha=0.3)
    with replacing(path) as partial:
        figure.savefig(partial, format="png", dpi=100)


def _curves(axes: Axes, panel: Panel, lines: dict[str, list[list[Row]]]) -> None:
    assert panel.x
    places = set[float]()
    for name, points in lines.items():
        x = [_mean(point, panel.x) for point in points]
        means = [_mean(point, panel.y) for point in points]
        lows, highs = zip(*(_extremes(point, panel.y) for point in points), strict=True)
        (line,) = axes.plot(x, means, "o-", markersize=4, label=name)
        axes.vlines(x, lows, highs, line.get_color())
        places.update(x)
    if panel.doubling:
        axes.set_xscale("log", base=2)
        axes.set_xticks(sorted(places), [f"{place:g}" for place in sorted(places)])
    axes.set(xlabel=_label(panel.x), ylabel=_label(panel.y))
    axes.legend(fontsize=8)


def _dots(axes: Axes, panel: Panel, lines: dict[str, list[list[Row]]]) -> None:
    for name, (point,) in lines.items():
        axes.plot([row[panel.y] for row in point], [name] * len(point), "o", color="C0", alpha=0.35)
        axes.plot(_mean(point, panel.y), name, "|", color="C0", markersize=16, markeredgewidth=2)
    axes.set(xlabel=f"{_label(panel.y)} (a dot for each seed)", ylim=(len(lines) - 0.5, -0.5))
