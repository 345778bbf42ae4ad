"""Divides sources between training and validation, so that nothing held out is also trained on.

Examples are compared by the hashes in `Store.keys`, and text by its passages, across all sources.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from looplm.data.cache import cached, digest
from looplm.data.passages import SHORT_DOCUMENT, Excerpt, Span, Stretch, shared_passages
from looplm.data.store import Store

_HELD_OUT = 20  # one in this many tokens of text, or examples
_MOST_WITH_COPIES = 10  # one in this many examples
_FEWEST_TOKENS = 2000  # a smaller source needs all that it has
_FEWEST_EXAMPLES = 50
_MOST_HELD_TOKENS = 250_000
_MOST_HELD_EXAMPLES = 1000
_FEWEST_HELD_TOKENS = 64
_STOCK_PROMPT = 32  # examples that may share a prompt, or one in 50, before it counts as a mere greeting
_COMPARED_TOGETHER = 1 << 16  # examples
_PROMPT = 0  # columns of `Store.keys`
_RECORD = 1


class Selection(NamedTuple):
    """Some of a source."""

    store: Store
    text: Excerpt
    examples: list[int]  # those that it has, or with `inverted` those that it lacks
    inverted: bool

    @property
    def example_count(self) -> int:
        return self.store.examples - len(self.examples) if self.inverted else len(self.examples)

    def example_indices(self) -> Iterator[int]:
        if not self.inverted:
            return iter(self.examples)
        lacking = set(self.examples)
        return (index for index in range(self.store.examples) if index not in lacking)


class Division(NamedTuple):
    train: list[Selection]  # one for each source
    validation: list[Selection]
    held_keys: set[int]  # which generated problems must avoid


def whole(store: Store) -> Selection:
    return Selection(store, Excerpt(_all_text(store), []), [], inverted=True)


def hold_out_parts(stores: list[Store], reserved: set[int], opening_id: int) -> Division:
    """Sets a part of each source aside. Examples with a `reserved` prompt are kept out of training too."""
    keys = _held_keys(stores)
    boundaries = [len(store.text) - _held_tokens(store) for store in stores]
    beginnings = [(store, Stretch(store.text, 0, end)) for store, end in zip(stores, boundaries, strict=True)]
    division = Division([], [], keys)
    for store, beginning in beginnings:
        # The end is held out, since a neighbouring passage would give too much away.
        ending = Stretch(store.text, beginning.end, len(store.text))
        repeats = [span for other in beginnings for span in _shared((store, ending), other, opening_id)[0]]
        held_text = Excerpt(ending, repeats)
        if len(held_text) < _FEWEST_HELD_TOKENS:
            held_text = _no_text(store)
        division.validation.append(Selection(store, held_text, _examples_with(store, keys), inverted=False))
        left_out = _examples_with(store, keys | reserved)
        division.train.append(Selection(store, Excerpt(beginning, []), left_out, inverted=True))
    return division


def hold_out_sources(stores: list[Store], validation: list[Store], reserved: set[int], opening_id: int) -> Division:
    """Takes out of the training sources whatever the `validation` sources have, and the `reserved` prompts."""
    keys = set(_identifying_keys([store.keys for store in validation], stores))
    train = []
    for store in stores:
        text = _all_text(store)
        repeats: list[Span] = []
        for held in validation:
            repeats += _shared((held, _all_text(held)), (store, text), opening_id)[1]
        train.append(Selection(store, Excerpt(text, repeats), _examples_with(store, keys | reserved), inverted=True))
    return Division(train, [whole(store) for store in validation], keys)


def without_trained(held: Selection, earlier: Division, opening_id: int) -> Selection:
    """What is left of `held` once all that an earlier stage has trained on is taken out."""
    store = held.store
    was_held = any(each.store.facts.fingerprint == store.facts.fingerprint for each in earlier.validation)
    cuts = list(held.text.cuts)
    for trained in earlier.train:
        if not (was_held and trained.text.cuts):  # or else those cuts are what the two share
            cuts += _shared((store, held.text.stretch), (trained.store, trained.text.stretch), opening_id)[0]
    text = Excerpt(held.text.stretch, cuts)
    if len(text) < min(len(held.text), _FEWEST_HELD_TOKENS):
        text = _no_text(store)

    indices = list(held.example_indices())
    keys = _identifying_keys([store.keys[indices]], [trained.store for trained in earlier.train])
    learned: set[int] = set()
    for trained in earlier.train:
        left_out = set(trained.examples)
        learned.update(key for index, key in _matches(trained.store, keys) if index not in left_out)
    seen = set(_examples_with(store, learned))
    return Selection(store, text, [index for index in indices if index not in seen], inverted=False)


def without_held(block: Store, division: Division, reserved: set[int], opening_id: int) -> Selection:
    """What a block of a stream has for training: nothing that is held out of the stream's head, or of other sources."""
    text = _all_text(block)
    cuts: list[Span] = []
    for held in division.validation:
        if len(held.text) and len(block.text):
            # Held text may begin inside a document, with too few of its tokens to be recognised by.
            stretch = held.text.stretch
            widened = Excerpt(stretch._replace(start=max(0, stretch.start - SHORT_DOCUMENT)), held.text.cuts)
            tokens = widened.take(np.arange(len(widened)))
            cuts += shared_passages(Stretch(tokens, 0, len(tokens)), text, opening_id)[1]
    return Selection(block, Excerpt(text, cuts), _examples_with(block, division.held_keys | reserved), inverted=True)


