"""Taps: how scoring, tuning and drafters see inside a sequence's loops."""

from collections.abc import Collection

import numpy as np

lazy from looplm.ops.backend import Array


class Tap:
    """Set `sequence.tap` to a subclass before the sequence is added. Its methods run within the engine's step.

    Loops count from 1. Tokens that come from the prefix cache are not run, and so are not seen.
    """

    state_loops: Collection[int] = ()
    logit_loops: Collection[int] = ()
    reads_visits = False

    def on_states(self, position: int, states: dict[int, Array]) -> None:
        """A committed token's state after each of `state_loops` that it ran. Copy what you keep."""

    def on_visits(self, position: int, states: Array) -> None:
        """With `reads_visits`: a committed token's outputs of the visits given to `Engine.expose`, side by side."""

    def on_logits(self, position: int, loop: int, logits: np.ndarray) -> None:
        """What a token predicts, at each position from the request's `first_read` on. Copy what you keep.

        With any `logit_loops`, it is called when the token leaves the loop. Where `Engine.reads_early_loops`, it is
        also called after each of those loops before that. A pre-empted sequence may repeat a call.
        """
