"""A sweep's reports as a table, and as a plot of quality against time."""

import os
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text

from looplm.errors import LooplmError
from looplm.evaluate.sweep import Report
from looplm.files import replacing

_AXES = ("model", "dtype", "quantize", "kv", "halting", "exit_threshold", "loops")
_PLOT_FORMATS = (".png", ".svg", ".pdf")


def _varying(reports: Sequence[Report]) -> list[str]:
    return [axis for axis in _AXES if len({report[axis] for report in reports}) > 1]


def _estimate(report: Report, name: str, sign: str = "") -> str:
    if name not in report:
        return ""
    interval = report[f"{name}_interval"]
    style = f"{sign}.4f" if abs(report[name]) < 1e4 else ".3e"
    return f"{report[name]:{style}}" + (f" [{interval[0]:{style}}, {interval[1]:{style}}]" if interval else "")


def _time(report: Report) -> tuple[str, float]:
    """One clock for a whole sweep: if any setting generated text, they all did."""
    if "generated" in report:
        return "ms per generated token", report["generated"]["ms_per_token"]
    return "seconds", report["seconds"]


def _lines(report: Report, axes: list[str]) -> list[dict[str, str]]:
    """The harness has many metrics with long names, so there each gets a line."""
    setting = {axis.replace("_", " "): str("none" if report[axis] is None else report[axis]) for axis in axes}
    clock, time = _time(report)
    generated = report.get("generated", {})
    rest = {
        "change": _estimate(report, "change", "+"),
        "mean depth": f"{report['mean_depth']:.2f}",
        clock: f"{time:.2f}",
    }
    rest |= {
        "KL": _estimate(generated, "kl"),
        "same top token": f"{generated['agreement']:.1%}" if "kl" in generated else "",
    }
    if "harness" in report:
        return [setting | {"metric": name, "value": _estimate(report, name)} | rest for name in report["metrics"]]
    return [setting | {name: _estimate(report, name) for name in report["metrics"]} | rest]


def table(reports: Sequence[Report]) -> Table:
    lines = [line for report in reports for line in _lines(report, _varying(reports))]
    columns = [name for name in lines[0] if any(line[name] for line in lines)]
    shown = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for line in lines:
        shown.add_row(*(Text(line[name]) for name in columns))
    return shown


def caption(reports: Sequence[Report]) -> str:
    first, varying = reports[0], _varying(reports)
    fixed = [f"{axis} {first[axis]}" for axis in _AXES[1:] if axis not in varying and first[axis] is not None]
    size = f"{first['problems']:,} problems of {first['task']}" if "task" in first else f"{first['bytes']:,} bytes"
    prefill = " or ".join(dict.fromkeys(report["prefill"] for report in reports))
    return f"{size}; {', '.join(fixed)}; prefill: {prefill}. In brackets: 95% confidence."


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in _PLOT_FORMATS:
        raise LooplmError(f"a plot's name ends in one of {', '.join(_PLOT_FORMATS)}, and {path} does not")
    if os.path.lexists(path):
        raise LooplmError(f"{path} exists already; choose another name, or remove it")
    if not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
        raise LooplmError(f"cannot write {path}: {path.parent} is not a folder that can be written to")


def plot(reports: Sequence[Report], path: Path) -> None:
    """A line joins the settings that differ only in the last axis swept."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    *others, last = _varying(reports) or ["loops"]
    # Models with different tokenizers can be compared only by the byte.
    metric = "bits_per_byte" if "bits_per_byte" in reports[0] else reports[0]["metrics"][0]
    lines: dict[str, list[Report]] = {}
    for report in reports:
        lines.setdefault(", ".join(_label(report, axis) for axis in others), []).append(report)
    with rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(7.5, 4.8), layout="constrained")
        axes = figure.subplots()
        for label, points in lines.items():
            times, values = [_time(point)[1] for point in points], [point[metric] for point in points]
            intervals = [point[f"{metric}_interval"] or (point[metric],) * 2 for point in points]
            errors = [
                [abs(value - ends[side]) for value, ends in zip(values, intervals, strict=True)] for side in (0, 1)
            ]
            axes.errorbar(times, values, errors, marker="o", capsize=3, elinewidth=0.7, label=label)
            for point, time, value in zip(points, times, values, strict=True):
                depth = "" if point["mean_depth"] == point["loops"] else f"\ndepth {point['mean_depth']:.2f}"
                axes.annotate(
                    _label(point, last) + depth, (time, value), (5, 5), textcoords="offset points", fontsize=8
                )
        axes.set(xlabel=_time(reports[0])[0], ylabel=f"{metric.replace('_', ' ')}, with 95% intervals")
        axes.margins(x=0.15)
        axes.grid(alpha=0.3)
        if others:
            axes.legend(fontsize=8)
        try:
            with replacing(path) as partial:
                figure.savefig(partial, format=path.suffix[1:].lower(), dpi=130)
        except OSError as error:
            raise LooplmError(f"cannot write {path}: {error.strerror}") from error


def _label(report: Report, axis: str) -> str:
    named = axis in ("loops", "exit_threshold")
    return f"{axis.replace('_', ' ')} {report[axis]}" if named else str(report[axis] or "unquantised")
