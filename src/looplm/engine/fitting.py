"""Fits the drafter to states that the engine computes anyway."""

from collections.abc import Iterator
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor

from looplm.engine import ridge
from looplm.engine.programs import HEAD_ROWS, PASS_ROWS
from looplm.engine.runner import Runner
from looplm.engine.sequence import Node
from looplm.ops.backend import Array

_LOOPS = (1, 2, 4, 8)  # each may get a map
_GOOD_ENOUGH = 0.6  # a loop that agrees this often with the last was trained to predict, and needs no map
_FIRST_TOKENS, _MOST_TOKENS, _TRIAL_TOKENS = 128, 4096, 32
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
    return bool(runner.core and runner.spec.loops > 1 and not (runner.coda or runner.logit_rule))


class Fitter:
    def __init__(self, runner: Runner, most_tokens: int = _MOST_TOKENS, only_collects: bool = False) -> None:
        self._only_collects = only_collects
        self._runner, self._most_tokens, self._last = runner, most_tokens, runner.spec.loops
        self._states: dict[int, list[Array]] = {loop: [] for loop in (*_LOOPS, self._last) if loop <= self._last}
        self._fitted_on, self._seconds_a_token, self._worked = 0, 0.0, 0.0

    def __len__(self) -> int:
        return len(self._states[self._last])

    @property
    def is_done(self) -> bool:
        return len(self._states) == 1 or self._fitted_on == self._most_tokens

    def watch(self, nodes: list[Node]) -> None:
        """Call it after each pass. An engine that only scores text keeps nothing."""
        for node in nodes if len(self) < self._most_tokens else ():
            if node.loop in self._states and node.sequence.request.max_tokens > 1:
                node.states[node.loop] = node.state

    def keep(self, node: Node) -> None:
        """Call it for each committed node. A text's first state is unlike any other."""
        is_whole = node.loop == self._last and node.states.keys() >= self._states.keys()
        if is_whole and node.position and len(self) < self._most_tokens:
            for loop, states in self._states.items():
                states.append(self._runner.backend.copy(node.states[loop]))

    def refit_when_due(self, seconds: float) -> bool:
        """Count a step of decoding. Fits again each time that the tokens have doubled, as its share of time allows."""
        self._worked += seconds
        count = len(self) if self._fitted_on else _FIRST_TOKENS
        has_enough = len(self) >= max(count, min(2 * self._fitted_on, self._most_tokens))
        if self._only_collects or not has_enough or count * self._seconds_a_token > _TIME_SHARE * self._worked:
            return False
        began, trials = perf_counter(), self.trials(_TRIAL_TOKENS, count)
        maps = helpful_maps(trials)
        self._runner.drafter.use_maps(maps)
        self._fitted_on, self._seconds_a_token, self._worked = count, (perf_counter() - began) / count, 0.0
        return any(trial.state_map for trial in trials.values())

    def trials(self, held_out: int, count: int) -> dict[int, Trial]:
        """Fit on the newest `count` tokens, less the last `held_out`, and try each loop on those."""
        last, trials = self.outputs(self._last, count), {}
        favourites = torch.cat([logits.argmax(1) for logits in self.logits(last[-held_out:])])

        def ranks(x: Tensor) -> Tensor:
            pairs = zip(self.logits(x), favourites.split(HEAD_ROWS), strict=True)
            return torch.cat([ridge.ranks(*pair) for pair in pairs])

        for loop in [loop for loop in self._states if loop != self._last]:
            early = self.outputs(loop, count)
            trials[loop] = Trial(plain := ranks(early[-held_out:]))
            if (plain == 0).float().mean() >= _GOOD_ENOUGH:
                del self._states[loop]
            else:
                state_map = ridge.fit(early[:-held_out], last[:-held_out])
                trials[loop] = Trial(plain, ranks(state_map(early[-held_out:])), state_map)
        return trials

    def outputs(self, loop: int, count: int) -> Tensor:
        """What the head would be given after `loop`, for the newest `count` tokens."""
        backend, core, states = self._runner.backend, self._runner.core, self._states[loop][-count:]
        assert core
        parts = (core.finish(states[start : start + PASS_ROWS]) for start in range(0, len(states), PASS_ROWS))
        return torch.cat([torch.from_numpy(backend.download(part).copy()) for part in parts])

    def logits(self, x: Tensor) -> Iterator[Tensor]:
        """A few rows at a time, each valid until the next is drawn."""
        backend, head = self._runner.backend, self._runner.readout.head
        return (torch.from_numpy(backend.download(head(backend.upload(part.numpy())))) for part in x.split(HEAD_ROWS))


def helpful_maps(trials: dict[int, Trial]) -> dict[int, ridge.StateMap]:
    return {loop: trial.state_map for loop, trial in trials.items() if trial.state_map and trial.helps}
