"""A run of next-token prediction, from start to end: its steps, validation and summary."""

import gc
import math
import os
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from looplm.checkpoint.model import Model
from looplm.data import NO_LOSS, Batch, Corpus, Split
from looplm.ops import reference
from looplm.ops.devices import describe, explaining_memory
from looplm.train.compiling import compile_blocks
from looplm.train.fitting import compute_dtype, micro_rows, should_compile, thriftier
from looplm.train.folder import RunFolder
from looplm.train.learner import Learner, Metrics
from looplm.train.logs import Entry, Logs
from looplm.train.objective import NextToken, Numbered, Validation
from looplm.train.prepare import prepare
from looplm.train.progress import Display
from looplm.train.ranks import Ranks, joined
from looplm.train.recipe import Recipe, read_recipe
from looplm.train.schedule import Schedule
from looplm.train.session import Sitting
from looplm.train.start import ease_start
from looplm.train.unroll import Unrolling
from looplm.util.errors import LooplmError, LooplmWarning
lazy from looplm.llm import LLM

VALIDATION_TOKENS = 8192


@dataclass
class Summary:
    steps: int
    parameters: int
    tokens: int
    seconds: float  # in steps, over every sitting
    tokens_per_second: float
    loss: float | None  # of the last step
    validation_loss: float | None
    validation_bits_per_byte: float | None
    sample: str | None = None


def train(
    start: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    sample: bool = True,
    quiet: bool = False,
    **settings: Any,
) -> Summary | None:
    """Train a design, a recipe or a MODEL into the folder `out`, or go on with the same run there.

    For `settings`, see `settings.py`. Under torchrun, only the first rank gets the summary.
    """
    recipe = read_recipe(start, settings)
    with joined(recipe.run.device) as ranks, warnings.catch_warnings(action="ignore" if ranks.index else None):
        with explaining_memory("try --lora 16, or --shard on several cards"):
            trainer = Trainer(recipe, RunFolder(out, ranks), ranks, Display(quiet or ranks.index > 0))
        summary, corpus, context = trainer.finish(), trainer.corpora[-1], trainer.schedules[-1].context
    del trainer
    if summary and sample:
        gc.collect()  # so that the sample has the memory that training had
        summary.sample = _sample(out, corpus, context, recipe.run.seed)
    return summary


