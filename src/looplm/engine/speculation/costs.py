"""How long a pass or a read of the head takes, for a number of rows. It is measured as the engine runs."""


class Cost:
    """seconds = fixed + per_row * rows, fitted to recent passes. Where rows are costly, `fixed` comes out near 0."""

    _MEMORY = 0.98
    _PRIOR_SHARE = 0.04  # a row's share of a pass, which stands while the row count does not vary
    _PRIOR_WEIGHT = 0.1

    def __init__(self) -> None:
        self.fixed = 0.0
        self.per_row = 0.0
        # Moving means and moments of the observations.
        self._weight = 0.0
        self._rows = 0.0
        self._seconds = 0.0
        self._variance = 0.0
        self._covariance = 0.0

    def observe(self, rows: int, seconds: float) -> None:
        if self._weight:  # a stall says nothing about rows
            seconds = min(seconds, 1.5 * (self.fixed + self.per_row * rows) * max(1, rows / self._rows))
        self._weight = self._MEMORY * self._weight + 1
        rate = 1 / self._weight
        more_rows = rows - self._rows
        more_seconds = seconds - self._seconds
        self._rows += rate * more_rows
        self._seconds += rate * more_seconds
        self._variance = (1 - rate) * (self._variance + rate * more_rows**2)
        self._covariance = (1 - rate) * (self._covariance + rate * more_rows * more_seconds)
        doubt = self._PRIOR_WEIGHT + 8 * rate
        slope = (self._covariance + doubt * self._PRIOR_SHARE * self._seconds) / (self._variance + doubt)
        self.per_row = min(max(slope, 0.01 * self._seconds / self._rows), self._seconds / self._rows)
        self.fixed = self._seconds - self.per_row * self._rows


class Costs:
    def __init__(self) -> None:
        self.loop = Cost()  # a pass over the looped weights
        self.read = Cost()  # a read of the head that gives a final token
        self.draft = Cost()  # a read for drafts alone, which may need only a shortlist
