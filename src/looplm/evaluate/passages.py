"""Cuts data into the passages that a loss is measured on: the same ones for every model that is compared.

A passage is a window of text, or one chat or completion. Tokenizers differ, so a window is as much text as all the
models can hold in the context, and ends where each of them has the end of a token.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np

from looplm.checkpoint.generation import TRAINED_CONTEXT
from looplm.checkpoint.source import ModelSource
from looplm.data import Sources
from looplm.data.corpus import tokenised
from looplm.data.encoder import Encoder, Run
from looplm.data.store import Store
from looplm.evaluate.accuracy import DEFAULT_PROBLEMS
from looplm.tasks import Task
from looplm.util.errors import LooplmError

DEFAULT_CONTEXT = 1024


class _Passage(NamedTuple):
    """In one model's tokens. A chat is several runs if the template rewrites earlier turns."""

    runs: list[Run]
    bytes: int  # of the text that is scored


@dataclass
class Passages:
    """All that one model is scored on."""

    context: int
    runs: list[Run] = field(default_factory=list)
    bytes: int = 0


def read_passages(
    sources: Sources, models: dict[str, ModelSource], context: int | None, limit: int | None
) -> dict[str, Passages]:
    """By the models' names. The context is by default the shortest that any was trained at."""
    for name, model in models.items():
        if (context or 0) > model.spec.context:
            raise LooplmError(f"context {context} is more than the {model.spec.context} that {name} has")
    context = context or min(map(_usual_context, models.values()))
    encoders = [Encoder.from_companions(model.companions, model.spec.prefix_lm) for model in models.values()]
    opened = [tokenised(sources, encoder)[0] for encoder in encoders]
    for model, stores in zip(models.values(), opened, strict=True):
        _check_examples_fit(stores, model.spec.context)
    found = {name: Passages(context) for name in models}
    together = (each for source in zip(*opened, strict=True) for each in _passages(source, encoders, context))
    for passages in islice(together, limit):
        for own, passage in zip(found.values(), passages, strict=True):
            own.runs += passage.runs
            own.bytes += passage.bytes
    if not all(own.runs for own in found.values()):
        raise LooplmError("the data holds only special tokens, so there is nothing to score")
    return found


def _usual_context(model: ModelSource) -> int:
    return min(model.generation_config.get(TRAINED_CONTEXT) or DEFAULT_CONTEXT, model.spec.context)


def _check_examples_fit(sources: Sequence[Store | Task], context: int) -> None:
    for source in sources:
        if isinstance(source, Store) and source.facts.longest > context:
            needs = f"needs a context of {source.facts.longest} tokens, and the model has {context}"
            raise LooplmError(f"{source.facts.longest_place}: this example, the longest, {needs}")


def _passages(source: Sequence[Store | Task], encoders: list[Encoder], context: int) -> Iterator[Sequence[_Passage]]:
    """`source` is one source, as each model has it. So is each passage."""
    pairs = list(zip(source, encoders, strict=True))
    yield from _windows([_Reader(own.text, encoder) for own, encoder in pairs if isinstance(own, Store)], context)
    yield from zip(*(_examples(own, encoder) for own, encoder in pairs), strict=True)


def _examples(source: Store | Task, encoder: Encoder) -> Iterator[_Passage]:
    if isinstance(source, Task):
        problems = source.problems("test", 0, DEFAULT_PROBLEMS)
        records = ([run] for run in encoder.completions(problems))
    else:
        by_record = groupby(range(source.examples), key=lambda index: source.keys[index, 1])
        records = ([source.example(index, source.facts.longest) for index in indices] for _, indices in by_record)
    for runs in records:
        yield _Passage(runs, sum(encoder.count_bytes(run.targets) for run in runs))


class _Reader:
    """A place in one model's tokens of a text. The tokens between documents are passed over."""

    def __init__(self, text: np.ndarray, encoder: Encoder) -> None:
        self._text = text
        self._encoder = encoder
        self._marks = [encoder.opening_id, encoder.end_id]
        self._start = 0  # the token that the next window follows
        self._read = 0  # bytes of the current document

    def next_document(self) -> bool:
        """Moves on from the end of a document. False at the end of the text."""
        while self._start + 1 < len(self._text) and self._text[self._start + 1] in self._marks:
            self._start += 1
        self._read = 0
        return self._start + 1 < len(self._text)

    def look(self, context: int) -> tuple[np.ndarray, bool]:
        """Where each of the next tokens ends, in bytes of the document, and whether the document goes on after them."""
        tokens = self._text[self._start + 1 : self._start + context + 2]
        marks = np.flatnonzero(np.isin(tokens, self._marks))
        if len(marks):
            tokens = tokens[: marks[0]]
        sizes = [len(self._encoder.visible_bytes(token)) for token in tokens[:context].tolist()]
        if sizes and self._text[self._start] in self._marks:  # some tokenizers put a space before a text
            sizes[0] = len(self._encoder.visible_bytes(int(tokens[0]), starts_text=True))
        return self._read + np.cumsum(sizes, dtype=np.int64), len(tokens) > context

    def take(self, ends: np.ndarray) -> _Passage:
        """As many tokens as `ends` has, which is the start of what `look` gave."""
        if not len(ends):
            return _Passage([], 0)
        passage = _Passage([Run(self._text[self._start : self._start + len(ends) + 1])], int(ends[-1]) - self._read)
        self._start += len(ends)
        self._read += passage.bytes
        return passage


def _windows(readers: list[_Reader], context: int) -> Iterator[list[_Passage]]:
    """Each document starts afresh."""
    while any([reader.next_document() for reader in readers]):  # noqa: C419  # all must move on
        goes_on = True
        while goes_on:
            views = [reader.look(context) for reader in readers]
            reaches = [ends[-1] for ends, has_more in views if has_more]
            goes_on = bool(reaches)
            windows = [ends for ends, _ in views]
            if goes_on:
                shared = functools.reduce(np.intersect1d, windows)
                cut = shared[-1] if len(shared) else min(reaches)
                windows = [ends[ends <= cut] for ends in windows]
            yield [reader.take(ends) for reader, ends in zip(readers, windows, strict=True)]
