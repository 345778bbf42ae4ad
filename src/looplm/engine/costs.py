"""What speculation measures as it runs: how long passes take, and how often each kind of guess is right."""

from collections.abc import Hashable


class Cost:
    """seconds = fixed + per_row * rows, fitted to recent passes. Where rows are costly, `fixed` comes out near 0."""

    _MEMORY = 0.98
    _PRIOR_SHARE, _PRIOR_WEIGHT = 0.04, 0.1  # a row's share of a pass, which stands while the row count does not vary

    def __init__(self) -> None:
        self.fixed = self.per_row = 0.0
        self._weight = self._rows = self._seconds = self._variance = self._covariance = 0.0

    def observe(self, rows: int, seconds: float) -> None:
        if self._weight:  # a stall says nothing about rows
            seconds = min(seconds, 1.5 * (self.fixed + self.per_row * rows) * max(1, rows / self._rows))
        self._weight = self._MEMORY * self._weight + 1
        rate, more_rows, more_seconds = 1 / self._weight, rows - self._rows, seconds - self._seconds
        self._rows += rate * more_rows
        self._seconds += rate * more_seconds
        self._variance = (1 - rate) * (self._variance + rate * more_rows**2)
        self._covariance = (1 - rate) * (self._covariance + rate * more_rows * more_seconds)
        doubt = self._PRIOR_WEIGHT + 8 * rate
        slope = (self._covariance + doubt * self._PRIOR_SHARE * self._seconds) / (self._variance + doubt)
        self.per_row = min(max(slope, 0.01 * self._seconds / self._rows), self._seconds / self._rows)
        self.fixed = self._seconds - self.per_row * self._rows


class Rates:
    """How often guesses of each kind were right lately."""

    _MEMORY, _PRIOR_WEIGHT = 0.99, 3

    def __init__(self) -> None:
        self._counts: dict[Hashable, tuple[float, float]] = {}

    def estimate(self, kind: Hashable, prior: float) -> float:
        hits, trials = self._counts.get(kind, (0, 0))
        return (hits + self._PRIOR_WEIGHT * prior) / (trials + self._PRIOR_WEIGHT)

    def observe(self, kind: Hashable, hit: bool) -> None:
        hits, trials = self._counts.get(kind, (0, 0))
        self._counts[kind] = self._MEMORY * hits + hit, self._MEMORY * trials + 1