def _no_text(store: Store) -> Excerpt:
    return Excerpt(Stretch(store.text, 0, 0), [])


def _all_text(store: Store) -> Stretch:
    return Stretch(store.text, 0, len(store.text))


def _held_tokens(store: Store) -> int:
    total = len(store.text)
    return min(total // _HELD_OUT, _MOST_HELD_TOKENS) if total >= _FEWEST_TOKENS else 0


def _shared(held: tuple[Store, Stretch], trained: tuple[Store, Stretch], opening_id: int) -> list[list[Span]]:
    """`shared_passages`, kept in the cache, since it reads all of the training text."""
    if any(stretch.start == stretch.end for _, stretch in (held, trained)):
        return [[], []]
    name = digest([(store.facts.fingerprint, stretch.start, stretch.end) for store, stretch in (held, trained)])
    assert trained[0].folder
    _, found = cached(trained[0].folder, name, "shared", lambda _: shared_passages(held[1], trained[1], opening_id))
    return [[(start, end) for start, end in spans] for spans in found]


def _held_keys(stores: list[Store]) -> set[int]:
    """Every 20th example is held out with all its copies, unless some source cannot spare that many."""
    candidates = []
    for store in stores:
        if store.examples >= _FEWEST_EXAMPLES:
            step = max(_HELD_OUT, -(-store.examples // _MOST_HELD_EXAMPLES))
            candidates.append(store.keys[step - 1 :: step])
    wanted = _identifying_keys(candidates, stores)
    copies = [_count_keys(store, wanted) for store in stores]
    spare = [store.examples // _MOST_WITH_COPIES for store in stores]
    held = set()
    for key in wanted:
        left = [room - counts[key] for room, counts in zip(spare, copies, strict=True)]
        if min(left) >= 0:
            held.add(key)
            spare = left
    return held


def _identifying_keys(examples: list[np.ndarray], stores: list[Store]) -> list[int]:
    """An example is known by its prompt. Where very many have one prompt, it is known by its whole record."""
    pairs = [pair for keys in examples for pair in keys.tolist()]
    uses: Counter[int] = Counter()
    for store in stores:
        uses += _count_keys(store, [pair[_PROMPT] for pair in pairs])
    most = max(_STOCK_PROMPT, sum(store.examples for store in stores) // 50)
    return list(dict.fromkeys(pair[_RECORD if uses[pair[_PROMPT]] > most else _PROMPT] for pair in pairs))


def _matches(store: Store, keys: Iterable[int]) -> Iterator[tuple[int, int]]:
    """Each example that has one of the keys, and that key."""
    wanted = np.sort(np.fromiter(keys, np.uint64))
    if not len(wanted):
        return
    for first in range(0, store.examples, _COMPARED_TOGETHER):
        own = store.keys[first : first + _COMPARED_TOGETHER]
        found = wanted[np.searchsorted(wanted, own).clip(max=len(wanted) - 1)] == own
        rows = np.flatnonzero(found.any(axis=1))
        yield from zip((first + rows).tolist(), own[rows, found[rows].argmax(axis=1)].tolist(), strict=True)


def _count_keys(store: Store, keys: Iterable[int]) -> Counter[int]:
    return Counter(key for _, key in _matches(store, keys))


def _examples_with(store: Store, keys: Iterable[int]) -> list[int]:
    return [index for index, _ in _matches(store, keys)]
