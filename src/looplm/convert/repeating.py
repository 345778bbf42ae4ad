"""Runs a few of a model's blocks again, with no new weights, so that it loops and still works untrained."""

from typing import Any

from looplm.checkpoint.model import Model, materialize
from looplm.checkpoint.opening import ModelLike
from looplm.convert.blocks import Precision, block_reader, check_counts, rearranged, unlooped
from looplm.convert.search import search_repeats
from looplm.convert.windows import Window, placed
from looplm.data import Sources
from looplm.util.errors import LooplmError


def repeat(
    model: ModelLike,
    loops: int = 2,
    *,
    data: Sources | None = None,
    prelude: int | None = None,
    core: int | None = None,
    coda: int | None = None,
    damped: bool | None = None,
    dtype: Precision = None,
    **search: Any,
) -> Model:
    """Loop the `core` blocks after the `prelude`. `damped` loops each go only 1 / `loops` of the way.

    Two of `prelude`, `core` and `coda` place the loop. With fewer, `search_repeats` places it, by the loss on `data`,
    and takes the other options.
    """
    check_counts(loops=(loops, 2))
    source = unlooped(model, dtype)
    span = placed(source.spec.blocks, prelude, core, coda)
    if span is not None:
        if search:
            raise LooplmError(f"{min(search)} is for a search, and the blocks to repeat are given")
        window = Window(span.start, len(span), bool(damped))
    elif data is None:
        raise LooplmError("repeat needs --data to search for the blocks, or else --prelude and --core to name them")
    else:
        ends: dict[str, Any] = {"prelude": prelude, "core": core, "coda": coda}
        window = search_repeats(model, data, loops, damped=damped, dtype=dtype, **ends, **search).chosen
    return materialize(rearranged(source, window.looping(source.spec, loops), block_reader(source)))
