"""Everything that happens before the first step. Whatever can be refused is refused here, and nothing is written.

`prepare` settles the tokenizer, the design, and then each stage's settings and rows, and describes them in a record.
A folder that has a record already is resumed only if the two agree.
"""

import math
import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from looplm.checkpoint.model import Model, build, load
from looplm.checkpoint.opening import open_source
from looplm.checkpoint.source import ModelSource
from looplm.data import Bookmarks, Corpus, longest_example, open_data, open_grids, read_grids, vocabulary_size
from looplm.model.network import Network
from looplm.spec import ModelSpec
from looplm.spec.recipe_file import Table
from looplm.train import inheriting, lora
from looplm.train.budget import budget_steps
from looplm.train.fitting import compute_dtype, fitted
from looplm.train.folder import RunFolder, saved_step
from looplm.train.learner import CARRY_BOOST
from looplm.train.ranks import Ranks
from looplm.train.recipe import Recipe
from looplm.train.record import (
    BOOKMARKS,
    Inherited,
    RowSpan,
    RunRecord,
    flat,
    read_record,
    refuse_another,
    stage_settings,
    weights_digest,
)
from looplm.train.rows import next_span, rows_read, stage_spans
from looplm.train.schedule import CONTEXT, Schedule, default_ramps, filled, scheduled, trained_spec
from looplm.train.settings import RunSettings, StageSettings
from looplm.train.teacher import Teacher, Teachers
from looplm.train.tokenizer import run_companions, trained_context, with_trained_context
from looplm.util.errors import LooplmError, LooplmWarning

_NOT_THE_RESULT = {"name", "micro_batch", "recompute", "regather"}
_CONTEXT_MULTIPLE = 32
_DECAY = 0.6  # of the last stage


@dataclass(frozen=True)
class Stage:
    schedule: Schedule
    corpus: Corpus
    rows: RowSpan
    teacher: Teacher | None


@dataclass
class Prepared:
    recipe: Recipe  # with the settings that it has inherited
    model: Model
    stages: list[Stage]
    record: RunRecord
    bookmarks: Bookmarks  # in the streams that the stages read
    notes: list[str] = field(default_factory=list)  # for the user


def prepare(recipe: Recipe, folder: RunFolder, ranks: Ranks) -> Prepared:
    source = open_source(recipe.model) if recipe.model else None
    if recipe.run.lora and not source:
        raise LooplmError("--lora adapts a trained model, and a design has no weights yet")
    sources = [each for stage in recipe.stages for each in stage.all_data]
    ranks.on_first(lambda: folder.refuse_overlap(sources, source.folder if source else None))
    return _Preparation(recipe, source, folder, ranks).finish()


