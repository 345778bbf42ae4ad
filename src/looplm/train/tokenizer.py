"""The tokenizer of a run, and the generation config that goes with it: together, the model's `companions`."""

import json
import warnings
from pathlib import Path

from looplm.checkpoint.generation import GENERATION_CONFIG, GRID_RULES, TRAINED_CONTEXT, generation_settings
from looplm.checkpoint.opening import open_source
from looplm.checkpoint.source import ModelSource
from looplm.data import MIN_VOCAB, read_grids, train_tokenizer
from looplm.spec.recipe_file import TRAINING_VOCAB, Table
from looplm.train.chat_template import read_template, tags_in, with_template
from looplm.train.recipe import Recipe
from looplm.train.teacher import blaming_teacher
from looplm.util.errors import LooplmError, LooplmWarning

_TOKENIZER = "tokenizer.json"


def run_companions(recipe: Recipe, source: ModelSource | None, resumed: Path | None) -> dict[str, bytes]:
    """With the chat template that is asked for, if one is."""
    run = recipe.run
    if (source.spec if source else recipe.spec()).in_place:
        if run.tokenizer or run.chat_template:
            option = "--tokenizer" if run.tokenizer else "--chat-template"
            raise LooplmError(f"a model that answers in place reads cells, and not text, so it takes no {option}")
        return _grid_companions(recipe)
    if run.chat_template is None:
        return _text_companions(recipe, source, resumed, [])
    template = read_template(run.chat_template)
    return with_template(_text_companions(recipe, source, resumed, tags_in(template)), template)


def _text_companions(
    recipe: Recipe, source: ModelSource | None, resumed: Path | None, tags: list[str]
) -> dict[str, bytes]:
    """Those asked for, the checkpoint's, the teacher's, those that this run made before, or new ones with `tags`."""
    if source and _TOKENIZER in source.companions:
        if recipe.run.tokenizer:
            raise LooplmError(f"{recipe.model} has a tokenizer of its own, so --tokenizer cannot be given")
        return dict(source.companions)
    if recipe.run.tokenizer:
        files = open_source(recipe.run.tokenizer).companions
        if _TOKENIZER not in files:
            raise LooplmError(f"--tokenizer {recipe.run.tokenizer} has no {_TOKENIZER}")
        return dict(files) if source else _without_context(files)
    if teachers_files := _teachers_companions(recipe):  # a student must read what its teacher reads
        return teachers_files if source else _without_context(teachers_files)
    size = _new_vocabulary_size(recipe, source)
    if resumed:
        saved = open_source(resumed)
        if saved.spec.vocab_size <= size:  # or else it is another run, which is refused by name later
            return _without_context(saved.companions)
    distinct = {repr(name): name for stage in recipe.stages for name in stage.source_names}
    return train_tokenizer(list(distinct.values()), size, tags)


def _teachers_companions(recipe: Recipe) -> dict[str, bytes] | None:
    name = next((stage.teacher for stage in recipe.stages if stage.teacher is not None), None)
    if name is None:
        return None
    with blaming_teacher(name):
        files = open_source(name).companions
        if _TOKENIZER not in files:
            raise LooplmError(f"it has no {_TOKENIZER} for the student to share; give --tokenizer")
    return dict(files)


def _new_vocabulary_size(recipe: Recipe, source: ModelSource | None) -> int:
    if source is None:
        return max(recipe.spec().vocab_size, MIN_VOCAB if "vocab_size" in recipe.design else TRAINING_VOCAB)
    size = source.spec.vocab_size
    if size < MIN_VOCAB:
        why = f"its {size} ids are too few to train one (it takes {MIN_VOCAB})"
        raise LooplmError(f"{recipe.model} has no tokenizer, and {why}")
    warnings.warn(f"{recipe.model} has no tokenizer, so one is trained on the data", LooplmWarning, 2)
    return size


def trained_context(companions: dict[str, bytes]) -> int | None:
    """The longest rows that the model has seen. Only a model that looplm trained from its start says so."""
    context: int | None = generation_settings(companions).get(TRAINED_CONTEXT)
    return context


def with_trained_context(companions: dict[str, bytes], context: int) -> dict[str, bytes]:
    """After training on rows of `context` tokens."""
    longest = max(trained_context(companions) or 0, context)
    return _with_generation(companions, generation_settings(companions) | {TRAINED_CONTEXT: longest})


def _grid_companions(recipe: Recipe) -> dict[str, bytes]:
    """A model that answers in place has no tokenizer. It only notes what kind of grid it is for."""
    grids = read_grids(recipe.stages[-1].data)
    return _with_generation({}, {TRAINED_CONTEXT: grids.cells, GRID_RULES: "sudoku" if grids.are_sudokus else None})


def _without_context(companions: dict[str, bytes]) -> dict[str, bytes]:
    settings = generation_settings(companions)
    settings.pop(TRAINED_CONTEXT, None)
    return _with_generation(companions, settings)


def _with_generation(companions: dict[str, bytes], settings: Table) -> dict[str, bytes]:
    return companions | {GENERATION_CONFIG: json.dumps(settings, indent=2).encode()}
