"""A comparison as one plot: the same curves against steps, FLOPs and time."""

import io
import itertools
import math
import os
import textwrap
import warnings
from pathlib import Path
from statistics import fmean

lazy from matplotlib import rc_context
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure
lazy from matplotlib.lines import Line2D
lazy from matplotlib.ticker import MaxNLocator
lazy from matplotlib.typing import LineStyleType

from looplm.experiments.comparison import Comparison
from looplm.experiments.history import History
from looplm.experiments.text import METRIC_NAMES, row_name
from looplm.util.atomic import creating

_MOST_POINTS = 150  # on a curve; neighbouring steps are averaged
_COLOURS = 10
_DASHES: tuple[LineStyleType, ...] = ("-", "--", ":", "-.")
_LEGEND_LETTERS = 130  # across the figure


def write_plot(comparison: Comparison, path: Path) -> None:
    """`path` must be new."""
    content = _drawn(comparison, path.suffix[1:].lower())
    with creating(path) as partial:
        partial.write_bytes(content)


def add_plot(comparison: Comparison, folder: Path) -> Path:
    """As compare.png, or if another file has that name as compare-2.png, and so on. None is replaced."""
    content = _drawn(comparison, "png")
    paths = (folder / ("compare.png" if number == 1 else f"compare-{number}.png") for number in itertools.count(1))
    path = next(each for each in paths if not os.path.lexists(each) or _holds(each, content))
    if not path.exists():
        with creating(path) as partial:
            partial.write_bytes(content)
    return path


def _holds(path: Path, content: bytes) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK) and path.read_bytes() == content


def _drawn(comparison: Comparison, file_format: str) -> bytes:
    content = io.BytesIO()
    with rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():  # names are not TeX
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure(comparison).savefig(content, format=file_format, dpi=130)
    return content.getvalue()


def figure(comparison: Comparison) -> Figure:
    """A colour for each row of the table, and a line for each of its seeds."""
    runs = [run for row in comparison.rows for run in row.runs]
    longest = max(run.points[-1].seconds for run in runs)
    unit, seconds = ("hours", 3600) if longest > 7200 else ("minutes", 60) if longest > 120 else ("seconds", 1)
    panels = {"steps": ("steps", 1), "flops": ("FLOPs", 1), "seconds": (f"{unit} in steps", seconds)}
    if all(run.points[-1].flops is None for run in runs):
        del panels["flops"]
    names = [textwrap.fill(row_name(row), _LEGEND_LETTERS) for row in comparison.report()["runs"]]
    across = max(1, min(len(names), _LEGEND_LETTERS // (8 + max(map(len, names)))))
    legend_lines = math.ceil(sum(1 + name.count("\n") for name in names) / across)

    made = Figure((12, 3.8 + 0.23 * legend_lines), layout="constrained")
    styles = [_style(index) for index in range(len(names))]
    for axes, (key, (label, scale)) in zip(made.subplots(1, len(panels), sharey=True), panels.items(), strict=True):
        for row, style in zip(comparison.rows, styles, strict=True):
            for run in row.runs:
                _draw(axes, run, comparison.metric, key, scale, style)
        axes.set_xlabel(label)
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=key == "steps"))
        axes.grid(alpha=0.3)
    made.axes[0].set_ylabel(METRIC_NAMES[comparison.metric])
    handles = [Line2D([], [], color=colour, linestyle=dashes) for colour, dashes in styles]
    made.legend(handles, names, loc="outside lower center", ncols=across, frameon=False)
    return made


def _style(index: int) -> tuple[str, LineStyleType]:
    return f"C{index % _COLOURS}", _DASHES[index // _COLOURS % len(_DASHES)]


def _draw(axes: Axes, run: History, metric: str, key: str, scale: float, style: tuple[str, LineStyleType]) -> None:
    points = [point for point in run.measured(metric) if getattr(point, key) is not None]
    if not points:
        return
    groups = list(itertools.batched(points, math.ceil(len(points) / _MOST_POINTS), strict=False))
    spent = [fmean(getattr(point, key) for point in group) / scale for group in groups]
    values = [fmean(point.figures[metric] for point in group) for group in groups]
    colour, dashes = style
    marker = "o" if len(groups) < 30 else ""
    axes.plot(spent, values, color=colour, linestyle=dashes, linewidth=1.2, marker=marker, markersize=3)
