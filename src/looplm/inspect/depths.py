"""A model's state and logits at every depth up to one, for as little work as its design allows."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack

from torch import Tensor

from looplm.model.forward import Output, Run
from looplm.model.network import Network
from looplm.spec.axes import Experts
from looplm.util.errors import LooplmWarning


class Depths:
    start: Tensor  # the state before the first loop

    def __init__(self, model: Network, ids: Tensor, loops: int, threshold: float | None, seed: int) -> None:
        self.model, self.ids, self.loops, self.threshold, self.seed = model, ids, loops, threshold, seed
        self.looped = [index for index, stage in enumerate(model.spec.stages) if stage.looped]
        self.states: list[Tensor] = []
        self.experts: list[Tensor] = []
        self.output, self._choices = self._run(loops)

    def logits(self) -> Iterator[Tensor]:
        """Those of each depth in turn. On the way it fills `states` and `experts`."""
        model, output, choices = self.model, self.output, self._choices
        reader = Run(model, self.ids, None, self.loops, self.threshold, False)
        stage, logits = reader.stages[self.looped[-1]], output.logits
        for loop in range(self.loops):
            if len(self.looped) > 1:  # each block has a loop of its own, so the depths share no work
                output, choices = self._run(loop + 1) if loop + 1 < self.loops else (self.output, self._choices)
            state = output.states[min(loop, len(output.states) - 1)]  # the run ends once every token has left
            self.states.append(state["hidden"][0])
            self.experts += choices[min(loop, len(output.states) - 1) :][:1]
            if loop >= len(output.states) - 1:
                logits = output.logits
            elif model.spec.halting.reads_logits:  # the coda then has a cache for each loop, as in the run itself
                active = output.loops > loop
                fresh = reader.read(reader.coda, stage.finish(state, reader.rows[0]), loop, active)
                logits = fresh.where(active[..., None], logits)
            else:
                logits = reader.read(reader.coda, stage.finish(state, reader.rows[0]))
            yield logits

    def _run(self, loops: int) -> tuple[Output, list[Tensor]]:
        model, mlp, starts, scores = self.model, self.model.spec.mlp, [], []
        with ExitStack() as hooks, warnings.catch_warnings(action="ignore", category=LooplmWarning):
            first = model.stages[self.looped[0]]
            hooks.enter_context(first.register_forward_pre_hook(lambda _, given: starts.append(given[0]["hidden"][0])))
            if isinstance(mlp, Experts):
                block = len(model.spec.stages[self.looped[-1]].mixers) - 1
                router = model.get_submodule(f"stages.{self.looped[-1]}.blocks.{block}.mlp.router")
                hooks.enter_context(router.register_forward_hook(lambda _, __, out: scores.append(out[0])))
            output = model(self.ids, loops, exit_threshold=self.threshold, seed=self.seed, keep_states=True)
        self.start = starts[0]
        return output, [each.topk(mlp.top_k).indices for each in scores] if isinstance(mlp, Experts) else []
