"""Has the model write texts, and records what a block drafter reads and what it should predict."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from looplm.engine import Tap
from looplm.llm import LLM
from looplm.ops.backend import Array, Backend
from looplm.solve.groups import UNFILTERED
from looplm.tune.texts import asked

TEMPERATURE = 0.7
LIKELIEST = 64  # tokens of each of the model's distributions that are kept
LONGEST_ANSWER = 192
_TEXTS_AT_ONCE = 48
_EXCERPT_TOKENS = 24


@dataclass(frozen=True)
class Recording:
    """One text. The rows of `likeliest` and `chances` belong to the tokens from `answer_start` on."""

    tokens: Tensor  # the prompt, and then the answer
    answer_start: int
    tapped: Tensor  # [position, taps * width], for all but the last token, which is never run
    likeliest: Tensor  # [answer's token, LIKELIEST]: what the model might have written there
    chances: Tensor  # of those, at TEMPERATURE
    keys: list[int]  # of the noise with which each token of the answer was sampled

    @property
    def anchors(self) -> int:
        """How many of the answer's tokens have another after them."""
        return len(self.tokens) - self.answer_start - 1


class _Recorder(Tap):
    reads_visits = True

    def __init__(self, backend: Backend, loops: int) -> None:
        self.logit_loops = (loops,)
        self._backend = backend
        self.tapped: dict[int, Tensor] = {}  # by position, since a pre-empted sequence runs its tokens again
        self.likeliest: dict[int, np.ndarray] = {}
        self.chances: dict[int, np.ndarray] = {}

    def on_visits(self, position: int, states: Array) -> None:
        self.tapped[position] = torch.from_numpy(self._backend.download(states)).bfloat16()

    def on_logits(self, position: int, loop: int, logits: np.ndarray) -> None:
        kept = min(LIKELIEST, len(logits))
        likeliest = logits.argpartition(-kept)[-kept:]
        weights = np.exp((logits - logits.max()) / TEMPERATURE)
        self.likeliest[position] = likeliest.astype(np.int32)
        self.chances[position] = weights[likeliest] / weights.sum()


def record(llm: LLM, prompts: Sequence[list[int]], seed: int, longest: int = LONGEST_ANSWER) -> list[Recording]:
    """An answer to each prompt. The taps must be exposed. Answers of one token teach nothing, and are left out."""
    options: dict[str, Any] = UNFILTERED | {
        "temperature": TEMPERATURE,
        "max_tokens": longest,
        "cap_tokens": True,
        "seed": seed,
    }
    transcripts = [llm.prepare(prompt, sample=index, **options) for index, prompt in enumerate(prompts)]
    recorders = [_Recorder(llm.engine.backend, llm.spec.loops) for _ in prompts]
    for transcript, recorder in zip(transcripts, recorders, strict=True):
        transcript.sequence.tap = recorder
    llm.complete(transcripts)

    recordings = []
    for prompt, transcript, recorder in zip(prompts, transcripts, recorders, strict=True):
        tokens = prompt + transcript.result.token_ids
        answer = range(len(prompt), len(tokens))
        recording = Recording(
            tokens=torch.tensor(tokens),
            answer_start=len(prompt),
            tapped=torch.stack([recorder.tapped[position] for position in range(len(tokens) - 1)]),
            likeliest=torch.from_numpy(np.stack([recorder.likeliest[position - 1] for position in answer])),
            chances=torch.from_numpy(np.stack([recorder.chances[position - 1] for position in answer])),
            keys=[transcript.sequence.key(position) for position in answer],
        )
        if recording.anchors:
            recordings.append(recording)
    return recordings


def record_many(llm: LLM, prompts: Sequence[list[int]], tokens: int) -> Iterator[list[Recording]]:
    """Batches of texts, of about `tokens` in all, with their prompts.

    Where the prompts are too few to use each once, every other one is an excerpt of an earlier answer.
    """
    random = np.random.default_rng(0)
    earlier: list[Recording] = []
    used = 0
    for seed in count(1):
        batch = []
        for index in range(min(_TEXTS_AT_ONCE, -(-tokens // LONGEST_ANSWER))):
            if earlier and used >= len(prompts) and index % 2:
                batch.append(_excerpt(llm, earlier[random.integers(len(earlier))], random))
            else:
                batch.append(prompts[used % len(prompts)])
                used += 1
        recordings = record(llm, batch, seed)
        yield recordings
        earlier += recordings
        tokens -= sum(len(recording.tokens) for recording in recordings)
        if tokens <= 0 or not recordings:
            return


def _excerpt(llm: LLM, recording: Recording, random: np.random.Generator) -> list[int]:
    """As a text to continue, or as often as a user's message."""
    start = recording.answer_start + random.integers(recording.anchors)
    excerpt = recording.tokens[start:-1][:_EXCERPT_TOKENS].tolist()
    if llm.tokenizer and random.integers(2):
        excerpt = asked(llm.tokenizer, llm.tokenizer.decode(excerpt))
    return excerpt[-(llm.spec.context // 2) :]
