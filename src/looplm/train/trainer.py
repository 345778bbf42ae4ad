"""A run of next-token prediction, from start to end.

`prepare` settles the model, and each stage's schedule and rows. `Session` runs the steps, with their logs and saves.
A step draws its depth, reads its rows and has the `Learner` update the model. All three follow from the step's
number alone, so a run resumes from nothing but that number, the weights and the optimiser's state.
"""

import gc
import math
import os
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

from torch import Tensor

from looplm.checkpoint.model import Model
from looplm.data import Split
from looplm.ops import reference
from looplm.ops.devices import describe, explaining_memory
from looplm.spec.axes import DeltaNet
from looplm.train.average import Average
from looplm.train.batches import micro_batches, step_batches
from looplm.train.budget import Clock
from looplm.train.compiling import CompileError, compile_blocks, explaining_failure, missing_tools, uncompile_blocks
from looplm.train.fitting import compute_dtype, memory_advice, micro_rows, should_compile, validation_micro_rows
from looplm.train.folder import RunFolder
from looplm.train.keeping import Standing
from looplm.train.learner import Learner, Metrics, Objective
from looplm.train.logs import Entry, Logs
from looplm.train.methods import Segments
from looplm.train.objective import NextToken, Numbered, Validation
from looplm.train.peft_adapter import save_adapter
from looplm.train.prepare import Stage, prepare
from looplm.train.progress import Display
from looplm.train.ranks import Ranks, joined
from looplm.train.recipe import Recipe, read_recipe
from looplm.train.record import BOOKMARKS
from looplm.train.rows import resize
from looplm.train.sample import sample_text
from looplm.train.schedule import Schedule
from looplm.train.segments import SegmentLoss, Unfinished
from looplm.train.session import Session
from looplm.train.start import ease_start
from looplm.train.unroll import Unrolling
from looplm.util.errors import LooplmError, LooplmWarning

VALIDATION_TOKENS = 8192
_FEWEST_VALIDATION_ROWS = 4
_STEPS_BETWEEN_VALIDATIONS = 50


@dataclass
class Summary:
    steps: int
    parameters: int
    tokens: int
    seconds: float  # in steps, over every session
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
    return train_recipe(read_recipe(start, settings), out, sample=sample, quiet=quiet)


def train_recipe(recipe: Recipe, out: str | os.PathLike[str], *, sample: bool, quiet: bool) -> Summary | None:
    with joined(recipe.run.device) as ranks, warnings.catch_warnings(action="ignore" if ranks.index else None):
        folder = RunFolder(out, ranks)
        with explaining_memory("try --lora 16, or --shard on several cards"):
            trainer = Trainer(recipe, folder, ranks, Display(quiet or ranks.index > 0))
        summary = trainer.finish()
        if trainer.run.lora and recipe.model:
            with trainer.average.in_use():
                save_adapter(trainer.model, recipe.model, folder.path, ranks)
    if summary and sample and not trainer.model.spec.in_place:
        corpus = trainer.stages[-1].corpus
        seed = trainer.run.seed
        del trainer
        gc.collect()  # so that the sample has the memory that training had
        summary.sample = sample_text(folder.path, corpus, seed)
    return summary


