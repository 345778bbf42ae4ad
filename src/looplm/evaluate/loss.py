"""Loss and bits per byte on data. Every token of text is scored once, and of an example only the response."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from looplm.checkpoint.generation import GENERATION_CONFIG
from looplm.checkpoint.model import load
from looplm.data import NO_LOSS, Sources
from looplm.data.corpus import tokenised
from looplm.data.encoder import Encoder, Run
from looplm.data.store import Store
from looplm.evaluate.accuracy import DEFAULT_PROBLEMS
from looplm.evaluate.depths import score_depths
from looplm.evaluate.measurement import Measurement, Score, check_count, in_batches, mean_interval
from looplm.evaluate.scorer import Scorer
from looplm.evaluate.setting import Setting
from looplm.ops.devices import describe, explaining_memory
from looplm.tasks import Task
from looplm.util.errors import LooplmError
lazy from looplm.llm import LLM

DEFAULT_CONTEXT = 1024
_BATCH_TOKENS = 1024
_PROMPTS, _PROMPT_TOKENS = 8, 64


@dataclass
class _Tally:
    losses: dict[int, np.ndarray] = field(default_factory=dict)  # by run
    loops: int = 0
    seconds: float = 0.0


class Loss:
    def __init__(self, sources: Sources, context: int | None = None, limit: int | None = None) -> None:
        """Text is read in windows of `context` tokens. `limit` takes only that many windows or examples."""
        check_count("context", context)
        check_count("limit", limit)
        self._sources, self._context, self._limit = sources, context, limit
        self._opened: dict[str, _Data] = {}

    def data(self, setting: Setting) -> _Data:
        if setting.model not in self._opened:
            self._opened[setting.model] = _Data(self._sources, setting, self._context, self._limit)
        return self._opened[setting.model]

    def measure_exact(self, settings: Sequence[Setting], seed: int) -> list[Measurement]:
        """With the PyTorch model, for exact settings that differ only in depth."""
        first, tallies = settings[0], [_Tally() for _ in settings]
        data = self.data(first)
        model = load(first.model, first.dtype, device=first.device or "auto", initial_state=first.initial_state)
        device = model.embedding.device
        for (batch,) in in_batches(data.batches(), 1, "scoring"):
            ids, targets = _padded([data.runs[index] for index in batch])
            model.spec.check_tokens(int(ids.max()), int(targets.max()))
            counts = (targets != NO_LOSS).sum(1).tolist()
            with explaining_memory("try a shorter --context, --dtype bfloat16 or --device cpu"):
                scored = score_depths(
                    model, ids.to(device), targets.to(device), [each.depth for each in settings], seed
                )
            for tally, (losses, loops, seconds) in zip(tallies, scored, strict=True):
                tally.losses |= zip(batch, (part.numpy() for part in losses.split(counts)), strict=True)
                tally.loops, tally.seconds = tally.loops + loops, tally.seconds + seconds
        place = f"{describe(device)}, with PyTorch's operations"
        return [data.measurement(tally, backend="pytorch", device=place) for tally in tallies]

    def measure(self, llm: LLM, settings: Sequence[Setting], seed: int) -> list[Measurement]:
        """With the engine."""
        data, tallies = self.data(settings[0]), {setting.depth: _Tally() for setting in settings}
        scorer = Scorer(llm, list(tallies), exit_threshold=settings[0].exit_threshold, seed=seed)
        for (batch,) in in_batches(data.batches(4 * _BATCH_TOKENS), 1, "scoring"):
            runs = [data.runs[index] for index in batch]
            wanted = [np.flatnonzero(run.targets != NO_LOSS) for run in runs]
            prompts = [(run.tokens.tolist(), int(places[0]) + 1) for run, places in zip(runs, wanted, strict=True)]
            for depth, tally in tallies.items():
                for index, places, scores in zip(batch, wanted, scorer.at(depth, prompts), strict=True):
                    tally.losses[index] = -scores.logprobs[places - places[0]].astype(np.float32)
                    tally.loops += int(scores.loops[places - places[0]].sum())
                tally.seconds = scorer.seconds[depth]
        return [data.measurement(tallies[setting.depth], backend="engine") for setting in settings]


class _Data:
    """The sources in one model's tokens."""

    def __init__(self, sources: Sources, setting: Setting, context: int | None, limit: int | None) -> None:
        companions, self._most = setting.checkpoint.companions(), setting.spec.context
        if (context or 0) > self._most:
            raise LooplmError(f"context {context} is more than the {self._most} that {setting.model} has")
        trained = json.loads(companions[GENERATION_CONFIG]).get("trained_context")
        self.context = min(context or trained or DEFAULT_CONTEXT, self._most)
        self._encoder = encoder = Encoder.from_companions(companions)
        self.runs = list(islice(chain.from_iterable(map(self._runs, tokenised(sources, encoder)[0])), limit))
        if not self.runs:
            raise LooplmError("the data holds only special tokens, so there is nothing to score")
        self.bytes = encoder.count_bytes(np.concatenate([run.targets for run in self.runs]))

    def _runs(self, source: Store | Task) -> Iterator[Run]:
        if isinstance(source, Task):
            yield from self._encoder.completions(source.problems("test", 0, DEFAULT_PROBLEMS))
            return
        if source.facts.longest > self._most:
            needs = f"needs a context of {source.facts.longest} tokens, and the model has {self._most}"
            raise LooplmError(f"{source.facts.longest_place}: this example, the longest, {needs}")
        yield from self._windows(source.text)
        yield from (source.example(index, self._most) for index in range(source.examples))

    def _windows(self, text: np.ndarray) -> Iterator[Run]:
        """Each document starts afresh, and the tokens between documents are not scored."""
        start, marks = 0, [self._encoder.opening_id, self._encoder.end_id]
        while start < len(text) - 1:
            window = text[start : start + self.context + 1]
            ends = np.flatnonzero((window[1:] == marks[0]) | (window[1:] == marks[1]))
            length = int(ends[0]) if len(ends) else len(window) - 1
            if length:
                yield Run(window[: length + 1])
            start += length + bool(len(ends))

    def batches(self, tokens: int = _BATCH_TOKENS) -> list[list[int]]:
        """Runs of like length go together, so that little is padding."""
        batches: list[list[int]] = []
        for index in sorted(range(len(self.runs)), key=lambda index: -self.runs[index].length):
            if not batches or (len(batches[-1]) + 1) * self.runs[batches[-1][0]].length > tokens:
                batches.append([])
            batches[-1].append(index)
        return batches

    def measurement(self, tally: _Tally, **facts: Any) -> Measurement:
        losses = np.concatenate([tally.losses[index] for index in range(len(self.runs))])
        loss, interval = float(losses.mean(dtype=np.float64)), mean_interval(losses)
        if not math.isfinite(loss):
            raise LooplmError("the loss is not finite: the weights are damaged, or the state overflows at this depth")
        to_bits = len(losses) / max(1, self.bytes) / math.log(2)
        scores = [
            Score("loss", loss, interval),
            Score("bits_per_byte", loss * to_bits, interval and (interval[0] * to_bits, interval[1] * to_bits)),
        ]
        facts |= {"tokens": len(losses), "bytes": self.bytes, "context": self.context}
        prompts = [_prompt(run) for run in self.runs[:: max(1, len(self.runs) // _PROMPTS)][:_PROMPTS]]
        return Measurement(scores, facts, tally.loops / len(losses), tally.seconds, prompts, losses)


def _prompt(run: Run) -> list[int]:
    return run.tokens[: _PROMPT_TOKENS if run.learned is None else 1 + int(run.learned[1:].argmax())].tolist()


def _padded(runs: list[Run]) -> tuple[torch.Tensor, torch.Tensor]:
    ids = np.zeros((len(runs), max(run.length for run in runs)), np.int64)
    targets = np.full_like(ids, NO_LOSS)
    for row, run in enumerate(runs):
        ids[row, : run.length], targets[row, : run.length] = run.tokens[:-1], run.targets
    return torch.from_numpy(ids), torch.from_numpy(targets)
