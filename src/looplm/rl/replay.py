"""Runs rollouts through the trainer's model as the sampler ran them: the same depths, exits and initial states."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from looplm.model.forward import Visit
from looplm.model.network import Network
from looplm.model.noise import position_key, state_noise
from looplm.model.packed_memory import Entries
from looplm.model.rows import State
from looplm.results import Transcript
from looplm.train.unroll import Unrolled, Unrolling


@dataclass
class Rollout:
    tokens: np.ndarray  # the prompt, then the response
    depths: np.ndarray  # the loops that each ran; the last token was never run
    prompt_tokens: int
    seed: int
    sample: int
    sampled: float  # the sampler's mean log-probability of the response, before temperature
    advantage: float = 0.0
    count: int = 1  # of the group's samples that are this very one

    @classmethod
    def of(cls, transcript: Transcript) -> "Rollout":
        """From a sample of a `Group`, with `logprobs`."""
        sequence, result = transcript.sequence, transcript.result
        chosen = [each[token] for token, each in zip(result.token_ids, result.logprobs or (), strict=True)]
        arrays = np.array(sequence.tokens, np.int32), np.array(sequence.depths, np.int16)
        return cls(*arrays, result.prompt_tokens, result.seed, sequence.request.sample, sum(chosen) / len(chosen))

    @property
    def response_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    def noise(self, width: int) -> np.ndarray:
        """A group shares the states of all its prompt but the last token."""
        samples = [0] * (self.prompt_tokens - 1) + [self.sample] * self.response_tokens
        return np.stack([state_noise(position_key(self.seed, each, at), width) for at, each in enumerate(samples)])


class Batch:
    """Rollouts as rows. They are padded on the right, where no real token looks, so they need no mask."""

    def __init__(self, rollouts: Sequence[Rollout], device: torch.device) -> None:
        self.rollouts, width = rollouts, max(len(each.tokens) for each in rollouts)
        tokens, depths = np.zeros((len(rollouts), width), np.int64), np.ones((len(rollouts), width - 1), np.int64)
        counted = np.zeros_like(depths, bool)
        for row, each in enumerate(rollouts):
            tokens[row, : len(each.tokens)], depths[row, : len(each.depths)] = each.tokens, each.depths
            counted[row, each.prompt_tokens - 1 : len(each.depths)] = True
        ids, self.depths, self.counted = (torch.from_numpy(each).to(device) for each in (tokens, depths, counted))
        self.ids, self.targets = ids[:, :-1], ids[:, 1:][self.counted]
        self.owners, self.lengths = self.counted.nonzero()[:, 0], self.counted.sum(1)  # each target's row
        figures = torch.tensor([(each.sampled, each.advantage, each.count) for each in rollouts], device=device)
        self.sampled, self.advantages, self.counts = figures.unbind(1)
        self.old: Tensor | None = None  # the mean log-probabilities before the step's first update; None until then

    def means(self, per_target: Tensor) -> Tensor:
        return (
            torch.zeros_like(self.counted, dtype=torch.float32).masked_scatter(self.counted, per_target).sum(1)
            / self.lengths
        )


class Replay(Unrolled):
    """Each token leaves the loop where it did in the sampler, whatever the halting rule would say by now."""

    def __init__(self, network: Network, batch: Batch, how: Unrolling, exit_threshold: float | None) -> None:
        super().__init__(network, batch.ids, None, None, how)
        self.batch, self.cutoff = batch, network.spec.cutoff(exit_threshold)
        self.rows = [replace(self.rows[0], cutoff=self.cutoff)] * len(self.stages)
        self.rule = self._leaves if network.logit_rule else None

    def hidden(self) -> Tensor:
        """What the head sees before each token of the responses, [target, width]."""
        x = self.network.embed(self.ids, self.rows[0]).float()
        noise = x.new_zeros(()).expand_as(x)
        if std := self.network.spec.state_std:
            drawn = [torch.from_numpy(each.noise(x.shape[-1])) for each in self.batch.rollouts]
            noise = std * torch.nn.utils.rnn.pad_sequence(drawn, batch_first=True).to(x)
        x, read = self.through_loops(x, noise)
        return (self.to_head(self.coda, x) if read is None else read)[self.batch.counted]

    def compute(self, index: int, state: State, loop: int, active: Tensor | None, earlier: Entries) -> Visit:
        visit = super().compute(index, state, loop, active, earlier)
        if "stop" not in visit.state:
            return visit
        return visit._replace(state=visit.state | {"stop": (self.batch.depths <= loop + 1).unsqueeze(-1)})

    def read(self, first: int, x: Tensor, loop: int = 0, active: Tensor | None = None) -> Tensor:
        """A rule that reads logits runs the coda after every loop. Its verdicts are known, so it needs no head."""
        return self.to_head(first, x, loop, active)

    def _leaves(self, *_: object) -> tuple[Tensor, Tensor]:
        return self.batch.depths <= self.depths, self.depths
