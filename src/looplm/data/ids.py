"""Records whose tokens are already made, as transformers and TRL name their fields."""

from typing import Any, NamedTuple

import numpy as np

from looplm.data.fields import is_empty, parsed

LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_IGNORED_LABEL = -100


class Ids(NamedTuple):
    """An example if it says what is `learned`. Otherwise a document, or a piece of a long one."""

    place: str
    ids: np.ndarray
    learned: np.ndarray | None = None
    opens: bool = True
    closes: bool = True


def take_ids(fields: dict[str, Any], place: str) -> Ids:
    """Takes its fields out of the record. Complaints are ValueErrors."""
    ids = _numbers(fields.pop("input_ids"), "input_ids")
    beside = {}
    for name in ("attention_mask", "labels", *LOSS_MASKS):
        if not is_empty(fields.get(name)):
            beside[name] = _numbers(fields.pop(name), name)
            if len(beside[name]) != len(ids):
                raise ValueError(f"'{name}' has {len(beside[name])} numbers, and 'input_ids' has {len(ids)}")
    real = beside.pop("attention_mask", np.ones_like(ids)) != 0
    learned = np.ones_like(real)
    if "labels" in beside:
        labels = beside.pop("labels")
        learned = labels != _IGNORED_LABEL
        if (labels != ids)[learned & real].any():
            raise ValueError("each of 'labels' must be the id at its place in 'input_ids', or -100; do not shift them")
    for mask in beside.values():
        learned &= mask != 0
    learned = learned[real]
    return Ids(place, ids[real], None if learned.all() else learned)


def _numbers(value: Any, name: str) -> np.ndarray:
    listed = [] if is_empty(value) else parsed(value, name)
    kinds = (int,) if name in ("input_ids", "labels") else (int, bool)
    if not isinstance(listed, list) or not _are_whole(listed, kinds):
        raise ValueError(f"'{name}' must be a list of whole numbers, not {value!r:.40}")
    try:
        return np.array(listed, np.int64)
    except OverflowError:
        raise ValueError(f"'{name}' holds a number that is too large for a token") from None


def _are_whole(numbers: list[Any], kinds: tuple[type, ...]) -> bool:
    """pandas writes 7.0 for 7 in a column that has ever had a gap."""
    if set(map(type, numbers)).issubset(kinds):
        return True
    return all(type(number) in (int, float) and number.is_integer() for number in numbers)
