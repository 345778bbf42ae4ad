"""A sweep's reports as a plot of quality against time."""

from collections.abc import Sequence
from pathlib import Path

lazy from matplotlib import rc_context
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from looplm.evaluate.report import time_of, varying_axes
from looplm.evaluate.sweep import Report
from looplm.util.atomic import creating, require_unused
from looplm.util.errors import LooplmError

_PLOT_FORMATS = (".png", ".svg", ".pdf")


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in _PLOT_FORMATS:
        raise LooplmError(f"a plot's name ends in one of {', '.join(_PLOT_FORMATS)}, and {path} does not")
    require_unused(path)


def plot(reports: Sequence[Report], path: Path) -> None:
    """A line joins the settings that differ only in the last axis swept."""
    *others, last = varying_axes(reports) or ["loops"]
    labels = [", ".join(_label(report, axis) for axis in others) for report in reports]
    # Models with different tokenizers can be compared only by the byte.
    metric = "bits_per_byte" if "bits_per_byte" in reports[0] else reports[0]["metrics"][0]
    paired = "model" not in (*others, last) and any(report.get("change_interval") for report in reports)
    panels = {metric.replace("_", " "): [_quality(report, metric, paired) for report in reports]}
    if any("kl" in report.get("generated", {}) for report in reports):
        title = "KL from the exact model, on generated text"
        panels[title] = [_quality(report["generated"], "kl") for report in reports]
    with rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(2 + 4.5 * len(panels), 4.8), layout="constrained")
        for axes, title in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
            for label in dict.fromkeys(labels):
                line = [index for index in range(len(reports)) if labels[index] == label]
                _draw_line(axes, label, last, [reports[n] for n in line], [panels[title][n] for n in line])
            axes.set(xlabel=time_of(reports[0])[0], ylabel=title)
            axes.margins(0.12)
            axes.grid(alpha=0.3)
        bars = "the change from the deepest exact setting" if paired else "each point"
        depths = " (mean depth)" if any(report["mean_depth"] != report["loops"] for report in reports) else ""
        figure.suptitle(f"Labels: {last.replace('_', ' ')}{depths}. Bars: 95% intervals of {bars}.", fontsize=9)
        if others:
            figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, fontsize=8)
        with creating(path) as partial:
            figure.savefig(partial, format=path.suffix[1:].lower(), dpi=130)


def _draw_line(
    axes: Axes, label: str, axis: str, points: list[Report], qualities: list[tuple[float, float, float]]
) -> None:
    """Each point is marked with its value of `axis`."""
    times = [time_of(point)[1] for point in points]
    values, *errors = zip(*qualities, strict=True)
    axes.errorbar(times, values, errors, marker="o", capsize=3, elinewidth=0.7, label=label)
    for point, time, value in zip(points, times, values, strict=True):
        text = "none" if point[axis] is None else str(point[axis])
        if point["mean_depth"] != point["loops"]:
            text += f" ({point['mean_depth']:.1f})"
        axes.annotate(text, (time, value), (5, 5), textcoords="offset points", fontsize=8)


def _quality(report: Report, metric: str, paired: bool = False) -> tuple[float, float, float]:
    """A value, and how far its interval reaches below and above it."""
    value = report.get(metric, 0.0)
    if paired:  # the change is in the first metric, of which the others are multiples
        low, high = report.get("change_interval") or (0, 0)
        margin = (high - low) / 2 * (value / report["loss"] if "loss" in report else 1)
        return value, margin, margin
    low, high = report.get(f"{metric}_interval") or (value, value)
    return value, abs(value - low), abs(high - value)


def _label(report: Report, axis: str) -> str:
    return report[axis] if axis == "model" else f"{axis.replace('_', ' ')} {report[axis]}".lower()
