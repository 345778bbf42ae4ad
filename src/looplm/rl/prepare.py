"""Everything that happens before the first step. Whatever can be refused is refused here, and nothing is written."""

from typing import NamedTuple

from looplm.checkpoint.model import Model
from looplm.checkpoint.source import ModelSource
from looplm.model.network import Network
from looplm.rl import extension
from looplm.rl.problems import Problems, names_a_task, open_problems
from looplm.rl.recipe import Recipe, RlRun, RlStage
from looplm.rl.stage import Stage, defaults
from looplm.train import lora
from looplm.train.folder import RunFolder, saved_step
from looplm.train.inheriting import completed
from looplm.train.prepare import earlier_run, load_for_training
from looplm.train.ranks import Ranks
from looplm.train.record import RunRecord, flat, refuse_another, weights_digest
from looplm.train.rows import rows_read
from looplm.train.schedule import trained_spec
from looplm.train.tokenizer import trained_context, with_trained_context
from looplm.util.errors import LooplmError

_LORA_RATE = 10  # times the default, as in fine-tuning


class Prepared(NamedTuple):
    run: RlRun
    model: Model
    stages: list[Stage]
    record: RunRecord


def prepare(source: ModelSource, recipe: Recipe, folder: RunFolder, ranks: Ranks) -> Prepared:
    spec = source.spec
    if spec.kv.is_engine_only:
        raise LooplmError(f"kv '{spec.kv.kind}' is defined token by token, which the trainer cannot replay")
    given = [each for stage in recipe.stages for each in (stage.task, stage.validation)]
    files = [each for each in given if each is not None and not names_a_task(each)]
    ranks.on_first(lambda: folder.refuse_overlap(files, source.folder))
    saved = ranks.on_first(folder.record)
    problems = [open_problems(stage.task) for stage in recipe.stages]
    record = _lineage(source, recipe, problems, saved)
    recipe = Recipe(*completed(recipe.run, recipe.stages, record["inherited"], "MODEL"))
    run = recipe.run

    identity = record["identity"]
    identity |= {"seed": run.seed, "lora": run.lora, "stages": len(recipe.stages)}
    identity["optimizer"] = extension.OPTIMIZER_PREFIX + run.optimizer_name
    if saved:  # already, so that the saved stages can be relied on to match these in number
        refuse_another(saved["identity"], identity, folder.path, True)
    stages = [_open_stage(source, recipe, index, each, record, saved) for index, each in enumerate(problems)]
    held_out = {example.key for stage in stages for example in stage.validation}
    trainable = lora.factor_count(Network(spec), run.lora) if run.lora else None
    for number, stage in enumerate(stages, 1):
        stage.problems.hold_out(held_out)
        stage.plan(spec, run, ranks, trainable)
        identity |= flat(f"stage {number}", stage.identity)
    record["extra_data"] = [extension.validation_to_keep(stage.settings) for stage in stages]

    model = load_for_training(source, run, ranks)
    identity |= flat("model", spec.model_dump(mode="json")) | {"starting weights": weights_digest(model)}
    if saved:
        refuse_another(saved["identity"], identity, folder.path, len(stages) == 1)
    schedules = [stage.schedule for stage in stages]
    model.spec = trained_spec(model.spec, schedules, fresh=False)
    if trained_context(model.companions):  # which bounds an answer's length by default
        model.companions = with_trained_context(model.companions, max(each.context for each in schedules))
    return Prepared(run, model, stages, record)


def _lineage(source: ModelSource, recipe: Recipe, problems: list[Problems], saved: RunRecord | None) -> RunRecord:
    """A record with only what comes from earlier runs. A run that is resumed has noted that already."""
    record = RunRecord(identity={}, defaults=[])
    if saved:
        record["inherited"] = saved.get("inherited") or extension.inherit(recipe, problems, None)
        record["problems_drawn"] = saved.get("problems_drawn", {})
        return record
    earlier = earlier_run(source)
    record["inherited"] = extension.inherit(recipe, problems, earlier)
    record["problems_drawn"] = extension.problems_drawn(source.folder, earlier) if earlier else {}
    record["rows"] = rows_read(earlier, saved_step(source.folder)) if earlier else []
    return record


def _open_stage(
    source: ModelSource, recipe: Recipe, index: int, problems: Problems, record: RunRecord, saved: RunRecord | None
) -> Stage:
    """Also adds the stage's defaults to `record`."""
    if not source.tokenizer:
        raise LooplmError(f"rl needs a tokenizer, and {source.folder} has no tokenizer.json")
    given = recipe.stages[index]
    usual = defaults(given, source.spec, problems, index == 0, index == len(recipe.stages) - 1)
    if recipe.run.lora:
        usual["lr"] *= _LORA_RATE
    if saved:  # defaults may change between releases, and a run keeps those that it began with
        usual |= saved["defaults"][index]
    own = {key: getattr(given, key) for key in given.model_fields_set}
    settings = RlStage(**usual | own)
    record["defaults"].append(settings.model_dump(mode="json", exclude=set(own)))
    order, first = extension.order_of(problems.fingerprint, record["problems_drawn"], recipe.run.seed)
    return Stage(settings, problems, source.tokenizer, order, first)