class Trainer(Session):
    def __init__(self, recipe: Recipe, folder: RunFolder, ranks: Ranks, display: Display) -> None:
        prepared = prepare(recipe, folder, ranks)
        self.folder = folder
        self.ranks = ranks
        self.display = display
        self.logs = Logs(folder.path)
        self.run = prepared.recipe.run
        self.model = prepared.model
        self.record = prepared.record
        self.stages = prepared.stages
        self.bookmarks = prepared.bookmarks
        self.unfinished: dict[int, Unfinished] = {}  # of objective 'segments'
        self.schedules = [stage.schedule for stage in self.stages]
        self.clock = Clock(self.schedules, ranks)
        self.parameters = sum(parameter.numel() for parameter in Model(self.model.spec).parameters())
        self.compiled = should_compile(self.run, self.model.spec, self.schedules, ranks) and self._can_compile()
        if self.compiled:
            compile_blocks(self.model, max(schedule.deepest for schedule in self.schedules))
        table_boost = 1 if recipe.model else ease_start(self.model)
        self.learner = Learner(
            self.model,
            ranks,
            muon=self.run.uses_muon,
            dtype=compute_dtype(self.run, ranks),
            shard=self.run.shard,
            table_boost=table_boost,
            carry_boost=self.record["carry_boost"],
        )
        is_averaged = any(schedule.average for schedule in self.schedules)
        if is_averaged and self.run.shard:
            raise LooplmError("an average of the weights is kept whole, so it cannot go with --shard")
        self.average = Average(self.learner.parameters if is_averaged else {})
        for note in (f"{self._describe_model()}; {self._describe_machine()}", *prepared.notes):
            display.note(note)

    def _can_compile(self) -> bool:
        missing = missing_tools(self.ranks.device)
        if missing:
            self._warn_of_eager(missing)
        return not missing

    def _warn_of_eager(self, cause: str) -> None:
        warnings.warn(f"{cause}; training goes on without compiling, which is slower", LooplmWarning, 2)

    def finish(self) -> Summary | None:
        self._run()
        return None if self.ranks.index else self._summary()

    def _step(self, step: int, index: int, stage_step: int, /) -> Entry:
        began = time.perf_counter()
        stage = self.stages[index]
        schedule = stage.schedule
        # Stages are counted on from those of earlier runs, so that an extension draws new depths.
        loops = schedule.draw_depth(stage_step, self.run.seed, len(self.record["rows"]) + index)
        lr = schedule.rate(stage_step)
        first_row = stage.rows["first"] + stage_step * schedule.batch
        rows_at_once = micro_rows(schedule, self.ranks)
        with self._saving_if_reading_fails(step - 1, index):
            batches = step_batches(stage.corpus, first_row, schedule.batch, rows_at_once, self.ranks)
        if not stage_step:
            self.unfinished.clear()
        metrics = self._update(stage, batches, loops, lr)
        self.average.update(schedule.average)
        seconds = time.perf_counter() - began
        if self.clock.is_needed:
            self.clock.count(index, seconds)
            self._follow_clock()
            schedule = self.schedules[index]

        tokens = schedule.batch * schedule.context
        entry = {"step": step, "stage": index + 1, "loops": loops, "lr": lr, "targets": round(metrics.pop("weight"))}
        entry |= metrics | {"seconds": seconds, "tokens_per_second": tokens / seconds, "time": time.time()}
        held_out = stage.corpus.validation
        if held_out and held_out.size:
            # The same rows whatever the batch and the ranks, so that runs can be compared.
            rows = min(held_out.size, max(_FEWEST_VALIDATION_ROWS, VALIDATION_TOKENS // schedule.context))
            if step % self._validation_interval(schedule, rows) == 0 or stage_step == schedule.steps - 1:
                entry["validation"] = self._validate(schedule, held_out, rows)
        return entry

    @contextmanager
    def _saving_if_reading_fails(self, done: int, index: int) -> Iterator[None]:
        """A stream may break at any step. The model is then as the step before has left it."""
        try:
            yield
        except LooplmError as error:
            if done > self.ranks.on_first(self.folder.saved_step):
                self._save(done, index)
            left = f"step {done} is saved, and the same command resumes" if done else "nothing was saved"
            raise LooplmError(f"{error}; {left}") from error

    def _update(self, stage: Stage, batches: list[Numbered], loops: int, lr: float) -> Metrics:
        schedule = stage.schedule
        unrolling = Unrolling(loops, schedule.backprop_loops, schedule.recompute, self.compiled)
        objective: Objective = NextToken(schedule.objective, unrolling, self.run.seed, stage.teacher)
        if isinstance(schedule.objective, Segments):
            objective = SegmentLoss(schedule.objective, unrolling, self.run.seed, batches[0][0], self.unfinished)
        if self.learner.shards:
            self.learner.shards.regather = schedule.regather
        try:
            with explaining_failure() if self.compiled else nullcontext():
                return self.learner.step(objective, batches, lr, schedule.weight_decay, schedule.clip)
        except CompileError as error:
            if self.ranks.count > 1:  # the other ranks may be part way through the step
                raise LooplmError(f"{error}; pass --no-compile{self.folder.what_is_left()}") from error
            self._warn_of_eager(str(error))
        self.compiled = False
        uncompile_blocks(self.model)
        return self._update(stage, batches, loops, lr)

    def _follow_clock(self) -> None:
        """Give each stage whose budget is in minutes the steps that now seem to fit."""
        for index, steps in self.clock.lengths().items():
            self.schedules[index] = replace(self.schedules[index], steps=steps)
            self.stages[index] = replace(self.stages[index], schedule=self.schedules[index])
            resize(self.record, [stage.corpus for stage in self.stages], index, steps)

    @property
    def _validates(self) -> bool:
        return any(stage.corpus.validation and stage.corpus.validation.size for stage in self.stages)

    def _standing(self, entry: Entry, index: int) -> Standing | None:
        if "validation" not in entry:
            return None
        stage = self.stages[index]
        return Standing(entry["validation"]["loss"], f"{stage.corpus.fingerprint} {stage.schedule.context}")

    def _validation_interval(self, schedule: Schedule, rows: int) -> int:
        """A run with small batches validates less often, so that it spends no larger a share of its time on it."""
        usual = _STEPS_BETWEEN_VALIDATIONS * math.ceil(rows / (4 * schedule.batch))
        interval = max(usual, self.steps // 20)
        if self.clock.is_needed:  # the steps are an estimate, whose every change must not move the validations
            interval = usual << round(math.log2(interval / usual))
        return self.run.eval_every or interval

    def _validate(self, schedule: Schedule, held_out: Split, rows: int) -> Metrics:
        with self.average.in_use():
            metrics = self._measure(schedule, held_out, rows)
        bits = metrics["loss"] * metrics["weight"] / math.log(2)
        metrics["bits_per_byte"] = bits / max(1, held_out.count_bytes(0, rows))
        return {key: value for key, value in metrics.items() if key not in ("weight", "objective")}

    def _measure(self, schedule: Schedule, split: Split, rows: int) -> Metrics:
        rows_at_once = min(validation_micro_rows(schedule, self.ranks), math.ceil(rows / self.ranks.count))
        validation = Validation(schedule.loops, compares_loops=schedule.objective.last_loop_share is not None)
        return self.learner.measure(validation, micro_batches(split, 0, rows, rows_at_once, self.ranks))

    def _state(self) -> dict[str, Tensor]:
        return super()._state() | self.average.state | self.clock.state

    def _restore(self, step: int) -> None:
        super()._restore(step)
        self._follow_clock()

    def _plain_model(self) -> Model | None:
        with self.average.in_use():
            return super()._plain_model()

    def _after_save(self) -> None:
        self._log(self.bookmarks.save, self.folder.path / BOOKMARKS)

    def _check(self, index: int) -> None:
        stage = self.stages[index]
        self._measure(stage.schedule, stage.corpus.head or stage.corpus.train, 1)

    def _memory_advice(self, index: int) -> str:
        return memory_advice(self.stages[index].schedule, self.ranks)

    # What the user is told

    def _show(self, entry: Entry) -> None:
        if self.clock.has_timed_a_step or not self.clock.is_needed:  # until then, nobody knows how many are left
            super()._show(entry)

    def _describe_model(self) -> str:
        spec = self.model.spec
        size = f"{self.parameters:,} parameters"
        if self.run.lora:
            size += f" ({sum(parameter.numel() for parameter in self.learner.parameters.values()):,} in LoRA)"
        return f"{size}, width {spec.width}, {spec.blocks} blocks, vocabulary {spec.vocab_size}"

    def _describe_machine(self) -> str:
        device = self.ranks.device
        place = f"{self.ranks.count} x {describe(device)}" if self.ranks.count > 1 else describe(device)
        text = f"{str(self.learner.dtype).removeprefix('torch.')} on {place}"
        if self.compiled:
            text += ", compiled at the first step"
        mixers = (block.mixer for stage in self.model.spec.stages for block in stage.blocks)
        if device.type == "cuda" and any(isinstance(mixer, DeltaNet) for mixer in mixers):
            if reference.uses_fla(device, self.learner.dtype):
                text += ", with flash-linear-attention"
            elif find_spec("fla") is None:
                text += "; `pip install 'looplm[fla]'` speeds DeltaNet up"
        return text

    def _introduce(self, index: int) -> None:
        stage = self.stages[index]
        schedule = stage.schedule
        length = f"{schedule.minutes:g} minutes in" if schedule.minutes else schedule.steps
        text = f"{self._stage_title(index)}{length} steps of {schedule.batch} x {schedule.context} tokens"
        if stage.corpus.train.size and not schedule.minutes:
            text += f" ({schedule.steps * schedule.batch / stage.corpus.train.size:.1f} epochs)"
        depth = f"{schedule.loops} loops" if schedule.depth == "fixed" else f"random depth around {schedule.loops}"
        taught = f", taught by {stage.teacher.name}" if stage.teacher else ""
        self.display.note(f"{text}, {depth}, objective {dict(schedule.objective)['kind']}{taught}")
        self.display.note(stage.corpus.summary)
        if schedule.batch < self.ranks.count:
            message = f"--batch {schedule.batch} leaves some of the {self.ranks.count} ranks idle"
            warnings.warn(message, LooplmWarning, 2)

    def _summary(self) -> Summary:
        seconds = 0.0
        last: Entry = {}
        for last in self.logs.entries():
            seconds += last["seconds"]
        tokens = sum(schedule.steps * schedule.batch * schedule.context for schedule in self.schedules)
        validation = last.get("validation", {})
        return Summary(
            steps=self.steps,
            parameters=self.parameters,
            tokens=tokens,
            seconds=seconds,
            tokens_per_second=tokens / seconds if seconds else 0,
            loss=last.get("loss"),
            validation_loss=validation.get("loss"),
            validation_bits_per_byte=validation.get("bits_per_byte"),
        )
