"""Changes to a row's logits before sampling: penalties, biases and constraints.

Each depends only on the tokens up to that row, guesses included, so speculation still changes nothing.
"""

from typing import NamedTuple

import numpy as np

from looplm.engine.node import Node, Progress
from looplm.engine.sequence import Constraint, Steering
from looplm.ops.backend import Array, Backend

FORBIDDEN = -1e30  # finite, since the sampler takes any other logit for a fault of the model


class Mask(NamedTuple):
    constraint: Constraint  # after a node's token
    allowed: np.ndarray | None  # what it says may come next


def steer_rows(nodes: list[Node], logits: Array, backend: Backend) -> list[np.ndarray]:
    """Steer each node's row of `logits` in place. Returns the rows as they were, on the host."""
    rows = list(backend.download(logits))
    for index, node in enumerate(nodes):
        steering = node.sequence.request.steering
        if steering and node.predicts_new and node.progress is not Progress.DROPPED:
            steered = rows[index]
            rows[index] = steered.copy()
            _steer(node, steering, steered)
            logits[index] = backend.upload(steered)
    return rows


def _steer(node: Node, steering: Steering, logits: np.ndarray) -> None:
    if (steering.repetition, steering.frequency, steering.presence) != (1, 0, 0):
        _penalize(node, steering, logits)
    if steering.bias:
        tokens, amounts = node.sequence.bias
        logits[tokens] += amounts
    if steering.constraint is not None:
        _give_mask(node, steering.constraint, len(logits))
        if node.mask and node.mask.allowed is not None:
            allowed = node.mask.allowed
            np.putmask(logits[: len(allowed)], ~allowed, FORBIDDEN)
            logits[len(allowed) :] = FORBIDDEN


def _penalize(node: Node, steering: Steering, logits: np.ndarray) -> None:
    sequence = node.sequence
    text = np.array(sequence.tokens + [guess.token for guess in node.guessed_line()])
    seen = logits[text]
    logits[text] = np.where(seen > 0, seen / steering.repetition, seen * steering.repetition)
    generated, counts = np.unique(text[len(sequence.request.prompt) :], return_counts=True)
    logits[generated] -= steering.frequency * counts + steering.presence


def _give_mask(node: Node, initial: Constraint, vocab: int) -> None:
    """Set `node.mask`, or else `node.error`, which matters only if the node turns out to be no guess."""
    if node.mask or node.error:
        return
    before = node.sequence.constraint
    if node.is_guess and node.parent:
        _give_mask(node.parent, initial, vocab)
        if not node.parent.mask or not _allows(node.parent.mask, node.token):
            node.error = "the constraint forbids an earlier token"
            return
        before = node.parent.mask.constraint
    try:
        constraint = initial if before is None else before.after(node.token)
        node.mask = Mask(constraint, _checked(constraint.allowed(), vocab))
    except Exception as error:  # it is the caller's code, and must not take other sequences with it
        node.error = " ".join(str(error).split()) or repr(error)


def _allows(mask: Mask, token: int) -> bool:
    return mask.allowed is None or bool(mask.allowed[token : token + 1].any())


def _checked(given: object, vocab: int) -> np.ndarray | None:
    if given is None:
        return None
    allowed = np.asarray(given)
    if allowed.ndim != 1 or allowed.dtype != np.bool_:
        raise ValueError(f"a constraint's allowed() must give one boolean for each token id, not {given!r:.60}")
    if not allowed[:vocab].any():
        raise ValueError("the constraint allows no token")
    return allowed[:vocab]
