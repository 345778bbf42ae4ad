"""Reading and changing the state that leaves one visit. torch's own hooks fire at every loop; these fire at one."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from numbers import Integral
from typing import Any, NamedTuple

from torch import Tensor, nn

from looplm.model.network import Network
from looplm.spec.axes import MAX_LOOPS
from looplm.spec.cache import stage_loops
from looplm.util.errors import LooplmError


class Visit(NamedTuple):
    """Each counts from 0. A stage that does not loop has only loop 0. Inner loops count `block` on at each repeat."""

    stage: int
    block: int
    loop: int


type Address = tuple[int, int, int]


def visits(model: Network, loops: int | None = None) -> list[Visit]:
    """Every address of a call that runs all its loops, stage by stage."""
    counts = stage_loops(model.spec, model.spec.checked_loops(loops))
    return [
        Visit(index, block, loop)
        for index, (stage, count) in enumerate(zip(model.spec.stages, counts, strict=True))
        for loop in range(count)
        for block in range(len(stage.order))
    ]


@contextmanager
def hook(model: Network, address: Address, function: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
    """In each call of `model`, pass the visit's output, [batch, position, width], to `function`, on the ids' device.

    What it returns, unless None, takes the output's place. A call that never reaches the visit raises.
    """
    visit = _checked(model, address)
    block = model.spec.stages[visit.stage].order[visit.block]
    fired = False
    home = None

    def after_block(_block: nn.Module, inputs: tuple[Any, ...], state: Tensor) -> Tensor | None:
        nonlocal fired
        rows = inputs[1]
        if rows.visit != visit.block or int(rows.loop) != visit.loop:
            return None
        fired = True
        shown = state.to(home)
        new = function(shown)
        if new is not None and (not isinstance(new, Tensor) or new.shape != state.shape):
            found = list(new.shape) if isinstance(new, Tensor) else type(new).__name__
            raise LooplmError(f"the state at {visit} has shape {list(state.shape)}, so it cannot become {found}")
        return (shown if new is None else new).to(state)  # so that gradients reach what was shown

    def before_model(_model: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        nonlocal fired, home
        fired = False
        home = getattr(arguments[0] if arguments else options.get("input_ids"), "device", None)

    def after_model(*_: Any) -> None:
        if not fired:
            raise LooplmError(f"this call never reached {visit}: it ran fewer loops, or every token left before then")

    with (
        model.get_submodule(f"stages.{visit.stage}.blocks.{block}").register_forward_hook(after_block),
        model.register_forward_pre_hook(before_model, with_kwargs=True),
        model.register_forward_hook(after_model),
    ):
        yield


@contextmanager
def record(model: Network, *addresses: Address) -> Iterator[dict[Visit, Tensor]]:
    """A dictionary that each call of `model` fills with these visits' outputs. They keep their gradients."""
    states: dict[Visit, Tensor] = {}

    def keeper(visit: Visit) -> Callable[[Tensor], None]:
        return lambda state: states.__setitem__(visit, state)

    with ExitStack() as hooks:
        for address in addresses:
            hooks.enter_context(hook(model, address, keeper(_checked(model, address))))
        yield states


def patch(model: Network, address: Address, state: Tensor) -> AbstractContextManager[None]:
    """In each call of `model`, put `state` in place of the visit's output."""
    if not isinstance(state, Tensor):
        raise LooplmError(f"a patch is a tensor, not {type(state).__name__}; for a function, use hook")
    return hook(model, address, lambda _: state)


def _checked(model: Network, address: Address) -> Visit:
    if not isinstance(model, Network):
        raise LooplmError(f"hooks need a model from looplm.load or looplm.build, not {type(model).__name__}")
    if not isinstance(address, tuple | list) or len(address) != 3 or not all(isinstance(n, Integral) for n in address):
        raise LooplmError(f"an address is three whole numbers, (stage, block, loop), not {address!r:.60}")
    visit = Visit(*map(int, address))
    stages = model.spec.stages
    if not 0 <= visit.stage < len(stages):
        raise LooplmError(f"there is no {visit}: the model has stages 0 to {len(stages) - 1}")
    blocks = len(stages[visit.stage].order)
    if not 0 <= visit.block < blocks:
        raise LooplmError(f"there is no {visit}: that stage has blocks 0 to {blocks - 1}")
    most = stage_loops(model.spec, MAX_LOOPS)[visit.stage]
    if not 0 <= visit.loop < most:
        reason = "that stage runs once, as loop 0" if most == 1 else f"loops count from 0 to at most {most - 1}"
        raise LooplmError(f"there is no {visit}: {reason}")
    return visit
