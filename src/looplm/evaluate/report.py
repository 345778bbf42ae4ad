"""A sweep's reports as a table, and as a plot of quality against time."""

import math
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text
lazy from matplotlib import rc_context
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from looplm.evaluate.sweep import Report
from looplm.util.atomic import creating, require_unused
from looplm.util.errors import LooplmError

_AXES = (
    "model",
    "dtype",
    "quantize",
    "cache_dtype",
    "kv",
    "halting",
    "exit_threshold",
    "adaptive_contrast",
    "contrast",
    "strategy",
    "loops",
    "samples",
)
_PLOT_FORMATS = (".png", ".svg", ".pdf")


def _varying(reports: Sequence[Report]) -> list[str]:
    def values(*axes: str) -> int:
        return len({tuple(report[axis] for axis in axes) for report in reports})

    implied = "dtype" if values("quantize", "dtype") == values("quantize") else None
    return [axis for axis in _AXES if values(axis) > 1 and axis != implied]


def _estimate(report: Report, name: str, sign: str = "") -> str:
    if name not in report:
        return ""
    value = report[name]
    interval = report[f"{name}_interval"]
    style = ".4f" if abs(value) < 1e4 else ".3e"
    if interval and math.isclose(value - interval[0], interval[1] - value, rel_tol=1e-6):
        return f"{value:{sign}{style}} \u00b1{interval[1] - value:{style}}"
    return f"{value:{sign}{style}}" + (f" [{interval[0]:{style}}, {interval[1]:{style}}]" if interval else "")


def _time(report: Report) -> tuple[str, float]:
    """One clock for a whole sweep: if any setting generated text, they all did."""
    if "generated" in report and "equal_time" not in report:
        return "ms a token", report["generated"]["ms_per_token"]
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


def _tokenizers_differ(reports: Sequence[Report]) -> bool:
    """Then a loss for each token is not of the same thing, and only bits per byte are."""
    return "loss" in reports[0] and len({report["tokens"] for report in reports}) > 1


def table(reports: Sequence[Report]) -> Table:
    lines = [line for report in reports for line in _lines(report, _varying(reports))]
    columns = [name for name in lines[0] if any(line[name] for line in lines)]
    if _tokenizers_differ(reports):
        columns.remove("loss")
    return _table(columns, lines)


def equal_time_table(reports: Sequence[Report]) -> Table | None:
    """More loops beside more samples: for each time, the most samples that each depth can have within it."""
    others = [axis for axis in _varying(reports) if axis not in ("loops", "samples")]
    lines: list[dict[str, str]] = []
    timed = [report for report in reports if report.get("equal_time")]
    for report in sorted(timed, key=lambda each: ([str(each[axis]) for axis in others], each["seconds"])):
        line = {axis: str(report[axis]) for axis in others} | {"within seconds": f"{report['seconds']:.2f}"}
        cells = {each["loops"]: f"{each['accuracy']:.3f} (x{each['samples']})" for each in report["equal_time"]}
        depths = sorted({each["loops"] for each in timed})
        lines.append(line | {f"{depth} loop{'s' if depth > 1 else ''}": cells.get(depth, "") for depth in depths})
    return _table(list(lines[0]), lines) if lines else None


def _table(columns: list[str], lines: list[dict[str, str]]) -> Table:
    shown = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for line in lines:
        shown.add_row(*(Text(line[name]) for name in columns))
    return shown


def caption(reports: Sequence[Report]) -> str:
    """What the table's lines have in common."""
    first = reports[0]
    common = [
        axis for axis in _AXES[1:] if first[axis] is not None and all(each[axis] == first[axis] for each in reports)
    ]
    parts = [f"{first['problems']:,} problems of {first['task']}" if "task" in first else f"{first['bytes']:,} bytes"]
    if "context" in first:
        parts[0] += f" in a context of {first['context']:,} tokens"
    if _tokenizers_differ(reports):
        parts.append("the models' tokens differ, so only bits per byte compare them")
    if common:
        parts.append(", ".join(f"{axis} {first[axis]}" for axis in common))
    parts += [f"{name} {reports[-1][name]}" for name in ("verifier", "budget") if reports[-1].get(name)]
    parts += [f"on {' and '.join(dict.fromkeys(report['device'] for report in reports))}"]
    policies = dict.fromkeys(report["prefill"].partition(",")[0] for report in reports if report["prefill"])
    parts += [f"prefill: {' or '.join(policies)}"] if policies else []
    parts += ["intervals are 95%"]
    if "generated" in first:
        parts += [f"time, KL and top token are from {first['generated']['tokens']} generated tokens"]
    return "; ".join(parts)


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in _PLOT_FORMATS:
        raise LooplmError(f"a plot's name ends in one of {', '.join(_PLOT_FORMATS)}, and {path} does not")
    require_unused(path)


def plot(reports: Sequence[Report], path: Path) -> None:
    """A line joins the settings that differ only in the last axis swept."""
    *others, last = _varying(reports) or ["loops"]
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
            axes.set(xlabel=_time(reports[0])[0], ylabel=title)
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
    times = [_time(point)[1] for point in points]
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
