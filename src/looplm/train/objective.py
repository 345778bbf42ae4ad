"""The loss of next-token prediction, for training and for validation."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from looplm.data import NO_LOSS, Batch
from looplm.model.network import Network
from looplm.model.packed_memory import prompt_mask
from looplm.model.rows import State
from looplm.train.head_loss import head_loss
from looplm.train.learner import Score
from looplm.train.methods import Objective
from looplm.train.unroll import Unrolled, Unrolling

type Numbered = tuple[int, Batch]  # with the index of its first row in the run


@dataclass(frozen=True)
class NextToken:
    method: Objective
    how: Unrolling
    seed: int = 0

    def __call__(self, model: Network, numbered: Numbered) -> Score:
        first_row, batch = numbered
        method = self.method
        counted = batch.targets != NO_LOSS
        places = counted.nonzero(as_tuple=True)  # the one wait for a GPU; indexing by the mask would wait each time
        run = _unrolled(model, batch, self.how)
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
            hidden = torch.stack([each[places] for each in readouts], 1).flatten(0, 1)
            targets = batch.targets[places].repeat_interleave(len(readouts))
            head = model.head
            total, of_each = head_loss(hidden, head.matrix(), targets, weights.flatten(), self.how.compiled, head.cap)
            losses[places] = of_each.view_as(weights)
        cost = method.cost(run, losses)
        metrics = {"loss": losses[..., -1].sum(), "state_norms": torch.stack(norms)} | _exits(run, counted)
        if method.reads_every_loop:
            metrics["loop_losses"] = losses.sum((0, 1))
        if uneven is not None:
            cost = cost + method.balance * uneven
            metrics["balance_loss"] = (uneven * counted).sum()
        return Score(total + (cost * counted).sum(), counted.sum(), metrics)


@dataclass(frozen=True)
class Validation:
    """The loss as inference would have it, and that of stopping after each loop."""

    loops: int

    def __call__(self, model: Network, numbered: Numbered) -> Score:
        first_row, batch = numbered
        counted = batch.targets != NO_LOSS
        targets = batch.targets[counted]
        run = _unrolled(model, batch, Unrolling(self.loops))
        norms = []
        losses = []
        for readout in run.start(0, first_row):
            norms.append(_norm(readout.state, counted))
            if not run.layer_loops or readout.depth == self.loops:  # layer loops have no early readout
                hidden = readout.hidden[counted]
                losses.append(head_loss(hidden, model.head.matrix(), targets, targets >= 0, cap=model.head.cap)[0])
        metrics = {"loss": losses[-1], "loop_losses": torch.stack(losses), "state_norms": torch.stack(norms)}
        if model.spec.in_place:  # the share of whole grids
            metrics["solved"] = ((readout.logits().argmax(-1) == batch.targets).all(1, keepdim=True) * counted).sum()
        return Score(losses[-1], counted.sum(), metrics | _exits(run, counted))


def _unrolled(model: Network, batch: Batch, how: Unrolling) -> Unrolled:
    prompt = prompt_mask(batch.targets != NO_LOSS, batch.positions) if model.spec.prefix_lm else None
    return Unrolled(model, batch.ids, batch.positions, batch.real, how, prompt)


def _norm(state: State, counted: Tensor) -> Tensor:
    """The root mean square of each token's state, summed."""
    hidden = state["hidden"].detach()[:, -counted.shape[1] :]  # without any scratch positions
    return (hidden.norm(dim=-1, dtype=torch.float32) * counted).sum() / hidden.shape[-1] ** 0.5


def _exits(run: Unrolled, counted: Tensor) -> dict[str, Tensor]:
    """How many tokens leave at each loop, or would by the gate's distribution."""
    shares = F.one_hot(run.depths - 1, run.loops) if run.halts else run.exit_weights()
    return {} if shares is None else {"exit_shares": (shares.detach() * counted.unsqueeze(-1)).sum((0, 1))}
