"""Fits maps from early loops to the last, on states that the engine computes anyway."""

from collections.abc import Iterator
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor

from looplm.engine.programs import HEAD_ROWS, PASS_ROWS, Readout
from looplm.engine.runner import Runner
from looplm.engine.speculation import ridge
from looplm.engine.taps import Tap
from looplm.ops.backend import Array

_LOOPS = (1, 2, 4, 8)  # each may get a map
_GOOD_ENOUGH = 0.6  # a loop that agrees this often with the last was trained to predict, and needs no map
_FIRST_TOKENS = 128
_MOST_TOKENS = 4096
_TRIAL_TOKENS = 32
_TIME_SHARE = 0.05  # of decoding, that fitting may add


class Trial(NamedTuple):
    """The rank that a loop's drafts give the last loop's favourite, for each token that the fit has not seen."""

    plain: Tensor
    mapped: Tensor | None = None
    state_map: ridge.StateMap | None = None

    @property
    def helps(self) -> bool:
        return self.mapped is not None and bool((1 / (1 + self.mapped)).mean() > (1 / (1 + self.plain)).mean())


def can_fit(runner: Runner) -> bool:
    """A coda would have to run for each trial, and a rule that reads logits needs the true ones."""
    spec = runner.spec
    return bool(runner.core and spec.loops > 1 and not runner.coda and not spec.halting.reads_logits)


class Fitter(Tap):
    def __init__(self, runner: Runner, readout: Readout, most_tokens: int = _MOST_TOKENS) -> None:
        self._runner = runner
        self._readout = readout
        self._most_tokens = most_tokens
        self._last = runner.spec.loops
        self._states: dict[int, list[Array]] = {loop: [] for loop in (*_LOOPS, self._last) if loop <= self._last}
        self.state_loops = set(self._states)
        self._fitted_on = 0  # tokens
        self._has_maps = False
        self._seconds_a_token = 0.0  # that the last fit took
        self._worked = 0.0  # seconds of decoding since then

    @property
    def tokens(self) -> int:
        return len(self._states[self._last])

    @property
    def is_done(self) -> bool:
        return len(self._states) == 1 or self._fitted_on == self._most_tokens

    def on_states(self, position: int, states: dict[int, Array]) -> None:
        """A text's first state is unlike any other, and is left out."""
        if position and self.state_loops and states.keys() >= self._states.keys():
            for loop, kept in self._states.items():
                kept.append(self._runner.backend.copy(states[loop]))
            if self.tokens == self._most_tokens:
                self.state_loops = ()

    def refit_when_due(self, seconds: float) -> dict[int, ridge.StateMap] | None:
        """Count a step of decoding. Fits again each time that the tokens have doubled, as its share of time allows."""
        self._worked += seconds
        count = self.tokens if self._fitted_on else _FIRST_TOKENS
        has_enough = self.tokens >= max(count, min(2 * self._fitted_on, self._most_tokens))
        if not has_enough or count * self._seconds_a_token > _TIME_SHARE * self._worked:
            return None
        began = perf_counter()
        trials = self.trials(_TRIAL_TOKENS, count)
        self._fitted_on = count
        self._seconds_a_token = (perf_counter() - began) / count
        self._worked = 0.0
        if self.is_done:
            self.state_loops = ()
        was_mapped = self._has_maps
        maps = helpful_maps(trials)
        self._has_maps = bool(maps)
        return maps if was_mapped or any(trial.state_map for trial in trials.values()) else None

    def trials(self, held_out: int, count: int) -> dict[int, Trial]:
        """Fit on the newest `count` tokens, less the last `held_out`, and try each loop on those."""
        last = self.outputs(self._last, count)
        favourites = torch.cat([logits.argmax(1) for logits in self.logits(last[-held_out:])])

        def ranks(x: Tensor) -> Tensor:
            pairs = zip(self.logits(x), favourites.split(HEAD_ROWS), strict=True)
            return torch.cat([ridge.ranks(*pair) for pair in pairs])

        trials = {}
        for loop in [loop for loop in self._states if loop != self._last]:
            early = self.outputs(loop, count)
            plain = ranks(early[-held_out:])
            if (plain == 0).float().mean() >= _GOOD_ENOUGH:
                trials[loop] = Trial(plain)
                del self._states[loop]
            else:
                state_map = ridge.fit(early[:-held_out], last[:-held_out])
                trials[loop] = Trial(plain, ranks(state_map(early[-held_out:])), state_map)
        return trials

    def outputs(self, loop: int, count: int) -> Tensor:
        """What the head would be given after `loop`, for the newest `count` tokens."""
        core = self._runner.core
        assert core
        states = self._states[loop][-count:]
        parts = (core.finish(states[start : start + PASS_ROWS]) for start in range(0, len(states), PASS_ROWS))
        return torch.cat([torch.from_numpy(self._runner.backend.download(part).copy()) for part in parts])

    def logits(self, x: Tensor) -> Iterator[Tensor]:
        """A few rows at a time, each valid until the next is drawn."""
        backend = self._runner.backend
        for part in x.split(HEAD_ROWS):
            yield torch.from_numpy(backend.download(self._readout.head(backend.upload(part.numpy()))))


def helpful_maps(trials: dict[int, Trial]) -> dict[int, ridge.StateMap]:
    return {loop: trial.state_map for loop, trial in trials.items() if trial.state_map and trial.helps}
