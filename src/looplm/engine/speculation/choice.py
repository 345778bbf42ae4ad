"""Which designs can speculate, which second models can draft for them, and the drafter that runs each."""

from looplm.engine.cache import Cache
from looplm.engine.runner import Runner, check_visits
from looplm.engine.speculation.block import BlockDrafting
from looplm.engine.speculation.block_programs import BlockPrograms
from looplm.engine.speculation.second_model import SecondModelDrafter
from looplm.engine.speculation.small_model import SmallModelDrafter
from looplm.engine.speculation.tree import Tree
from looplm.model.block_drafter import BlockDrafter
from looplm.model.network import Network
from looplm.spec import ModelSpec
from looplm.spec.cache import stores
from looplm.util.errors import LooplmError

type SecondModel = Network | BlockDrafter


def can_speculate(spec: ModelSpec) -> bool:
    """A wrong guess must leave no trace, and a token must be able to start before the last has finished."""
    return not spec.kv.overwrites and not spec.carry.from_previous_position


def check_drafter(model: SecondModel, target: ModelSpec) -> None:
    if not can_speculate(target):
        raise LooplmError(f"a model with kv '{target.kv.kind}' and carry '{target.carry.kind}' does not speculate")
    if isinstance(model, BlockDrafter):
        check_visits(model.spec.taps, target)
        return
    kept = [store for stage in model.spec.stages for store in stores(stage)]
    if not can_speculate(model.spec) or any(store.local or not store.kv for store in kept):
        raise LooplmError("a small model must have attention in every block, and overwrite none of its keys and values")


def drafter_for(model: SecondModel, tree: Tree, target: Network, runner: Runner, cache: Cache) -> SecondModelDrafter:
    """`runner` and `cache` are the target's."""
    if isinstance(model, BlockDrafter):
        return BlockDrafting(tree, BlockPrograms(model, target, cache), runner)
    return SmallModelDrafter(tree, model, cache)
