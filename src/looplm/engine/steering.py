"""Changes to a row's logits before sampling: penalties, biases and constraints.

Each depends only on the tokens up to that row, guesses included, so speculation still changes nothing.
"""

import numpy as np

from looplm.engine.sequence import Node, Steering

FORBIDDEN = -1e30  # finite, since the sampler takes any other logit for a fault of the model


def steer(node: Node, steering: Steering, logits: np.ndarray) -> None:
    if (steering.repetition, steering.frequency, steering.presence) != (1, 0, 0):
        sequence, known = node.sequence, len(node.sequence.tokens)
        text = np.array(sequence.tokens + [each.token for each in node.uncommitted_line() if each.position >= known])
        seen = logits[text]
        logits[text] = np.where(seen > 0, seen / steering.repetition, seen * steering.repetition)
        generated, counts = np.unique(text[len(sequence.request.prompt) :], return_counts=True)
        logits[generated] -= steering.frequency * counts + steering.presence
    if steering.bias:
        logits[list(steering.bias)] += list(steering.bias.values())
    if steering.constraint:
        _constrain(node, steering, len(logits))
        if node.allowed is not None:
            allowed = node.allowed[: len(logits)]
            np.putmask(logits[: len(allowed)], ~allowed, FORBIDDEN)
            logits[len(allowed) :] = FORBIDDEN


def _constrain(node: Node, steering: Steering, vocab: int) -> None:
    """Give a node its constraint's state and mask. A failure matters only if the node turns out to be no guess."""
    if node.constraint or node.error:
        return
    parent = None if node.in_prompt else node.parent
    if parent:
        _constrain(parent, steering, vocab)
        if parent.error or (parent.allowed is not None and not parent.allowed[node.token : node.token + 1].any()):
            node.error = "the constraint forbids an earlier token"
            return
    try:
        state = parent.constraint.after(node.token) if parent and parent.constraint else steering.constraint
        assert state
        node.constraint, node.allowed = state, state.allowed()
        if node.allowed is not None and not node.allowed[:vocab].any():
            node.error = "the constraint allows no token"
    except Exception as error:  # it is the caller's code, and must not take other sequences with it
        node.error = " ".join(str(error).split()) or repr(error)
