"""Everything that happens before the first step. Whatever can be refused is refused here, and nothing is written."""

import hashlib
import json
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from looplm.checkpoint.generation import GENERATION_CONFIG
from looplm.checkpoint.model import Model, build, load
from looplm.checkpoint.reader import Checkpoint
from looplm.data import MIN_VOCAB, Corpus, longest_example, open_data, train_tokenizer, vocabulary_size
from looplm.model.network import Network
from looplm.spec import ModelSpec
from looplm.train import lora
from looplm.train.fitting import compute_dtype, fitted
from looplm.train.folder import RunFolder
from looplm.train.ranks import Ranks
from looplm.train.recipe import Recipe
from looplm.train.schedule import CONTEXT, Schedule, filled, scheduled, trained_spec
from looplm.train.settings import StageSettings
from looplm.util.errors import LooplmError, LooplmWarning

VOCAB = 4096  # the least that a new tokenizer aims for
TRAINED_CONTEXT = "trained_context"  # in the generation config
_NOT_THE_RESULT = {"name", "micro_batch", "recompute", "regather"}


@dataclass
class Prepared:
    model: Model
    schedules: list[Schedule]
    corpora: list[Corpus]
    record: dict[str, Any]  # "identity" tells this run from others; "defaults" are what each stage was filled with


def prepare(recipe: Recipe, folder: RunFolder, ranks: Ranks) -> Prepared:
    run, saved = recipe.run, ranks.on_first(folder.record)
    source = Checkpoint(recipe.model) if recipe.model else None
    if run.lora and not source:
        raise LooplmError("--lora adapts a trained model, and a design has no weights yet")
    companions = ranks.on_first(lambda: _companions(recipe, source, folder, saved))
    spec = source.spec if source else _designed(recipe, vocabulary_size(companions))
    if (words := vocabulary_size(companions)) > spec.vocab_size:
        raise LooplmError(f"the tokenizer has {words} tokens, and the model only {spec.vocab_size}")
    trainable = lora.factor_count(Network(spec), run.lora) if run.lora else None
    settings = json.loads(companions.get(GENERATION_CONFIG, "{}"))
    identity: dict[str, Any] = {"seed": run.seed, "lora": run.lora, "stages": len(recipe.stages)}
    identity |= {"optimizer": "muon" if run.uses_muon else "adamw", "vocab_size": recipe.design.get("vocab_size")}
    identity |= flat("model", spec.model_dump(mode="json"))
    alike = saved and all(saved["identity"].get(key, value) == value for key, value in identity.items())
    schedules, corpora, defaults = list[Schedule](), list[Corpus](), list[dict[str, Any]]()
    for index, given in enumerate(recipe.stages):
        # Defaults may change between releases, and the free memory between days. A run keeps those it began with.
        kept = saved["defaults"][index] if saved and alike else {}
        context = settings.get(TRAINED_CONTEXT, 2 * CONTEXT if source else CONTEXT)
        stage, corpus = _stage(recipe, index, spec, companions, ranks, schedules, kept, context, trainable)
        schedules.append(scheduled(stage, spec))
        corpora.append(corpus)
        fields = stage.model_dump(mode="json", exclude={"data", "mix", "validation"})
        defaults.append({key: value for key, value in fields.items() if key not in given.model_fields_set})
        own = {key: value for key, value in fields.items() if key not in _NOT_THE_RESULT}
        identity |= flat(f"stage {index + 1}", own | {"data": corpus.fingerprint})
    if run.lora and not all(each.objective.trains_network for each in schedules):
        raise LooplmError("a gate-only stage has nothing to train under --lora, which freezes the gate")
    if not source or TRAINED_CONTEXT in settings:
        settings[TRAINED_CONTEXT] = max(settings.get(TRAINED_CONTEXT, 0), *(each.context for each in schedules))
    if source:  # frozen weights need no more digits than they were stored with
        as_stored = run.lora and compute_dtype(run, ranks) == source.dtype
        model = load(source.folder, None if as_stored else torch.float32, device="cpu")  # the learner moves it
    else:
        model = build(spec, run.seed)
    identity["starting weights"] = weights_digest(model) if source else "random"
    if saved:
        refuse_another(saved["identity"], identity, folder, len(schedules) == 1)
    model.spec = trained_spec(spec, schedules, fresh=not source)
    model.companions = companions | {GENERATION_CONFIG: json.dumps(settings, indent=2).encode()}
    if run.lora:
        lora.add_factors(model, run.lora, run.seed)
    record = {"identity": identity, "defaults": defaults}
    return Prepared(model, schedules, corpora, record)


