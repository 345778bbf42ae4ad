"""The loss of next-token prediction, for training and for validation."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from looplm.data import NO_LOSS, Batch
from looplm.model.network import Network
from looplm.model.packed_memory import prompt_mask
from looplm.model.rows import State
from looplm.train.head_loss import head_loss, through_head
from looplm.train.learner import Score
from looplm.train.methods import Objective
from looplm.train.soft_targets import Lesson, SoftTargets
from looplm.train.teacher import Teacher
from looplm.train.unroll import Unrolled, Unrolling

type Numbered = tuple[int, Batch]  # with the index of its first row in the run


@dataclass(frozen=True)
class NextToken:
    method: Objective
    how: Unrolling
    seed: int = 0
    teacher: Teacher | None = None

    def __call__(self, model: Network, numbered: Numbered) -> Score:
        first_row, batch = numbered
        method = self.method
        counted = batch.targets != NO_LOSS
        places = counted.nonzero(as_tuple=True)  # the one wait for a GPU; indexing by the mask would wait each time
        # The teacher runs first, so that its activations are gone before the student's pile up.
        lesson = self._lesson(numbered, places, model.spec.vocab_size)
        run = _unrolled(model, batch, self.how)
        if threshold := method.exit_threshold(model.spec):
            run.exit_as_in_inference(threshold)
        with torch.set_grad_enabled(method.trains_network):
            norms = []
            tracked = []
            for readout in run.start(self.seed, first_row):
                norms.append(_norm(readout.state, counted))
                if readout.depth > run.untracked:
                    tracked.append(readout)
                    run.states.append(readout.state)
            last = tracked[-1].hidden  # first, so that the balance counts the coda's experts once
            uneven = torch.stack(run.balance_losses).mean(0).unsqueeze(-1) if run.balance_losses else None
            readouts = [each.hidden for each in tracked] if method.reads_every_loop else [last]
            losses = torch.zeros(*counted.shape, len(readouts), device=counted.device)
            weights = (losses + method.weights(run))[places]
            hidden = torch.stack([each[places] for each in readouts], 1)
            targets = batch.targets[places]
            distilled: dict[str, Tensor] = {}
            if threshold and lesson is None:
                exits = (run.depths[places] - 1 - run.untracked).clamp(min=0)
                total, losses[places] = self._loss_until(exits, model, hidden, targets, weights)
            else:
                total, losses[places], distilled = self._loss(model, hidden, targets, weights, lesson)
        cost = method.cost(run, losses)
        metrics = {"loss": losses[..., -1].sum(), "state_norms": torch.stack(norms)} | _exits(run, counted)
        metrics |= distilled
        if method.reads_every_loop:
            metrics["loop_losses"] = losses.sum((0, 1))
        if uneven is not None:
            cost = cost + method.balance * uneven
            metrics["balance_loss"] = (uneven * counted).sum()
        return Score(total + (cost * counted).sum(), counted.sum(), metrics)

    def _lesson(self, numbered: Numbered, places: tuple[Tensor, ...], vocab_size: int) -> Lesson | None:
        if self.teacher is None:
            return None
        first_row, batch = numbered
        network = self.teacher.model
        run = _unrolled(network, batch, Unrolling(network.spec.loops))
        return self.teacher.lesson(run, first_row, places, vocab_size)

    def _loss_until(
        self, exits: Tensor, model: Network, hidden: Tensor, targets: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """As `_loss`, but the readout at which a token leaves stands for its later ones, which have no weight."""
        readout = torch.arange(hidden.shape[1], device=hidden.device)
        ran = readout <= exits.unsqueeze(1)
        wanted = targets.unsqueeze(1).expand_as(ran)[ran]
        head = model.head
        total, losses = head_loss(hidden[ran], head.matrix(), wanted, weights[ran], self.how.compiled, head.cap)
        spread = torch.zeros_like(ran, dtype=losses.dtype).masked_scatter(ran, losses)
        return total, spread.gather(1, readout.minimum(exits.unsqueeze(1)))

    def _loss(
        self, model: Network, hidden: Tensor, targets: Tensor, weights: Tensor, lesson: Lesson | None
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """The weighted sum, each cross-entropy, and distillation's figures. `hidden` is [token, readout, width]."""
        readouts = hidden.shape[1]
        rows = hidden.flatten(0, 1)
        head = model.head
        compiled = self.how.compiled
        if lesson is None and self.method.last_loop_share is None:
            repeated = targets.repeat_interleave(readouts)
            total, losses = head_loss(rows, head.matrix(), repeated, weights.flatten(), compiled, head.cap)
            return total, losses.view_as(weights), {}
        soft = SoftTargets(targets, readouts, lesson, self.method.last_loop_share)
        total, _ = through_head(rows, head.matrix(), soft, weights.flatten(), compiled, head.cap)
        return total, soft.cross_entropy, soft.sums


@dataclass(frozen=True)
class Validation:
    """The loss as inference would have it, and that of stopping after each loop."""

    loops: int
    compares_loops: bool = False  # whether to measure how far each early loop agrees with the last

    def __call__(self, model: Network, numbered: Numbered) -> Score:
        first_row, batch = numbered
        counted = batch.targets != NO_LOSS
        targets = batch.targets[counted]
        run = _unrolled(model, batch, Unrolling(self.loops))
        norms = []
        losses = []
        compared = []
        for readout in run.start(0, first_row):
            norms.append(_norm(readout.state, counted))
            if not run.layer_loops or readout.depth == self.loops:  # layer loops have no early readout
                hidden = readout.hidden[counted]
                losses.append(head_loss(hidden, model.head.matrix(), targets, targets >= 0, cap=model.head.cap)[0])
                if self.compares_loops:
                    compared.append(hidden)
        metrics = {"loss": losses[-1], "loop_losses": torch.stack(losses), "state_norms": torch.stack(norms)}
        if compared:
            metrics |= _agreement(model, torch.stack(compared, 1), targets)
        if model.spec.in_place:  # the share of whole grids
            metrics["solved"] = ((readout.logits().argmax(-1) == batch.targets).all(1, keepdim=True) * counted).sum()
        return Score(losses[-1], counted.sum(), metrics | _exits(run, counted))


def _unrolled(model: Network, batch: Batch, how: Unrolling) -> Unrolled:
    prompt = prompt_mask(batch.targets != NO_LOSS, batch.positions) if model.spec.prefix_lm else None
    return Unrolled(model, batch.ids, batch.positions, batch.real, how, prompt)


def _agreement(model: Network, hidden: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Of each early readout with the last. `hidden` is [token, readout, width]."""
    soft = SoftTargets(targets, hidden.shape[1], lesson=None, last_loop_share=0)
    rows = hidden.flatten(0, 1)
    through_head(rows, model.head.matrix(), soft, rows.new_ones(len(rows)), cap=model.head.cap)
    return soft.sums


def _norm(state: State, counted: Tensor) -> Tensor:
    """The root mean square of each token's state, summed."""
    hidden = state["hidden"].detach()[:, -counted.shape[1] :]  # without any scratch positions
    return (hidden.norm(dim=-1, dtype=torch.float32) * counted).sum() / hidden.shape[-1] ** 0.5


def _exits(run: Unrolled, counted: Tensor) -> dict[str, Tensor]:
    """How many tokens leave at each loop, or would by the gate's distribution."""
    shares = F.one_hot(run.depths - 1, run.loops) if run.halts else run.exit_weights()
    return {} if shares is None else {"exit_shares": (shares.detach() * counted.unsqueeze(-1)).sum((0, 1))}
