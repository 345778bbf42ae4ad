"""Distillation's loss: a readout learns another's whole distribution, and not only the token that came next.

The guide is a teacher, or for an early loop the model's own last loop. With p the readout's distribution and q the
guide's, both at temperature T, and no gradient through q:

    loss = (1 - share) cross-entropy + share T² KL(q || p)

It runs inside `through_head`, on one chunk of logits at a time, so a teacher's logits never exist whole either.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Lesson:
    """What a teacher makes of a batch's tokens."""

    logits: Callable[[slice], Tensor]  # of a run of tokens, [token, vocab]
    share: float
    temperature: float


class SoftTargets:
    """A `Criterion` whose rows are each token's readouts side by side. It keeps the figures that the logs show."""

    def __init__(self, targets: Tensor, readouts: int, lesson: Lesson | None, last_loop_share: float | None) -> None:
        """With a `last_loop_share`, the last readout guides the others. The teacher guides the rest."""
        self.group = readouts
        self._targets = targets
        self._lesson = lesson
        self._last_loop_share = last_loop_share
        self._early = 0 if last_loop_share is None else readouts - 1
        self.cross_entropy = torch.zeros(len(targets), readouts, device=targets.device)
        self.sums: dict[str, Tensor] = {}  # over the tokens
        if lesson:
            self.sums["teacher_loss"] = self.cross_entropy.new_zeros(())
            self.sums["teacher_divergence"] = self.cross_entropy.new_zeros(())
        if self._early:
            self.sums["loop_agreement"] = self.cross_entropy.new_zeros(self._early)

    def __call__(self, logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        tokens = slice(rows.start // self.group, rows.stop // self.group)
        logs = logits.unflatten(0, (-1, self.group)).log_softmax(-1, dtype=torch.float32)  # [token, readout, vocab]
        wanted = self._targets[tokens, None, None].expand(-1, self.group, 1)
        losses = -logs.gather(-1, wanted).squeeze(-1)
        self.cross_entropy[tokens] = losses
        slope = logs.exp()
        if self._early:  # the chance that speculative sampling would accept the early loop's token
            self.sums["loop_agreement"] += torch.minimum(slope[:, :-1], slope[:, -1:]).sum((0, 2))
        slope.scatter_(-1, wanted, torch.expm1(-losses).unsqueeze(-1))

        def blend(pupils: slice, guide: Tensor, share: float, temperature: float) -> Tensor:
            """`guide` is log q, [token, 1, vocab]. It returns the divergence of each of the `pupils`."""
            own = _softened(logs[:, pupils], temperature)
            guide = _softened(guide, temperature)
            shares = guide.exp()
            divergence = (guide - own).mul_(shares).sum(-1)
            losses[:, pupils].lerp_(temperature**2 * divergence, share)
            slope[:, pupils].lerp_(own.exp().sub_(shares).mul_(temperature), share)
            return divergence

        if self._early and self._last_loop_share:
            blend(slice(self._early), logs[:, -1:], self._last_loop_share, 1)
        if self._lesson:
            lesson = self._lesson
            taught = lesson.logits(tokens).log_softmax(-1, dtype=torch.float32).unsqueeze(1)
            divergence = blend(slice(self._early, None), taught, lesson.share, lesson.temperature)
            self.sums["teacher_loss"] -= taught.gather(-1, wanted[:, :1]).sum()
            self.sums["teacher_divergence"] += divergence[:, -1].sum()
        return losses.flatten(), slope.flatten(0, 1).to(logits.dtype)


def _softened(logs: Tensor, temperature: float) -> Tensor:
    return logs if temperature == 1 else (logs / temperature).log_softmax(-1)