def _companions(
    recipe: Recipe, source: Checkpoint | None, folder: RunFolder, saved: dict[str, Any] | None
) -> dict[str, bytes]:
    """The tokenizer's files: those asked for, the checkpoint's, those that this run made before, or new ones."""
    for owner in (recipe.run.tokenizer and Checkpoint(recipe.run.tokenizer), source):
        if owner and "tokenizer.json" in (files := owner.companions()):
            if source and owner is not source and "tokenizer.json" in source.companions():
                raise LooplmError(f"{recipe.model} has a tokenizer of its own, so --tokenizer cannot be given")
            return files if source else _without_context(files)
        if owner and owner is not source:
            raise LooplmError(f"--tokenizer {recipe.run.tokenizer} has no tokenizer.json")
    spec = source.spec if source else recipe.spec()
    if source and spec.vocab_size < MIN_VOCAB:
        why = f"its {spec.vocab_size} ids are too few to train one (it takes {MIN_VOCAB})"
        raise LooplmError(f"{recipe.model} has no tokenizer, and {why}")
    if source:
        warnings.warn(f"{recipe.model} has no tokenizer, so one is trained on the data", LooplmWarning, 2)
    words = max(spec.vocab_size, MIN_VOCAB if source or "vocab_size" in recipe.design else VOCAB)
    if saved and folder.saved_step() and saved["identity"].get("model.vocab_size", 0) <= words:
        return _without_context(Checkpoint(folder.path).companions())
    listed = [each if isinstance(each := stage.sources, list | tuple | dict) else [each] for stage in recipe.stages]
    return train_tokenizer(list({repr(each): each for sources in listed for each in sources}.values()), words)


def _without_context(files: dict[str, bytes]) -> dict[str, bytes]:
    settings = {key: value for key, value in json.loads(files[GENERATION_CONFIG]).items() if key != TRAINED_CONTEXT}
    return files | {GENERATION_CONFIG: json.dumps(settings).encode()}


def _designed(recipe: Recipe, words: int) -> ModelSpec:
    asked = recipe.spec().vocab_size if "vocab_size" in recipe.design else words
    if asked < words:
        warnings.warn(f"vocab_size is raised from {asked} to the tokenizer's {words}", LooplmWarning, 2)
    return recipe.spec(vocab_size=max(asked, words))


def _stage(
    recipe: Recipe,
    index: int,
    spec: ModelSpec,
    companions: dict[str, bytes],
    ranks: Ranks,
    earlier: list[Schedule],
    kept: dict[str, Any],
    usual_context: int,
    trainable: int | None,
) -> tuple[StageSettings, Corpus]:
    given, run = recipe.stages[index], recipe.run
    sources = [each for each in (given.sources, given.validation) if each is not None]
    longest = ranks.on_first(lambda: max(longest_example(each, companions) for each in sources))  # fills the cache
    fits = -(-longest // 32) * 32 if given.overlong == "refuse" else 0
    defaults = {
        "context": min(spec.context, max(usual_context, fits)),
        "lr": (1 if run.lora else 0.1) / spec.width if recipe.model else 0.1 / spec.width**0.5,
        "warmup": 0.03 if not earlier or earlier[-1].decay else 0,
        "decay": 0.6 if index == len(recipe.stages) - 1 else 0,
        "weight_decay": 0 if recipe.model else 0.1,
    }
    defaults["decay"] = min(defaults["decay"], 1 - (defaults["warmup"] if given.warmup is None else given.warmup))
    defaults["warmup"] = min(defaults["warmup"], 1 - (given.decay or 0))
    stage = filled(given, spec, defaults | (kept if kept.get("context", fits) >= min(fits, spec.context) else {}))
    assert stage.context
    if stage.context > spec.context:
        raise LooplmError(f"a context of {stage.context} is more than the model's {spec.context}")
    fit = ranks.on_first(lambda: fitted(stage, spec, run, ranks, trainable))
    options = {"validation": given.validation, "overlong": given.overlong}
    return stage.model_copy(update=fit), open_data(given.sources, companions, stage.context, run.seed, **options)


def weights_digest(model: Model) -> str:
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().float().contiguous().numpy().data)
    return digest.hexdigest()[:16]


def flat(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {name: value}
    return {path: leaf for key, inner in value.items() for path, leaf in flat(f"{name}.{key}", inner).items()}


def refuse_another(old: dict[str, Any], new: dict[str, Any], folder: RunFolder, one_stage: bool) -> None:
    def differences() -> Iterator[str]:
        for key in sorted(old.keys() & new.keys(), key=lambda key: (key.startswith("model."), key)):
            if old[key] != new[key]:
                name = key.removeprefix("stage 1.") if one_stage else key
                hashed = key.endswith((".data", "weights"))
                yield f"other {name}" if hashed else f"{name} was {old[key]!s:.40} and is now {new[key]!s:.40}"

    if found := list(differences()):
        listed = ", ".join(found[:6]) + (f" and {len(found) - 6} more" if len(found) > 6 else "")
        advice = f"choose another --out, and to go on from that model give {folder.path} as START"
        raise LooplmError(f"{folder.path} holds a different run ({listed}); {advice}")
