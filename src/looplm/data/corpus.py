"""Opens sources as a corpus: what is held out, what does not fit, and how they are mixed."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from looplm.data.cache import digest
from looplm.data.encoder import Encoder
from looplm.data.rows import ExampleRows, Rows, TaskRows, TextRows, task_lengths
from looplm.data.sources import Sources, open_sources
from looplm.data.split import Split
from looplm.data.store import Store
from looplm.tasks import Task
from looplm.util.errors import LooplmError, LooplmWarning

Overlong = Literal["refuse", "truncate", "drop"]

_HELD_OUT = 20  # one in this many tokens of text, or examples
_FEWEST_TOKENS, _MOST_HELD_TOKENS = 2000, 250_000  # a source below the fewest needs all that it has
_FEWEST_EXAMPLES, _MOST_HELD_EXAMPLES = 50, 1000
_LONG_DOCUMENT = 8  # rows. Few rows of such text cross a boundary, and plain causal attention is faster than a mask
_MIXING_PERIOD = 1024  # rows


@dataclass(frozen=True)
class Corpus:
    train: Split
    validation: Split | None  # None when there is too little data to hold any out
    fingerprint: str  # of the tokens and weights, wherever the files are and however they were saved
    summary: str  # one line for the user


def open_data(
    sources: Sources,
    companions: Mapping[str, bytes],
    context: int,
    seed: int = 0,
    *,
    validation: Sources | None = None,
    overlong: Overlong = "refuse",
) -> Corpus:
    """Rows of `context` positions, in the tokens of a model's `companions`. Every record is checked before it returns.

    A part of each source is held out, the same for every seed, unless `validation` names other data.
    `overlong` says what becomes of an example that does not fit in a row.
    """
    if isinstance(context, bool) or not isinstance(context, int) or context < 1:
        raise LooplmError(f"context must be a whole number above 0, not {context!r:.40}")
    if overlong not in get_args(Overlong):
        raise LooplmError(f"overlong must be refuse, truncate or drop, not {overlong!r:.40}")
    encoder = Encoder.from_companions(companions)
    given, weights = tokenised(sources, encoder)
    others = [] if validation is None else tokenised(validation, encoder)[0]
    cutter = _Cutter(encoder, context, seed, overlong)
    train = [cutter.cut(source, 0 if others else _HELD_OUT) for source in given]
    for source in others:
        cutter.cut(source, 1)
    parts, held = [part for parts in train for part in parts], cutter.held
    names = [
        [str(each) if isinstance(each, Task) else each.facts.fingerprint for each in group] for group in (given, others)
    ]
    return Corpus(
        Split(parts, _quotas(train, weights), encoder, context, seed),
        Split(held, [part.size or 1 for part in held], encoder, context, 0) if held else None,
        digest(names, weights and [weight / sum(weights) for weight in weights], overlong),
        cutter.summary(),
    )


def longest_example(sources: Sources, companions: Mapping[str, bytes]) -> int:
    """The least context that holds every chat, completion and task. It is 0 for plain text, which can be cut."""
    encoder = Encoder.from_companions(companions)
    opened = tokenised(sources, encoder)[0]
    return max(task_lengths(each, encoder)[1] if isinstance(each, Task) else each.facts.longest for each in opened)


def tokenised(sources: Sources, encoder: Encoder) -> tuple[list[Store | Task], list[float] | None]:
    opened, weights = open_sources(sources)
    return [each if isinstance(each, Task) else Store(each, encoder) for each in opened], weights


def _quotas(sources: list[list[Rows]], weights: list[float] | None) -> list[int]:
    """Without weights an epoch has every row once. A task has no size, so beside one all sources weigh the same."""
    sizes = [[part.size or 0 for part in parts] for parts in sources]
    if weights is None and all(map(all, sizes)):
        return [size for group in sizes for size in group]
    weights = weights or [1.0] * len(sources)
    shares = [
        weight / sum(weights) * (size / sum(group) if size else 1)
        for weight, group in zip(weights, sizes, strict=True)
        for size in group
    ]
    period = min(max(_MIXING_PERIOD, 16 / min(shares)), 1 << 40)
    return [max(1, round(share * period)) for share in shares]


class _Cutter:
    """Divides sources into rows for training and rows for validation, and keeps count."""

    def __init__(self, encoder: Encoder, context: int, seed: int, overlong: Overlong) -> None:
        self._encoder, self._context, self._seed, self._overlong = encoder, context, seed, overlong
        self.held: list[Rows] = []
        self._described: tuple[list[str], list[str]] = ([], [])

    def cut(self, source: Store | Task, every: int) -> list[Rows]:
        """The training rows. One part in `every` is held out: 0 for none, 1 for all."""
        if isinstance(source, Task):
            parts = [self._task(source, every)]
        else:
            parts = [self._text(source, every), self._examples(source, every)]
        if every != 1 and not any(parts):
            raise LooplmError(f"nothing is left to train on: no example fits in a context of {self._context} tokens")
        return [part for part in parts if part]

    def _add(self, rows: Rows, held: bool, description: str) -> Rows | None:
        if rows.size == 0:
            return None
        self._described[held].append(description)
        self.held += [rows] * held
        return rows

    def _task(self, task: Task, every: int) -> Rows | None:
        if every:
            self._add(
                TaskRows(task, "validation", self._encoder, self._context, 0), True, f"other {task.name} problems"
            )
        rows = TaskRows(task, "train", self._encoder, self._context, self._seed)
        return None if every == 1 else self._add(rows, False, f"task {task}")

    def _text(self, store: Store, every: int) -> Rows | None:
        """The end is held out, since a neighbouring passage would give too much away."""
        total = len(store.text)
        held = (
            total if every == 1 else min(total // every, _MOST_HELD_TOKENS) if every and total >= _FEWEST_TOKENS else 0
        )
        short = total < _LONG_DOCUMENT * self._context * store.facts.documents and store.facts.documents > 1
        opening_id = self._encoder.opening_id if short else None
        if held:
            self._add(TextRows(store.text[-held:], opening_id, self._context, None), True, f"{held:,} tokens of text")
        rows = TextRows(
            store.text[: total - held], opening_id, self._context, f"{self._seed} {store.facts.fingerprint}"
        )
        return self._add(rows, False, f"{total - held:,} tokens of text")

    def _examples(self, store: Store, every: int) -> Rows | None:
        facts, count, context = store.facts, store.examples, self._context
        if not count:
            return None
        if facts.longest > context and self._overlong == "refuse":
            raise LooplmError(
                f"{facts.longest_place}: this example, the longest, needs a context of {facts.longest} tokens, and it"
                f" is {context}; raise the context, or set overlong to truncate or drop"
            )
        step = 1 if every == 1 else max(every, -(-count // _MOST_HELD_EXAMPLES))
        held = range(step - 1, count, step) if every == 1 or (every and count >= _FEWEST_EXAMPLES) else range(0)
        seeds, truncate = (f"{self._seed} {facts.fingerprint}", None), self._overlong == "truncate"
        train, validation = (ExampleRows(store, held, seed is None, context, truncate, seed) for seed in seeds)
        truncated, dropped = train.truncated + validation.truncated, train.dropped + validation.dropped
        if truncated or dropped:
            message = f"of {count:,} examples, {truncated:,} are truncated and {dropped:,} dropped"
            warnings.warn(f"{store.name}: {message}, being longer than {context} tokens", LooplmWarning, 2)
        kind = "examples" if facts.chats and facts.completions else "chats" if facts.chats else "raw completions"
        self._add(validation, True, f"{validation.examples:,} {kind}")
        return self._add(train, False, f"{train.examples:,} {kind}")

    def summary(self) -> str:
        train, held = (", ".join(described) for described in self._described)
        return f"{train}; " + (f"validation on {held}" if held else "too little to hold any out for validation")
