"""Takes nodes through the model: in, once around the loop, and out to a prediction."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from looplm.engine.cache import Cache
from looplm.engine.programs import HEAD_ROWS, PASS_ROWS, Program, Readout, StagePrograms
from looplm.engine.sequence import Node
from looplm.engine.steering import steer
from looplm.model.network import Network
from looplm.model.noise import state_noise
from looplm.model.stage import Stage
from looplm.ops.cpu.pool import Pool

Row = tuple[Node, int]  # a node, and which of its loops


class Prediction(NamedTuple):
    node: Node
    tokens: list[int]  # the sampler's choice, then its runners-up; -1 where there is none
    scores: list[float]
    logits: np.ndarray  # before any steering; valid until the next prediction is drawn


class Runner:
    """The loop that rows share is the core. In sequence order there is none: `enter` runs every looped stage."""

    def __init__(self, network: Network, cache: Cache, pool: Pool) -> None:
        self.spec = spec = network.spec
        modules = [stage for stage in network.stages if isinstance(stage, Stage)]
        self.embed = Program(pool, 1)
        self.embed.record(lambda _, rows: network.embed(self.embed.token, rows))  # type: ignore[arg-type]
        stages = [StagePrograms(*pair, spec.width, pool) for pair in zip(modules, cache.stages, strict=True)]
        self.readout = Readout(network, pool)
        self.coda = stages.pop() if spec.shape.coda else None
        self.core = stages.pop() if spec.shape.order == "cycle" else None
        self.prelude = stages
        self.loops_at_once = any(stage.carry.from_previous_position for stage in modules)
        self.logit_rule, self._state_std = network.logit_rule, spec.state_std
        self.row_passes = 0  # through looped stages

    def enter(self, nodes: list[Node]) -> None:
        count = len(nodes)
        self.embed.token[:count] = [node.token for node in nodes]
        self.embed.position[:count] = [node.position for node in nodes]
        x = self.embed.run(count)
        for stage in self.prelude:
            x = self._all_loops(stage, nodes, x)
        if self._state_std is not None:
            x = np.concatenate([x, [self._noise(node) for node in nodes]], 1)
        for node, state in zip(nodes, self.core.begin(x) if self.core else x, strict=True):
            node.state = state.copy()

    def _noise(self, node: Node) -> np.ndarray:
        if not self._state_std:
            return np.zeros(self.spec.width, np.float32)
        return self._state_std * state_noise(node.sequence.key(node.position), self.spec.width)

    def _all_loops(self, stage: StagePrograms, nodes: list[Node], x: np.ndarray) -> np.ndarray:
        depths = [node.sequence.request.loops if stage.looped else 1 for node in nodes]
        states = stage.begin(x)
        for loop in range(min(depths)):
            states = self._visit(stage, [(node, loop) for node in nodes], states)
        for loop in range(min(depths), max(depths)):
            states, deeper = states.copy(), [index for index, depth in enumerate(depths) if depth > loop]
            states[deeper] = self._visit(stage, [(nodes[index], loop) for index in deeper], states[deeper])
        return stage.finish(states)

    def _visit(self, stage: StagePrograms, rows: list[Row], states: np.ndarray | list[np.ndarray]) -> np.ndarray:
        program, count = stage.step, len(rows)
        program.input[:count] = states
        program.position[:count] = [node.position for node, _ in rows]
        program.loop[:count] = [loop for _, loop in rows]
        for pages, views in stage.memory.views.items():
            tails: list[int] = []
            views.set([node.sequence.cache.view(pages, node, loop, tails) for node, loop in rows], tails)
        for pages, links in stage.memory.links.items():
            links[:count] = [node.sequence.cache.link(pages, node, loop) for node, loop in rows]
        self.row_passes += count * stage.looped
        return program.run(count)

    def advance(self, rows: list[Row]) -> None:
        """One pass over the core. Among rows of one sequence and loop, parents must come before their children."""
        if not (core := self.core):
            for node, _ in rows:
                node.loop, node.done = node.sequence.request.loops, True
            return
        hidden, stop = core.columns["hidden"], core.columns.get("stop")
        if stop:
            core.step.cutoff[: len(rows)] = [node.sequence.request.cutoff for node, _ in rows]
        states = self._visit(core, rows, [self._incoming(node, loop, hidden) for node, loop in rows])
        stops = states[:, stop.start].tolist() if stop else [0] * len(rows)
        for (node, loop), state, stops_here in zip(rows, states, stops, strict=True):
            node.state, node.loop = state.copy(), loop + 1
            if self.loops_at_once:
                node.hiddens.append(node.state[hidden])
            if stops_here or node.loop == node.sequence.request.loops:
                self._leave(node)

    def _incoming(self, node: Node, loop: int, hidden: slice) -> np.ndarray:
        assert node.state is not None
        if not self.loops_at_once:
            return node.state
        state = node.state.copy()
        state[hidden] = node.parent.hiddens[loop - 1] if node.parent and loop else 0
        return state

    def _leave(self, node: Node) -> None:
        node.done = True
        if node.loop < node.sequence.request.loops:
            for stage in (self.core, self.coda if self.logit_rule else None):
                if stage:
                    node.sequence.cache.fill_holes(stage.stores, node)

    def read(self, nodes: list[Node]) -> Iterator[Prediction]:
        """What each node would predict if it left the loop now, in order. Parents must come before their children.

        Prompt tokens that predict nothing new only go through the coda, for its cache.
        """
        for start in range(0, len(nodes), PASS_ROWS):
            batch = [node for node in nodes[start : start + PASS_ROWS] if not node.dropped]
            if not batch:
                continue
            wanted = [i for i, node in enumerate(batch) if self._needs_logits(node)]
            if not wanted and not self.coda:
                continue
            x = np.array([node.state for node in batch])
            x = self.core.finish(x) if self.core else x
            if self.coda:
                x = self._visit(self.coda, [(node, node.loop - 1 if self.logit_rule else 0) for node in batch], x)
            for first in range(0, len(wanted), HEAD_ROWS):
                indices = wanted[first : first + HEAD_ROWS]
                yield from self._predict([batch[index] for index in indices], x[indices])

    def _needs_logits(self, node: Node) -> bool:
        return node.position >= node.sequence.request.first_read or (bool(self.logit_rule) and not node.done)

    def _predict(self, nodes: list[Node], x: np.ndarray) -> Iterator[Prediction]:
        readout, count = self.readout, len(nodes)
        logits = list(self.logits(nodes, x))
        for index, node in enumerate(nodes):
            if (steering := node.sequence.request.steering) and node.predicts_new:
                sampled, logits[index] = logits[index], logits[index].copy()
                steer(node, steering, sampled)
        readout.rules[:count] = [node.sequence.request.rule for node in nodes]
        readout.keys[:count] = [node.sequence.key(node.position + 1) for node in nodes]
        for node, tokens, scores, row in zip(nodes, *readout.sample(count), logits, strict=True):
            if self.logit_rule and not node.done and not node.dropped:
                stop, node.memo = self.logit_rule(torch.from_numpy(row), node.memo, node.sequence.request.cutoff)
                if stop:
                    self._leave(node)
            yield Prediction(node, tokens, scores, row)

    def logits(self, _nodes: list[Node], x: np.ndarray) -> np.ndarray:
        """The sampler reads these in place."""
        return self.readout.head(x)
