"""The model's readouts at every depth up to one, with the first state and the experts that were chosen on the way."""

from contextlib import ExitStack
from dataclasses import dataclass

from torch import Tensor

from looplm.model.forward import Readout
from looplm.model.mlp import Experts
from looplm.model.network import Network
from looplm.ops import reference


@dataclass
class Depths:
    start: Tensor  # [token, width]: the state before the first loop
    readouts: list[Readout]
    experts: list[Tensor]  # for each depth, [token, top_k]: those of the last looped block, if it has any


def run_depths(model: Network, ids: Tensor, loops: int, threshold: float | None, seed: int) -> Depths:
    looped = [index for index, stage in enumerate(model.spec.stages) if stage.looped]
    mlp = model.get_submodule(f"stages.{looped[-1]}.blocks.{len(model.spec.stages[looped[-1]].blocks) - 1}.mlp")
    starts: list[Tensor] = []
    scores: list[Tensor] = []
    readouts = []
    experts = []
    with ExitStack() as hooks:
        first = model.stages[looped[0]]
        hooks.enter_context(first.register_forward_pre_hook(lambda _, given: starts.append(given[0]["hidden"][0])))
        if isinstance(mlp, Experts):
            hooks.enter_context(mlp.router.register_forward_hook(lambda _, __, out: scores.append(out[0])))
        whole = ids.new_ones(ids.shape)
        for readout in model.readouts(ids, range(1, loops + 1), exit_threshold=threshold, seed=seed, prompt_mask=whole):
            readouts.append(readout)
            if isinstance(mlp, Experts):
                experts.append(mlp.ranking(scores[-1], reference).topk(mlp.spec.top_k).indices)
    return Depths(starts[0], readouts, experts)
