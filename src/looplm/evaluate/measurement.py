"""What a benchmark gives for one setting, with 95% confidence intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

lazy from looplm.evaluate.setting import Setting

type Interval = tuple[float, float]

Z = 1.96
_BATCHES = 20
_T = 2.093  # Student's t for one fewer degrees of freedom


class Score(NamedTuple):
    name: str
    value: float
    interval: Interval | None  # None where there is too little data for one


@dataclass
class Measurement:
    scores: list[Score]  # the first is the headline
    facts: dict[str, Any]  # reported as they are
    mean_depth: float
    seconds: float
    prompts: list[list[int]]  # some of the benchmark's own, to generate from
    values: np.ndarray | None = None  # the headline for each token or problem, to compare settings pair by pair


class Benchmark(Protocol):
    def prepare(self, settings: Sequence[Setting]) -> None:
        """Settle what all these are measured on, before any of them is."""

    def measure(self, model: Any, settings: Sequence[Setting], seed: int, /) -> list[Measurement]:
        """For settings that differ only in depth. `model` is an `LLM`, or for grids a `GridSolver`."""


def mean_interval(values: np.ndarray) -> Interval | None:
    """From the means of long stretches, since the tokens of one passage are not independent."""
    if len(values) < _BATCHES:
        return None
    means = [part.mean(dtype=np.float64) for part in np.array_split(values, _BATCHES)]
    mean = float(values.mean(dtype=np.float64))
    margin = _T * float(np.std(means, ddof=1)) / math.sqrt(_BATCHES)
    return mean - margin, mean + margin


def share_interval(share: float, count: int) -> Interval:
    """Wilson's, which stays honest near 0 and 1."""
    weight = Z**2 / count
    centre = share + weight / 2
    margin = math.sqrt(weight * (share * (1 - share) + weight / 4))
    return max(0.0, (centre - margin) / (1 + weight)), min(1.0, (centre + margin) / (1 + weight))
