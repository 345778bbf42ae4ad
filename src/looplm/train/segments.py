"""Deep supervision, as in HRM and TRM: a step takes each puzzle through a few loops, and the next goes on from there.

So a model learns to use many loops at the cost of a few. Each row of the batch keeps its puzzle until the halting rule
says that it is solved, or it has had the stage's `loops`, and then takes the new one that the step offers it.
"""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from looplm.data import NO_LOSS
from looplm.model.halting import Solved
from looplm.model.network import Network
from looplm.model.rows import State
from looplm.train.learner import Score
from looplm.train.methods import Segments
from looplm.train.objective import Numbered
from looplm.train.unroll import Unrolled, Unrolling


@dataclass(frozen=True)
class Unfinished:
    """The puzzles of one micro-batch, between two steps."""

    ids: Tensor
    targets: Tensor
    state: State  # the entries that loops change, without gradients
    loops: Tensor  # [batch]: how many each has had
    done: Tensor  # [batch]


class _Continued(Unrolled):
    """It starts where the last step ended, except in the rows that have a new puzzle."""

    def __init__(self, network: Network, now: Unfinished, how: Unrolling) -> None:
        super().__init__(network, now.ids, None, None, how)
        self.now = now
        self.cutoff = torch.inf  # puzzles leave between steps
        self.rows = replace(self.rows, loop=now.loops.unsqueeze(1))
        self.fresh: State = {}

    def begin(self, index: int, x: Tensor, noise: Tensor) -> State:
        self.fresh = super().begin(index, x, noise)
        is_new = self.now.done.view(-1, 1, 1)
        return self.fresh | {name: self.fresh[name].where(is_new, old) for name, old in self.now.state.items()}


@dataclass(frozen=True)
class SegmentLoss:
    method: Segments
    how: Unrolling  # its `loops` are the most that a puzzle gets
    seed: int
    first_row: int  # this rank's, in this step
    unfinished: dict[int, Unfinished]  # by each micro-batch's place in the step. Every call updates it

    def __call__(self, model: Network, numbered: Numbered) -> Score:
        method = self.method
        row, batch = numbered
        now = _refilled(self.unfinished.get(row - self.first_row), batch.ids, batch.targets)
        how = replace(self.how, loops=method.loops_in_a_step(model.spec, self.how.loops))
        run = _Continued(model, now, how)
        ends = range(how.loops, run.untracked, -model.spec.halting.loops_between_exits)
        readouts = [each for each in run.start(self.seed, row) if each.depth in ends]
        last = readouts[-1]

        counted = now.targets[:, 0] != NO_LOSS
        targets = now.targets.clamp(min=0)
        logits = torch.stack([each.logits() for each in readouts])  # [readout, batch, cell, id]
        logs = stablemax_logs(logits) if method.stablemax else logits.log_softmax(-1)
        losses = -logs.take_along_dim(targets[None, :, :, None], -1).mean((-2, -1))  # [readout, batch]
        solved = (logits.argmax(-1) == targets).all(-1).float()
        halting = cast(Solved, run.stages[last.stage].halting)
        halt_logits = halting.pooled(torch.cat([each.state["halt"] for each in readouts])).view_as(solved)
        halting_losses = F.binary_cross_entropy_with_logits(halt_logits, solved, reduction="none")

        loops = now.loops + how.loops
        at_limit = loops >= self.how.loops
        is_sure = halting.leaving(last.state, model.spec.cutoff(None)).squeeze(1)
        done = at_limit | (is_sure & (loops >= self._fewest_loops(row, how.loops, loops))) | ~counted
        changed = {name: value.detach() for name, value in last.state.items() if value is not run.fresh[name]}
        after = Unfinished(now.ids, now.targets, changed, loops, done)
        self.unfinished[row - self.first_row] = after
        if halting.spec.q_learning:
            wanted = _value_of_going_on(model, halting, after, how, at_limit)
            going_on = halting.pooled(last.state["continue"])
            halting_losses = halting_losses + F.binary_cross_entropy_with_logits(going_on, wanted, reduction="none")

        total = (losses + method.halting_weight * halting_losses).mean(0)
        cells = counted * targets.shape[1]  # each row's weight
        metrics = {"loss": losses[-1], "halting_loss": halting_losses[-1], "solved": solved[-1], "halted": done}
        return Score((total * cells).sum(), cells.sum(), {name: (each * cells).sum() for name, each in metrics.items()})

    def _fewest_loops(self, first_row: int, in_a_step: int, like: Tensor) -> Tensor:
        """Now and then a puzzle must go on, so that the model learns to keep an answer that is right."""
        random = np.random.default_rng([self.seed, first_row])
        steps = random.integers(2, max(2, self.how.loops // in_a_step), len(like), endpoint=True)
        explores = random.random(len(like)) < self.method.exploration
        return torch.from_numpy(in_a_step * steps * explores).to(like.device, non_blocking=True)


@torch.no_grad()
def _value_of_going_on(model: Network, halting: Solved, after: Unfinished, how: Unrolling, at_limit: Tensor) -> Tensor:
    """HRM's target: the better of the two values one step later. At the limit, only halting is left."""
    *_, ahead = _Continued(model, replace(after, done=torch.zeros_like(after.done)), how).start(0, 0)
    halt = halting.pooled(ahead.state["halt"])
    return halt.where(at_limit, halt.maximum(halting.pooled(ahead.state["continue"]))).sigmoid()


def _refilled(before: Unfinished | None, ids: Tensor, targets: Tensor) -> Unfinished:
    if before is None:
        loops = torch.zeros_like(ids[:, 0])
        return Unfinished(ids, targets, {}, loops, loops == 0)
    is_new = before.done.unsqueeze(1)
    loops = before.loops * ~before.done
    return replace(
        before, ids=ids.where(is_new, before.ids), targets=targets.where(is_new, before.targets), loops=loops
    )


def stablemax_logs(logits: Tensor) -> Tensor:
    """The logarithm of a softmax in which exp(v) is replaced by v + 1, or below 0 by 1 / (1 - v)."""
    logs = torch.where(logits < 0, -logits.clamp(max=0).neg().log1p(), logits.clamp(min=0).log1p())
    return logs.log_softmax(-1)
