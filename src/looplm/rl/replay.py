"""Runs rollouts through the trainer's model as the sampler ran them: the same depths, exits and initial states.

A token that several rollouts reach by the same text, such as one of a group's prompt, is computed once. Only `Memory`
crosses positions, so only there are the tokens spread out to a row for each rollout.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from looplm.llm.results import Transcript
from looplm.model.forward import Readout
from looplm.model.network import Network
from looplm.model.noise import position_key, state_noise
from looplm.model.packed_memory import Entries, Layout, PackedMemory
from looplm.model.stage import Stage
from looplm.ops.interface import ScoreBias
from looplm.train.attention import WIDENED_CONTEXT, widened_attention
from looplm.train.unroll import Unrolled, Unrolling

_ROUND_TOKENS = 64  # PyTorch makes a kernel for each shape of product that it meets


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
    def of(cls, transcript: Transcript) -> Rollout:
        """From a sample of a `Group`, with `logprobs`."""
        sequence = transcript.sequence
        result = transcript.result
        chosen = [each[token] for token, each in zip(result.token_ids, result.logprobs or (), strict=True)]
        return cls(
            tokens=np.array(sequence.tokens, np.int32),
            depths=np.array(sequence.depths, np.int16),
            prompt_tokens=result.prompt_tokens,
            seed=result.seed,
            sample=sequence.request.sample,
            sampled=sum(chosen) / len(chosen),
        )

    @property
    def response_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    def state_keys(self, both_ways: bool) -> list[int]:
        """Of the initial states. A group shares its prompt's, but for the last token's if no other sees that."""
        shared = self.prompt_tokens if both_ways else self.prompt_tokens - 1
        samples = [0] * shared + [self.sample] * (len(self.tokens) - 1 - shared)
        return [position_key(self.seed, sample, position) for position, sample in enumerate(samples)]


class Batch:
    """The distinct tokens of some rollouts, as [1, token], and where each stands in the rollouts' rows."""

    def __init__(
        self, rollouts: Sequence[Rollout], random_states: bool, device: torch.device, both_ways: bool = False
    ) -> None:
        """Where a prompt attends `both_ways`, only rollouts of the same whole prompt share tokens."""
        prompts: dict[bytes, int] = {}
        width = max(len(each.depths) for each in rollouts)
        places = np.zeros((len(rollouts), width), np.int64)  # padding is on the right, where no real token looks
        known: dict[tuple[int, int, int], int] = {}  # (the token before, id, initial state) -> token
        tokens: list[tuple[int, int, int, int]] = []  # (id, depth, position, first cell in the rows)
        read: list[int] = []  # the token before each target
        for row, each in enumerate(rollouts):
            keys = each.state_keys(both_ways) if random_states else [0] * len(each.depths)
            prompt = each.tokens[: each.prompt_tokens if both_ways else 0].tobytes()
            path = [prompts.setdefault(prompt, -1 - len(prompts))]
            for position, (token, depth, key) in enumerate(
                zip(each.tokens.tolist(), each.depths.tolist(), keys, strict=False)
            ):
                path.append(known.setdefault((path[-1], token, key), len(known)))
                if path[-1] == len(tokens):
                    tokens.append((token, depth, position, row * width + position))
            places[row, : len(keys)] = path[1:]
            read += path[each.prompt_tokens :]
        tokens += tokens[:1] * (-len(tokens) % _ROUND_TOKENS)

        def tensor(values: Any) -> Tensor:
            return torch.as_tensor(np.array(values), device=device)

        self.keys = [key for *_, key in known]
        self.places = tensor(places)
        self.both_ways = tensor([np.arange(width) < each.prompt_tokens for each in rollouts]) if both_ways else None
        self.read = tensor(read)
        self.ids, self.depths, self.positions, self._cells = tensor(tokens).T.contiguous().unsqueeze(1)
        self.targets = tensor(np.concatenate([each.tokens[each.prompt_tokens :] for each in rollouts])).long()
        self.lengths = tensor([each.response_tokens for each in rollouts])
        self.owners = torch.repeat_interleave(self.lengths)  # the rollout of each target
        figures = np.array([(each.sampled, each.advantage, each.count) for each in rollouts], np.float32)
        self.sampled, self.advantages, self.counts = tensor(figures).unbind(1)
        self.old: Tensor | None = None  # the mean log-probabilities before the step's first update, for a later one

    def spread(self, x: Tensor) -> Tensor:
        """[1, token, ...] to [rollout, position, ...]"""
        return x[0].index_select(0, self.places.flatten()).unflatten(0, self.places.shape)

    def gathered(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self._cells[0]).unsqueeze(0)

    def means(self, per_target: Tensor) -> Tensor:
        return torch.zeros_like(self.sampled).index_add(0, self.owners, per_target) / self.lengths


class _SpreadMemory(PackedMemory):
    def __init__(self, batch: Batch, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._spread = batch.spread
        self._gathered = batch.gathered

    def attend(
        self, block: int, q: Tensor, k: Tensor, v: Tensor, local: bool = False, bias: ScoreBias | None = None
    ) -> Tensor:
        if bias:
            bias = bias._replace(states=self._spread(bias.states), sinks=self._spread(bias.sinks))
        return self._gathered(super().attend(block, self._spread(q), self._spread(k), self._spread(v), local, bias))

    def history(self, block: int, x: Tensor, count: int) -> Tensor:
        return self._gathered(super().history(block, self._spread(x), count))

    def recur(self, block: int, qkv: Tensor, taps: Tensor, strength: Tensor, log_decay: Tensor) -> Tensor:
        qkv, strength, log_decay = map(self._spread, (qkv, strength, log_decay))
        return self._gathered(super().recur(block, qkv, taps, strength, log_decay))

    def previous(self, hidden: Tensor) -> Tensor:
        return self._gathered(super().previous(self._spread(hidden)))


class Replay(Unrolled):
    """Each token leaves the loop where it did in the sampler, whatever the halting rule would say by now."""

    def __init__(self, network: Network, batch: Batch, how: Unrolling, exit_threshold: float | None) -> None:
        super().__init__(network, batch.ids, batch.positions, None, how)
        width = batch.places.shape[1]
        self.batch = batch
        self.exit_as_in_inference(exit_threshold)
        self.layout = Layout(torch.arange(width, device=batch.ids.device), both_ways=batch.both_ways)
        if batch.ids.is_cpu and width <= WIDENED_CONTEXT:
            self.attend = widened_attention

    def hidden(self) -> Tensor:
        """What the head sees before each token of the responses, [target, width]."""
        x = self.embed()
        noise = torch.zeros_like(x)
        std = self.network.spec.state_std
        if std:
            drawn = np.stack([state_noise(key, x.shape[-1]) for key in self.batch.keys])
            noise[0, : len(drawn)] = std * torch.from_numpy(drawn)
        return self.last_readout(x, noise).hidden[0].index_select(0, self.batch.read)

    def memory(self, stage: Stage, loop: int, active: Tensor | None, earlier: Entries) -> PackedMemory:
        spread = None if active is None else self.batch.spread(active)
        return _SpreadMemory(self.batch, stage.spec, self.layout, loop, spread, earlier, self.halts, self.attend)

    def leaving(self, readout: Readout) -> Tensor:
        return self.batch.depths <= readout.depth
