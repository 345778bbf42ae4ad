"""A model's whole distribution at each token of a given text, and how far two such are apart."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from looplm.engine import Tap
from looplm.llm import LLM


def depths_of(loops: int) -> list[int]:
    """Those worth reporting: all of a few loops, or else the powers of two and the last."""
    return [depth for depth in range(1, loops + 1) if loops <= 4 or depth == loops or depth.bit_count() == 1]


def log_probabilities(
    llm: LLM,
    prompts: Sequence[list[int]],
    answers: Sequence[list[int]],
    depths: Sequence[int],
    dtype: torch.dtype = torch.float32,
    exit_threshold: float | None = None,
) -> Tensor:
    """[depth, token, vocab], for the tokens of all `answers` in turn. `depths` go up."""
    lengths = [len(answer) for answer in answers]
    table = torch.empty(len(depths), sum(lengths), llm.spec.vocab_size, dtype=dtype)
    options: dict[str, Any] = {"max_tokens": 0, "prompt_logprobs": 0, "exit_threshold": exit_threshold, "seed": 0}
    # Where each depth needs a run of its own, that has the last word.
    for deepest in depths[-1:] if llm.engine.reads_early_loops else reversed(depths):
        transcripts = []
        for prompt, answer, part in zip(prompts, answers, table.split(lengths, 1), strict=True):
            transcript = llm.prepare(prompt + answer, score_from=len(prompt), loops=deepest, **options)
            transcript.sequence.tap = _Distributions(part, len(prompt) - 1, depths[: bisect_right(depths, deepest)])
            transcripts.append(transcript)
        llm.complete(transcripts)
    return table


class _Distributions(Tap):
    def __init__(self, table: Tensor, first: int, depths: Sequence[int]) -> None:
        """`table` is [depth, token, vocab], from position `first` on."""
        self.logit_loops = self._depths = depths
        self._table = table
        self._first = first

    def on_logits(self, position: int, loop: int, logits: np.ndarray) -> None:
        """It stands for the deeper loops too, unless the token goes on and is read again."""
        reached = slice(bisect_left(self._depths, loop), len(self._depths))
        self._table[reached, position - self._first] = torch.from_numpy(logits).log_softmax(0)


def divergences(exact: Tensor, other: Tensor) -> Tensor:
    """KL(exact || other) in nats, for each row of logits."""
    found = []
    for pair in zip(exact.split(16), other.split(16), strict=True):
        ours, theirs = (part.double().log_softmax(1) for part in pair)
        found.append((ours.exp() * (ours - theirs)).sum(1))
    return torch.cat(found)