class Trainer(Sitting):
    def __init__(self, recipe: Recipe, folder: RunFolder, ranks: Ranks, display: Display) -> None:
        self.run, self.folder, self.ranks, self.display = recipe.run, folder, ranks, display
        ready = prepare(recipe, folder, ranks)
        self.model, self.schedules, self.corpora = ready.model, ready.schedules, ready.corpora
        self.record, self.logs = ready.record, Logs(folder.path)
        self.steps = sum(schedule.steps for schedule in self.schedules)
        self.parameters = sum(parameter.numel() for parameter in Model(self.model.spec).parameters())
        self.compiled = should_compile(self.run, self.model.spec, self.schedules, ranks)
        if self.compiled:
            compile_blocks(self.model, max(schedule.deepest for schedule in self.schedules))
        dtype, boost = compute_dtype(self.run, ranks), 1 if recipe.model else ease_start(self.model)
        self.learner = Learner(
            self.model, ranks, muon=self.run.uses_muon, dtype=dtype, shard=self.run.shard, table_boost=boost
        )
        spec, trained = self.model.spec, sum(parameter.numel() for parameter in self.learner.parameters.values())
        size = f"{self.parameters:,} parameters" + f" ({trained:,} in LoRA)" * bool(self.run.lora)
        place = f"{ranks.count} x " * (ranks.count > 1) + describe(ranks.device)
        how = f"{str(dtype).removeprefix('torch.')} on {place}" + ", compiled at the first step" * self.compiled
        if ranks.device.type == "cuda" and any(mixer.kind == "deltanet" for mixer in spec.mixers):
            has_fla = reference.uses_fla(ranks.device, dtype)
            how += ", with flash-linear-attention" if has_fla else "; `pip install 'looplm[fla]'` speeds DeltaNet up"
        display.note(f"{size}, width {spec.width}, {spec.blocks} blocks, vocabulary {spec.vocab_size}; {how}")

    def finish(self) -> Summary | None:
        self._sit()
        return None if self.ranks.index else self._summary()

    def _remaining(self, done: int) -> Iterator[tuple[int, int, int, int]]:
        """(step from 1, stage, step in the stage from 0, first row). Stages on the same data go on through it."""
        before, rows = 0, dict[str, int]()
        for index, (schedule, corpus) in enumerate(zip(self.schedules, self.corpora, strict=True)):
            first, start = rows.get(corpus.fingerprint, 0), max(0, done - before)
            if start < schedule.steps:
                self._introduce(index)
            for own in range(start, schedule.steps):
                yield before + own + 1, index, own, first + own * schedule.batch
            before, rows[corpus.fingerprint] = before + schedule.steps, first + schedule.steps * schedule.batch

    def _introduce(self, index: int) -> None:
        schedule, corpus = self.schedules[index], self.corpora[index]
        title = f"Stage {index + 1}{f' ({schedule.name})' if schedule.name else ''}: " * (len(self.schedules) > 1)
        depth = f"{schedule.loops} loops" if schedule.depth == "fixed" else f"random depth around {schedule.loops}"
        size = f"{schedule.steps} steps of {schedule.batch} x {schedule.context} tokens"
        passes = f" ({schedule.steps * schedule.batch / corpus.train.size:.1f} epochs)" if corpus.train.size else ""
        self.display.note(f"{title}{size}{passes}, {depth}, objective {dict(schedule.objective)['kind']}")
        self.display.note(corpus.summary)
        if schedule.batch < self.ranks.count:
            warnings.warn(
                f"--batch {schedule.batch} leaves some of the {self.ranks.count} ranks idle", LooplmWarning, 2
            )

    def _step(self, step: int, index: int, own: int, first_row: int) -> Entry:
        schedule, corpus, began = self.schedules[index], self.corpora[index], time.perf_counter()
        loops, lr = schedule.draw_depth(own, self.run.seed, index), schedule.rate(own)
        how = Unrolling(loops, schedule.backprop_loops, schedule.recompute, self.compiled)
        batches = list(self._batches(corpus.train, first_row, schedule.batch, micro_rows(schedule, self.ranks)))
        objective = NextToken(schedule.objective, how, self.run.seed)
        if self.learner.shards:
            self.learner.shards.regather = schedule.regather
        metrics = self.learner.step(objective, batches, lr, schedule.weight_decay, schedule.clip)
        seconds, tokens = time.perf_counter() - began, schedule.batch * schedule.context
        entry = {"step": step, "stage": index + 1, "loops": loops, "lr": lr, "targets": round(metrics.pop("weight"))}
        entry |= metrics | {"seconds": seconds, "tokens_per_second": tokens / seconds, "time": time.time()}
        due = step % (self.run.eval_every or max(50, self.steps // 20)) == 0 or own == schedule.steps - 1
        if due and corpus.validation and corpus.validation.size:
            wanted = min(max(VALIDATION_TOKENS // schedule.context, schedule.batch), 4 * schedule.batch)
            rows = min(corpus.validation.size, wanted)
            entry["validation"] = self._measure(schedule, corpus.validation, rows)
        return entry

    def _measure(self, schedule: Schedule, split: Split, rows: int) -> Metrics:
        micro = min(micro_rows(schedule, self.ranks), math.ceil(rows / self.ranks.count))
        metrics = self.learner.measure(Validation(schedule.loops), self._batches(split, 0, rows, micro))
        metrics["bits_per_byte"] = metrics["loss"] / math.log(2) / split.bytes_per_token
        return {key: value for key, value in metrics.items() if key not in ("weight", "objective")}

    def _batches(self, split: Split, first: int, count: int, micro: int) -> Iterator[Numbered]:
        """This rank's share of `count` rows. Where they run out it has rows with no targets, to keep in step."""
        end = first + count
        for start in range(first, end, micro * self.ranks.count):
            own = start + micro * self.ranks.index
            batch = split.rows(own, micro) if own + micro <= end else _padded(split, own, end, micro)
            yield own, Batch._make(None if part is None else part.to(self.ranks.device) for part in batch)

    def _check(self, index: int) -> None:
        self._measure(self.schedules[index], self.corpora[index].train, 1)

    def _thriftier(self, index: int) -> str:
        return thriftier(self.schedules[index], self.ranks)

    def _summary(self) -> Summary:
        seconds = 0.0
        last: Entry = {}
        for last in self.logs.entries():
            seconds += last["seconds"]
        tokens = sum(each.steps * each.batch * each.context for each in self.schedules)
        checked = last.get("validation", {})
        figures = last.get("loss"), checked.get("loss"), checked.get("bits_per_byte")
        return Summary(self.steps, self.parameters, tokens, seconds, tokens / seconds if seconds else 0, *figures)


def _padded(split: Split, first: int, end: int, count: int) -> Batch:
    real = max(0, end - first)
    batch = split.rows(min(first, end - 1), max(1, real))
    order = torch.arange(count).clamp(max=len(batch.ids) - 1)
    batch = Batch._make(None if part is None else part[order] for part in batch)
    batch.targets[real:] = NO_LOSS
    return batch


def _sample(out: str | os.PathLike[str], corpus: Corpus, context: int, seed: int) -> str | None:
    """The saved model's continuation of the start of a text, or its answer to a prompt."""

    batch = (corpus.validation or corpus.train).rows(0, 1)
    prompt = batch.ids[0, : int((batch.targets[0] != NO_LOSS).int().argmax()) + 1 if batch.targets[0, 0] < 0 else 8]
    try:
        llm = LLM(os.path.abspath(out), device="cpu")  # 64 tokens do not repay compiling for a card
        ids = prompt.tolist()[: context - 1]
        (result,) = llm.generate([ids], max_tokens=min(64, context - len(ids)), seed=seed)
    except LooplmError as error:
        warnings.warn(f"the model is saved, but there is no sample: {error}", LooplmWarning, 2)
        return None
    return llm.tokenizer.decode(ids + result.token_ids) if llm.tokenizer else None
