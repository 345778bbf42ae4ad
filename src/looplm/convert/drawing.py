"""A search's map, as text, as a picture and as data."""

import math
from bisect import bisect
from collections.abc import Iterator
from typing import Any

import numpy as np
lazy from matplotlib.colors import LogNorm
lazy from matplotlib.figure import Figure

from looplm.convert.search import RepeatMap
from looplm.convert.windows import Window

_BANDS = (0.03, 0.1, 0.3, 1)  # nats
_SHADES = ".-+*#"
_CHOSEN = "@"
_LABELLED_EVERY = 5  # columns
_COLOURED = (0.01, 3)  # nats


def map_text(found: RepeatMap) -> str:
    """A row for each length, and a column for each first block."""
    starts = _starts(found)
    labels = "".join(f"{start:<{2 * _LABELLED_EVERY}}" for start in starts[::_LABELLED_EVERY])
    lines = [f"Divergence from the source at {found.loops} loops, in nats, on {found.screened_tokens} tokens"]
    for damped, lengths in _panels(found):
        lines += ["", f"{'damped' if damped else 'plain':<7}from block {labels}"]
        for length in lengths:
            cells = (_shade(found, Window(start, length, damped)) for start in starts)
            lines.append(f"{length:>10} {'block' if length == 1 else 'blocks':<7}{' '.join(cells)}")
    bands = [f"{shade} under {band:g}" for shade, band in zip(_SHADES, _BANDS, strict=False)]
    lines += ["", "   ".join([*bands, f"{_SHADES[-1]} more", f"{_CHOSEN} chosen"])]
    lines += ["", f"Rise in loss, on {found.measured_tokens:,} tokens"]
    for window, cost in found.costs.items():
        lines.append(f"{_CHOSEN if window == found.chosen else ' '} {cost:+.3f}  {window}")
    return "\n".join(line.rstrip() for line in lines)


def map_figure(found: RepeatMap) -> Figure:
    starts = _starts(found)
    panels = list(_panels(found))
    figure = Figure((9, 1 + 2.4 * len(panels)), layout="constrained")
    all_axes = figure.subplots(len(panels), 1, squeeze=False)[:, 0]
    for axes, (damped, lengths) in zip(all_axes, panels, strict=True):
        cells = [
            [found.divergences.get(Window(start, length, damped), np.nan) for start in starts] for length in lengths
        ]
        image = axes.imshow(np.clip(cells, *_COLOURED), "viridis_r", LogNorm(*_COLOURED), aspect="auto", origin="lower")
        axes.set_xticks(range(len(starts)), map(str, starts), fontsize="small")
        axes.set_yticks(range(len(lengths)), map(str, lengths))
        axes.set(title="damped" if damped else "plain", xlabel="first block", ylabel="blocks repeated")
        if found.chosen.damped == damped:
            axes.plot(starts.index(found.chosen.start), lengths.index(found.chosen.length), "r*", markersize=12)
    figure.colorbar(image, ax=all_axes, label="divergence from the source, in nats", extend="both")
    figure.suptitle(f"{found.loops} loops of {found.chosen}: loss {found.costs[found.chosen]:+.3f} nats")
    return figure


def map_entries(found: RepeatMap) -> list[dict[str, Any]]:
    """For JSON, which has no infinity."""
    return [
        {
            "prelude": window.start,
            "core": window.length,
            "damped": window.damped,
            "divergence": divergence if math.isfinite(divergence) else None,
            "cost": found.costs.get(window),
        }
        for window, divergence in found.divergences.items()
    ]


def _starts(found: RepeatMap) -> list[int]:
    return sorted({window.start for window in found.divergences})


def _panels(found: RepeatMap) -> Iterator[tuple[bool, list[int]]]:
    """Whether it is the damped one, and its lengths."""
    for damped in (False, True):
        lengths = sorted({window.length for window in found.divergences if window.damped == damped})
        if lengths:
            yield damped, lengths


def _shade(found: RepeatMap, window: Window) -> str:
    if window == found.chosen:
        return _CHOSEN
    return _SHADES[bisect(_BANDS, found.divergences[window])] if window in found.divergences else " "
