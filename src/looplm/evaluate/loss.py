"""Loss and bits per byte on data. Every token of text is scored once, and of an example only the response."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from looplm.checkpoint.model import load
from looplm.data import NO_LOSS, Sources
from looplm.data.encoder import Run
from looplm.evaluate.depths import score_depths
from looplm.evaluate.measurement import Measurement, Score, mean_interval
from looplm.evaluate.passages import Passages, read_passages
from looplm.evaluate.scorer import Scorer
from looplm.evaluate.setting import Setting
from looplm.ops.devices import describe, explaining_memory
from looplm.util.errors import LooplmError, LooplmWarning, check_count
from looplm.util.progress import in_batches
lazy from looplm.llm import LLM

_BATCH_TOKENS = 1024
_PROMPTS = 8
_PROMPT_TOKENS = 64
_SAME_BYTES = 1.01  # a tokenizer may normalise a few characters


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
        self._sources = sources
        self._context = context
        self._limit = limit
        self._passages: dict[str, Passages] = {}  # by model

    def prepare(self, settings: Sequence[Setting]) -> None:
        models = {setting.model: setting.source for setting in settings}
        self._passages = read_passages(self._sources, models, self._context, self._limit)
        sizes = [each.bytes for each in self._passages.values()]
        if max(sizes) > _SAME_BYTES * min(sizes):
            cause = "the models' tokenizers or chat templates make different text of the same passages"
            warnings.warn(f"{cause}: from {min(sizes):,} to {max(sizes):,} bytes are scored", LooplmWarning, 2)

    def data(self, setting: Setting) -> Passages:
        """A model that `prepare` was not given is compared with no other."""
        if setting.model not in self._passages:
            self._passages |= read_passages(self._sources, {setting.model: setting.source}, self._context, self._limit)
        return self._passages[setting.model]

    def measure_exact(self, settings: Sequence[Setting], seed: int) -> list[Measurement]:
        """With the PyTorch model, for exact settings that differ only in depth."""
        first = settings[0]
        data = self.data(first)
        depths = [setting.depth for setting in settings]
        tallies = [_Tally() for _ in settings]
        model = load(first.model, first.dtype, device=first.device or "auto", initial_state=first.initial_state)
        device = model.embedding.device
        for (batch,) in in_batches(_batches(data.runs, _BATCH_TOKENS), 1, "scoring"):
            ids, targets = _padded([data.runs[index] for index in batch])
            model.spec.check_tokens(int(ids.max()), int(targets.max()))
            counts = (targets != NO_LOSS).sum(1).tolist()
            with explaining_memory("try a shorter --context, --dtype bfloat16 or --device cpu"):
                scored = score_depths(model, ids.to(device), targets.to(device), depths, seed)
            for tally, (losses, loops, seconds) in zip(tallies, scored, strict=True):
                tally.losses |= zip(batch, (part.numpy() for part in losses.split(counts)), strict=True)
                tally.loops += loops
                tally.seconds += seconds
        place = f"{describe(device)}, with PyTorch's operations"
        return [_measurement(data, tally, backend="pytorch", device=place) for tally in tallies]

    def measure(self, llm: LLM, settings: Sequence[Setting], seed: int) -> list[Measurement]:
        """With the engine."""
        data = self.data(settings[0])
        tallies = {setting.depth: _Tally() for setting in settings}
        scorer = Scorer(llm, list(tallies), seed=seed, **settings[0].options_at_any_depth)
        for (batch,) in in_batches(_batches(data.runs, 4 * _BATCH_TOKENS), 1, "scoring"):
            runs = [data.runs[index] for index in batch]
            wanted = [np.flatnonzero(run.targets != NO_LOSS) for run in runs]
            prompts = [(run.tokens.tolist(), int(places[0]) + 1) for run, places in zip(runs, wanted, strict=True)]
            for depth, tally in tallies.items():
                for index, places, scores in zip(batch, wanted, scorer.at(depth, prompts), strict=True):
                    tally.losses[index] = -scores.logprobs[places - places[0]].astype(np.float32)
                    tally.loops += int(scores.loops[places - places[0]].sum())
                tally.seconds = scorer.seconds[depth]
        return [_measurement(data, tallies[setting.depth], backend="engine") for setting in settings]


def _batches(runs: list[Run], tokens: int) -> list[list[int]]:
    """The runs' indices. Runs of like length go together, so that little is padding."""
    batches: list[list[int]] = []
    for index in sorted(range(len(runs)), key=lambda index: -runs[index].length):
        if not batches or (len(batches[-1]) + 1) * runs[batches[-1][0]].length > tokens:
            batches.append([])
        batches[-1].append(index)
    return batches


def _measurement(data: Passages, tally: _Tally, **facts: Any) -> Measurement:
    losses = np.concatenate([tally.losses[index] for index in range(len(data.runs))])
    loss = float(losses.mean(dtype=np.float64))
    if not math.isfinite(loss):
        raise LooplmError("the loss is not finite: the weights are damaged, or the state overflows at this depth")
    interval = mean_interval(losses)
    to_bits = len(losses) / max(1, data.bytes) / math.log(2)
    scores = [
        Score("loss", loss, interval),
        Score("bits_per_byte", loss * to_bits, interval and (interval[0] * to_bits, interval[1] * to_bits)),
    ]
    facts |= {"tokens": len(losses), "bytes": data.bytes, "context": data.context}
    prompts = [_prompt(run) for run in data.runs[:: max(1, len(data.runs) // _PROMPTS)][:_PROMPTS]]
    return Measurement(scores, facts, tally.loops / len(losses), tally.seconds, prompts, losses)


def _prompt(run: Run) -> list[int]:
    """The start of a text, or all of an example before its response."""
    length = _PROMPT_TOKENS if run.learned is None else 1 + int(run.learned[1:].argmax())
    return run.tokens[:length].tolist()


def _padded(runs: list[Run]) -> tuple[torch.Tensor, torch.Tensor]:
    ids = np.zeros((len(runs), max(run.length for run in runs)), np.int64)
    targets = np.full_like(ids, NO_LOSS)
    for row, run in enumerate(runs):
        ids[row, : run.length] = run.tokens[:-1]
        targets[row, : run.length] = run.targets
    return torch.from_numpy(ids), torch.from_numpy(targets)