class _Preparation:
    def __init__(self, recipe: Recipe, source: ModelSource | None, folder: RunFolder, ranks: Ranks) -> None:
        self.source = source
        self.folder = folder
        self.ranks = ranks
        self.saved = ranks.on_first(folder.record)
        self.from_old_release = self.saved is not None and "stage_rows" not in self.saved  # 0.2.1 or before
        self.companions = ranks.on_first(
            lambda: run_companions(recipe, source, folder.path if self.saved and folder.saved_step() else None)
        )
        self.earlier = earlier_run(source) if source and not self.saved else None
        last_folder = source.folder if source and self.earlier else folder.path
        self.bookmarks = ranks.on_first(lambda: Bookmarks(last_folder and last_folder / BOOKMARKS))
        inherited = ranks.on_first(lambda: self._inherited(recipe))
        self.recipe = inheriting.with_inherited(recipe, inherited)
        self.in_place = (source.spec if source else recipe.spec()).in_place
        self.spec = self._spec()
        self.teachers = Teachers(self.spec, self.companions, ranks.device, compute_dtype(self.recipe.run, ranks))
        self.stages: list[Stage] = []
        self.record = RunRecord(
            identity=self._run_identity(),
            defaults=[],
            inherited=inherited,
            extra_data=[stage.extra_data for stage in self.recipe.stages],
            rows=self._rows_of_earlier_runs(),
            stage_rows=[],
            carry_boost=self._carry_boost(),
        )

    def finish(self) -> Prepared:
        self._refuse_another_run()  # already, so that the saved stages can be relied on to match these in number
        for index, given in enumerate(self.recipe.stages):
            self._add_stage(index, given)
        run = self.recipe.run
        schedules = [stage.schedule for stage in self.stages]
        if run.lora and not all(schedule.objective.trains_network for schedule in schedules):
            raise LooplmError("a gate-only stage has nothing to train under --lora, which freezes the gate")
        model = load_for_training(self.source, run, self.ranks) if self.source else build(self.spec, run.seed)
        self.record["identity"]["starting weights"] = weights_digest(model) if self.source else "random"
        self._refuse_another_run()

        model.spec = trained_spec(self.spec, schedules, fresh=not self.source)
        model.companions = self.companions
        if not self.in_place and (not self.source or trained_context(self.companions)):
            model.companions = with_trained_context(self.companions, max(each.context for each in schedules))
        if run.lora:
            lora.add_factors(model, run.lora, run.seed)
        return Prepared(self.recipe, model, self.stages, self.record, self.bookmarks, self._notes())

    # The whole run

    def _inherited(self, recipe: Recipe) -> Inherited:
        if self.earlier:
            return inheriting.inherit(recipe, self.earlier, self.companions)
        nothing = inheriting.nothing_inherited(recipe)
        return self.saved.get("inherited", nothing) if self.saved else nothing

    def _rows_of_earlier_runs(self) -> list[RowSpan]:
        if self.earlier and self.source and self.source.folder:
            return rows_read(self.earlier, saved_step(self.source.folder))
        return self.saved.get("rows", []) if self.saved else []

    def _carry_boost(self) -> float:
        if self.saved:
            return self.saved.get("carry_boost", 1.0)
        return CARRY_BOOST if self.source else 1.0

    def _spec(self) -> ModelSpec:
        owner = "data" if self.in_place else "tokenizer"
        words = self._ids_in_grids() if self.in_place else vocabulary_size(self.companions)
        if self.source:
            if words > self.source.spec.vocab_size:
                raise LooplmError(f"the {owner} has {words} tokens, and the model only {self.source.spec.vocab_size}")
            return self.source.spec
        asked = self.recipe.spec().vocab_size if "vocab_size" in self.recipe.design else words
        if asked < words:
            warnings.warn(f"vocab_size is raised from {asked} to the {owner}'s {words}", LooplmWarning, 2)
        spec = self.recipe.spec(vocab_size=max(asked, words))
        if self.saved and self.from_old_release:
            # It built the model for the depth at the top of the file. The stages' depths are compared in any case.
            identity = self.saved["identity"]
            return spec.replace(loops=identity.get("model.loops"), trained_loops=identity.get("model.trained_loops"))
        return spec

    def _ids_in_grids(self) -> int:
        return 1 + max(read_grids(sources).largest_id for stage in self.recipe.stages for sources in stage.all_data)

    def _run_identity(self) -> Table:
        run = self.recipe.run
        identity = {
            "seed": run.seed,
            "lora": run.lora,
            "stages": len(self.recipe.stages),
            "optimizer": run.optimizer_name,
            "vocab_size": self.recipe.design.get("vocab_size"),
        }
        return identity | flat("model", self.spec.model_dump(mode="json"))

    def _refuse_another_run(self) -> None:
        if self.saved:
            one_stage = len(self.recipe.stages) == 1
            refuse_another(self.saved["identity"], self.record["identity"], self.folder.path, one_stage)

    def _notes(self) -> list[str]:
        notes = []
        kept = inheriting.describe(self.record["inherited"])
        if kept:
            notes.append(f"From the run in {self.recipe.model}: {kept}.")
        first = self.stages[0]
        if self.earlier and first.rows["first"]:
            last_lr = stage_settings(self.earlier, len(self.earlier["defaults"]))["lr"]
            rates = f"lr is {first.schedule.lr:.3g}, and was {last_lr:.3g}"
            notes.append(f"The data goes on after row {first.rows['first']:,}; {rates}.")
        return notes

    # Each stage

    def _add_stage(self, index: int, given: StageSettings) -> None:
        _refuse_idle_settings(given, self.in_place)
        needed = self.ranks.on_first(lambda: self._context_needed(given))  # which also fills the cache
        stage = self._filled(index, given, needed)
        assert stage.context
        if stage.context > self.spec.context:
            raise LooplmError(f"a context of {stage.context} is more than the model's {self.spec.context}")
        fields = stage.model_dump(mode="json", exclude={"data", "mix", "validation"})
        if self.from_old_release and needed > stage.context:
            # Its examples have gained tokens that the old release left out.
            overlong = "truncate" if needed > self.spec.context else stage.overlong
            stage = stage.model_copy(update={"context": min(needed, self.spec.context), "overlong": overlong})
        teacher = self.teachers.of(stage)  # before fitting, which then sees the memory that it takes
        fields["teacher"] = teacher and teacher.digest
        fit = self._fit(stage)
        fields |= fit
        schedule = scheduled(stage.model_copy(update=fit), self.spec)
        if teacher:
            schedule = replace(schedule, teacher_flops=teacher.token_flops(schedule.context))
            self.record.setdefault("teacher_flops", {})[index + 1] = schedule.teacher_flops
        corpus, rows = self._open_rows(index, stage, schedule)
        schedule = replace(schedule, steps=self._steps(index, stage, schedule, corpus))
        fields["steps"] = schedule.steps
        rows["count"] = schedule.steps * schedule.batch
        self.stages.append(Stage(schedule, corpus, rows, teacher))

        deciding = {key: value for key, value in fields.items() if key not in _NOT_THE_RESULT}
        self.record["identity"] |= flat(f"stage {index + 1}", deciding | {"data": self._data_identity(index, corpus)})
        self.record["defaults"].append({key: fields[key] for key in fields if key not in given.model_fields_set})
        self.record["stage_rows"].append(rows)

    def _steps(self, index: int, stage: StageSettings, schedule: Schedule, corpus: Corpus) -> int:
        """A run keeps the length that it began with, though a later release may count FLOPs or rows in another way."""
        unit, amount = stage.budget
        stored = stage_settings(self.saved, index + 1) if self.saved else {}
        if stored.get(unit) == amount:
            return int(stored["steps"])
        return budget_steps(stage, schedule, self.spec, corpus.train.size)

    def _context_needed(self, stage: StageSettings) -> int:
        """For the longest example, unless it may be cut or dropped."""
        if self.in_place:
            return read_grids(stage.data).cells
        longest = max(longest_example(sources, self.companions, self.spec.prefix_lm) for sources in stage.all_data)
        return longest if stage.overlong == "refuse" else 0

    def _fit(self, stage: StageSettings) -> Table:
        run = self.recipe.run
        trainable = lora.factor_count(Network(self.spec), run.lora) if run.lora else None
        return self.ranks.on_first(lambda: fitted(stage, self.spec, run, self.ranks, trainable))

    def _filled(self, index: int, given: StageSettings, needed: int) -> StageSettings:
        rounded = math.ceil(needed / _CONTEXT_MULTIPLE) * _CONTEXT_MULTIPLE
        usual = trained_context(self.companions) or (2 * CONTEXT if self.source else CONTEXT)
        context = needed if self.in_place else min(self.spec.context, max(usual, rounded))
        defaults = {"context": context} | self._default_rates(index, given)
        if self.saved:
            # Defaults may change between releases, and the free memory between days. A run keeps those it began with,
            # unless these examples do not fit them: that is another run, and its refusal should name the data.
            kept = self.saved["defaults"][index]
            if self.from_old_release or kept.get("context", needed) >= min(needed, self.spec.context):
                defaults |= kept
        return filled(given, self.spec, defaults)

    def _default_rates(self, index: int, given: StageSettings) -> dict[str, Any]:
        width = self.spec.width
        tuning_rate = (1 if self.recipe.run.lora else 0.1) / width
        # The first stage warms up, as does any that follows a decay, and the last one decays.
        warms_up = index == 0 or self.stages[-1].schedule.decay > 0
        is_last = index == len(self.recipe.stages) - 1
        return {
            "lr": tuning_rate if self.source else 0.1 / width**0.5,
            **default_ramps(given, warms_up, _DECAY if is_last else 0),
            "weight_decay": 0 if self.source else 0.1,
        }

    def _open_rows(self, index: int, stage: StageSettings, schedule: Schedule) -> tuple[Corpus, RowSpan]:
        def opened(order: int) -> Corpus:
            if self.in_place:
                return open_grids(
                    stage.data, order, validation=stage.validation, symmetries=stage.symmetries, blanks=stage.blanks
                )
            return open_data(
                stage.data,
                self.companions,
                schedule.context,
                order,
                mix=stage.mix,
                validation=stage.validation,
                overlong=stage.overlong,
                after=[earlier.corpus for earlier in self.stages],
                prefix_lm=self.spec.prefix_lm,
                bookmarks=self.bookmarks,
            )

        if self.saved:
            rows = stage_spans(self.saved)[index]
            return opened(rows["order"]), rows
        seed = self.recipe.run.seed
        corpus = opened(seed)
        rows = next_span(self.record["rows"] + self.record["stage_rows"], corpus, seed, schedule.steps * schedule.batch)
        return corpus if rows["order"] == seed else opened(rows["order"]), rows

    def _data_identity(self, index: int, corpus: Corpus) -> str:
        """An old release's fingerprint cannot be worked out again where the same files now give other tokens."""
        if not (self.saved and self.from_old_release and corpus.revised):
            return corpus.fingerprint
        stored: str = stage_settings(self.saved, index + 1)["data"]
        if stored != corpus.fingerprint:
            message = "an older looplm began this run, and read such data less exactly, so it cannot be compared"
            warnings.warn(f"{message}; the run goes on with the rows as they are read now", LooplmWarning, 2)
        return stored


def _refuse_idle_settings(stage: StageSettings, in_place: bool) -> None:
    for key in ("teacher_weight", "teacher_temperature"):
        if key in stage.model_fields_set and stage.teacher is None:
            raise LooplmError(f"'{key}' would do nothing without a teacher; give --teacher MODEL")
    for key in ("context", "mix") if in_place else ("symmetries", "blanks"):
        if getattr(stage, key):
            kind = "text, and this model answers in place" if in_place else "grids, which need a design with in_place"
            raise LooplmError(f"'{key}' is for {kind}")


def load_for_training(source: ModelSource, run: RunSettings, ranks: Ranks) -> Model:
    """In main memory: the learner moves it to the device."""
    # Frozen weights need no more digits than they were stored with.
    as_stored = run.lora and compute_dtype(run, ranks) == source.dtype
    return load(source.folder, None if as_stored else torch.float32, device="cpu")


def earlier_run(source: ModelSource) -> RunRecord | None:
    """The record of the run that made the model. The model can be trained without it."""
    try:
        return read_record(source.folder)
    except LooplmError as error:
        warnings.warn(f"{error}; neither that run's settings nor its place in the data are kept", LooplmWarning, 2)
        return None
