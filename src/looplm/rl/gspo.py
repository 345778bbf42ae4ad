"""GSPO as an `Objective`: a response has one ratio, the geometric mean of its tokens', and it is clipped as a whole."""

from dataclasses import dataclass

import torch
from torch import Tensor

from looplm.model.network import Network
from looplm.rl.replay import Batch, Replay
from looplm.train.head_loss import head_loss
from looplm.train.learner import Score
from looplm.train.unroll import Unrolling


@dataclass(frozen=True)
class Gspo:
    """The old policy's probabilities are the trainer's own: in bfloat16 the sampler's differ by more than the clip."""

    how: Unrolling
    exit_threshold: float | None = None
    temperature: float = 1.0
    clip_low: float = 3e-4
    clip_high: float = 4e-4

    def __call__(self, model: Network, batch: Batch) -> Score:
        hidden = Replay(model, batch, self.how, self.exit_threshold).hidden()
        ratios = torch.ones_like(batch.advantages)  # of the first update, whose policy is still the old one
        if batch.old is not None:
            ratios = (log_probabilities(model, batch, hidden, self.temperature) - batch.old).exp()
        free = ratios * batch.advantages
        gains = torch.minimum(free, ratios.clamp(1 - self.clip_low, 1 + self.clip_high) * batch.advantages)
        clipped = gains < free
        # A ratio's gradient is the ratio times that of its mean log-probability, which weighs each token's loss.
        weights = (free * batch.counts / batch.lengths).masked_fill(clipped, 0)
        surrogate, losses = _tempered_loss(model, hidden, batch.targets, weights[batch.owners], self.temperature)
        metrics = {"clipped": (clipped * batch.counts).sum()}
        if batch.old is None:
            now = batch.means(-losses) if self.temperature == 1 else log_probabilities(model, batch, hidden)
            metrics["replay_error"] = ((now - batch.sampled).expm1().abs() * batch.counts).sum()
        return Score(surrogate - surrogate.detach() - (gains * batch.counts).sum(), batch.counts.sum(), metrics)

    def remember(self, model: Network, batch: Batch) -> Score:
        """For `Learner.measure`, before the first update: gives a later update's batch its old policy."""
        hidden = Replay(model, batch, self.how, self.exit_threshold).hidden()
        batch.old = log_probabilities(model, batch, hidden, self.temperature)
        return Score(batch.old.sum(), batch.counts.sum(), {})


@torch.no_grad()
def log_probabilities(model: Network, batch: Batch, hidden: Tensor, temperature: float = 1) -> Tensor:
    """The mean over each response."""
    return batch.means(-_tempered_loss(model, hidden, batch.targets, batch.targets >= 0, temperature)[1])


def _tempered_loss(
    model: Network, hidden: Tensor, targets: Tensor, weights: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """Dividing both the head's input and its cap divides the logits."""
    cap = model.head.cap / temperature if model.head.cap else None
    return head_loss(hidden / temperature, model.head.matrix(), targets, weights, cap=cap)
