"""What follows from a node's last prediction: its token, and the end of the guesses that said otherwise."""

import numpy as np

from looplm.engine.runner import Prediction
from looplm.engine.sequence import Token

_NOT_FINITE = "the model's logits are not finite: its weights are damaged, or its state has overflowed at this depth"


def conclude(prediction: Prediction) -> None:
    node, tokens, _, logits = prediction
    sequence, request = node.sequence, node.sequence.request
    if tokens[0] < 0:
        node.error = _NOT_FINITE
    token, count = tokens[0], request.logprobs
    if not node.predicts_new:
        token, count = request.prompt[node.position + 1], request.prompt_logprobs
    scores = None if count is None or logits is None or node.error else _logprobs(logits, token, count)
    node.next = Token(token, node.loop, scores)
    wrong = [node.children.pop(guess) for guess in list(node.children) if guess != token]
    for guess in wrong:  # which grows by their descendants
        wrong += guess.children.values()
        sequence.cache.roll_back(guess)
        sequence.guess_room += guess.state is not None
        guess.children, guess.state, guess.dropped = {}, None, True
    for child in node.children.values():
        child.chance = 1.0


def log_total(shifted: np.ndarray) -> np.float64:
    """The log-sum-exp of one row of logits, whose largest is 0."""
    return np.log(np.exp(shifted).sum(dtype=np.float64))


def _logprobs(logits: np.ndarray, token: int, count: int) -> dict[int, float]:
    """The token's own, then the likeliest tokens', as the model gives them: before penalties and temperature."""
    shifted = logits - logits.max()
    total = log_total(shifted)
    best = [int(shifted.argmax())] if count == 1 else []
    if count > 1:
        best = np.argpartition(-shifted, min(count, len(shifted) - 1))[:count].tolist()
    return {each: float(shifted[each] - total) for each in [token, *sorted(best, key=lambda each: -shifted[each])]}
