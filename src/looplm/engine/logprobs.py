"""Log probabilities, as the model gives them: before penalties and temperature."""

import numpy as np


def log_total(shifted: np.ndarray) -> np.float64:
    """The log-sum-exp of one row of logits, whose largest is 0."""
    return np.log(np.exp(shifted).sum(dtype=np.float64))


def top_logprobs(logits: np.ndarray, token: int, count: int) -> dict[int, float]:
    """The token's own, then those of the `count` likeliest tokens."""
    shifted = logits - logits.max()
    total = log_total(shifted)
    best = []
    if count == 1:
        best = [int(shifted.argmax())]
    elif count > 1:
        best = np.argpartition(-shifted, min(count, len(shifted) - 1))[:count].tolist()
        best.sort(key=lambda each: -shifted[each])
    return {each: float(shifted[each] - total) for each in [token, *best]}
