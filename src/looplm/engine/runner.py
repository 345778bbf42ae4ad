"""Takes nodes through the model: in, once around the loop, and out to a prediction."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from looplm.engine.cache import Cache
from looplm.engine.drafter import Drafter
from looplm.engine.programs import HEAD_ROWS, PASS_ROWS, Program, Readout, StagePrograms
from looplm.engine.sequence import Node
from looplm.engine.steering import steer
from looplm.model.layers import Part
from looplm.model.network import Network
from looplm.model.noise import state_noise
from looplm.model.stage import Stage
from looplm.ops.backend import Array, Backend
from looplm.spec.axes import SHARING_KV

type Row = tuple[Node, int]  # a node, and which of its loops


class Prediction(NamedTuple):
    node: Node
    tokens: list[int]  # the sampler's choice, then its runners-up; -1 where there is none
    scores: list[float]
    logits: np.ndarray | None  # before any steering, if something needs them; valid until the next is drawn


class Runner:
    """The loop that rows share is the core. In sequence order there is none: `enter` runs every looped stage."""

    def __init__(self, network: Network, cache: Cache, backend: Backend, bits: int) -> None:
        self.spec = spec = network.spec
        self.backend = backend
        modules = [stage for stage in network.stages if isinstance(stage, Stage)]
        self.embed = Program(backend, 1)
        self.embed.record(lambda _, rows: network.embed(self.embed.token, rows))  # type: ignore[arg-type]
        stages = [StagePrograms(*pair, spec.width, backend) for pair in zip(modules, cache.stages, strict=True)]
        self.readout = Readout(network, backend)
        self.drafter = Drafter(network, self.readout, bits)
        self.coda = stages.pop() if spec.shape.coda else None
        self.core = stages.pop() if spec.shape.order == "cycle" else None
        self.prelude = stages
        self.cache_share = _cache_share(modules[len(stages)], self.core) if self.core else 0.0
        self.loops_at_once = any(stage.carry.from_previous_position for stage in modules)
        self.logit_rule, self._state_std = network.logit_rule, spec.state_std
        self.row_passes = 0  # through looped stages
        # A GPU runs behind the host. Reading every row that may have left spares a wait to hear which have.
        self.defers_stops = backend.device.type != "cpu"
        self.unheard: tuple[list[Node], Array] | None = None  # the last pass's nodes, and their flags on the device

    def enter(self, nodes: list[Node]) -> None:
        count = len(nodes)
        self.embed.token[:count] = [node.token for node in nodes]
        self.embed.position[:count] = [node.position for node in nodes]
        x = self.embed.run(count)
        for stage in self.prelude:
            x = self._all_loops(stage, nodes, x)
        if self.core and self._state_std is not None:
            noise = self.backend.upload(np.array([self._noise(node) for node in nodes]))
            self.core.begin.input[:count, self.spec.width :] = noise
        for node, state in zip(nodes, self.backend.copy(self.core.begin(x) if self.core else x), strict=True):
            node.state = state

    def _noise(self, node: Node) -> np.ndarray:
        if not self._state_std:
            return np.zeros(self.spec.width, np.float32)
        return self._state_std * state_noise(node.sequence.key(node.position), self.spec.width)

    def _all_loops(self, stage: StagePrograms, nodes: list[Node], x: Array) -> Array:
        depths = [node.sequence.request.loops if stage.looped else 1 for node in nodes]
        states = stage.begin(x)
        for loop in range(min(depths)):
            states = self._visit(stage, [(node, loop) for node in nodes], states)
        for loop in range(min(depths), max(depths)):
            states, deeper = self.backend.copy(states), [i for i, depth in enumerate(depths) if depth > loop]
            further = self._visit(stage, [(nodes[i], loop) for i in deeper], [states[i] for i in deeper])
            for index, state in zip(deeper, further, strict=True):
                states[index] = state
        return stage.finish(states)

    def _visit(self, stage: StagePrograms, rows: list[Row], states: Array | list[Array]) -> Array:
        program, count = stage.step, len(rows)
        program.position[:count] = [node.position for node, _ in rows]
        program.loop[:count] = [loop for _, loop in rows]
        for pages, views in stage.memory.views.items():
            tails: list[int] = []
            views.set([node.sequence.cache.view(pages, node, loop, tails) for node, loop in rows], tails)
        for pages, links in stage.memory.links.items():
            links[:count] = [node.sequence.cache.link(pages, node, loop) for node, loop in rows]
        self.row_passes += count * stage.looped
        return program(states)

    def advance(self, rows: list[Row]) -> None:
        """One pass over the core. Among rows of one sequence and loop, parents must come before their children."""
        if not (core := self.core):
            for node, _ in rows:
                node.loop, node.done = node.sequence.request.loops, True
            return
        hidden, stop = core.columns["hidden"], core.columns.get("stop")
        core.step.cutoff[: len(rows)] = cutoffs = [node.sequence.request.cutoff for node, _ in rows]
        states = self._visit(core, rows, [self._incoming(node, loop, hidden) for node, loop in rows])
        states = self.backend.copy(states)
        for (node, loop), state in zip(rows, states, strict=True):
            node.state, node.loop = state, loop + 1
            if self.loops_at_once:
                node.hiddens.append(self.backend.copy(state[hidden]))
            if node.loop == node.sequence.request.loops:
                self._leave(node)
        if stop and min(cutoffs) < math.inf:
            self.unheard = [node for node, _ in rows], states[:, stop.start]
            # A prompt token's visit to a coda cannot be taken back.
            if not self.defers_stops or (self.coda and any(node.in_prompt for node, _ in rows)):
                self.hear_stops()
            else:
                for (node, _), cutoff in zip(rows, cutoffs, strict=True):
                    node.may_leave = cutoff < math.inf and not node.done

    def hear_stops(self, flags: list[float] | None = None) -> None:
        """Learn which rows of the last pass have left the loop, if that is still open."""
        if self.unheard:
            (nodes, on_device), self.unheard = self.unheard, None
            for node, stops in zip(nodes, flags or self.backend.download(on_device).tolist(), strict=True):
                node.may_leave = False
                if stops and not node.done:
                    self._leave(node)

    def _incoming(self, node: Node, loop: int, hidden: slice) -> Array:
        assert node.state is not None
        if not self.loops_at_once:
            return node.state
        state = self.backend.copy(node.state)
        state[hidden] = node.parent.hiddens[loop - 1] if node.parent and loop else 0
        return state

    def _leave(self, node: Node) -> None:
        node.done = True
        if node.loop < node.sequence.request.loops:
            for stage in (self.core, self.coda if self.logit_rule else None):
                if stage:
                    node.sequence.cache.fill_holes(stage.stores, node)

    def read(self, nodes: list[Node]) -> Iterator[Prediction]:
        """What each node would predict if it left the loop now, in order. Parents must come before their children."""
        for batch, logits in self._logits_in_batches(nodes):
            yield from self._predict(batch, logits)

    def read_logits(self, nodes: list[Node]) -> Iterator[tuple[list[Node], np.ndarray]]:
        """The same with no sampling, a few nodes at a time. The caller may overwrite the logits."""
        return ((batch, self.backend.download(logits)) for batch, logits in self._logits_in_batches(nodes))

    def _logits_in_batches(self, nodes: list[Node]) -> Iterator[tuple[list[Node], Array]]:
        """Prompt tokens whose prediction nobody wants only go through the coda, for its cache."""
        for start in range(0, len(nodes), PASS_ROWS):
            batch = [node for node in nodes[start : start + PASS_ROWS] if not node.dropped]
            if not batch:
                continue
            wanted = [i for i, node in enumerate(batch) if self._needs_logits(node)]
            if not wanted and not self.coda:
                continue
            x = self.backend.stack([node.state for node in batch])
            x = self.core.finish(x) if self.core else x
            if self.coda:
                x = self._visit(self.coda, [(node, node.loop - 1 if self.logit_rule else 0) for node in batch], x)
            for first in range(0, len(wanted), HEAD_ROWS):
                indices = wanted[first : first + HEAD_ROWS]
                chosen = [batch[index] for index in indices]
                yield chosen, self.logits(chosen, self.drafter.foresee(chosen, [x[index] for index in indices]))

    def _needs_logits(self, node: Node) -> bool:
        return node.position >= node.sequence.request.first_read or (bool(self.logit_rule) and not node.done)

    def _predict(self, nodes: list[Node], head_output: Array) -> Iterator[Prediction]:
        readout, count = self.readout, len(nodes)
        logits = self._steered(nodes, head_output)
        readout.rules[:count] = [node.sequence.request.rule for node in nodes]
        readout.keys[:count] = [node.sequence.key(node.position + 1) for node in nodes]
        choices, all_scores, flags = readout.sample(count, self.unheard and self.unheard[1])
        self.hear_stops(flags)
        for node, tokens, scores, row in zip(nodes, choices, all_scores, logits, strict=True):
            if self.logit_rule and not node.done and not node.dropped:
                stop, node.memo = self.logit_rule(torch.from_numpy(row), node.memo, node.sequence.request.cutoff)
                if stop:
                    self._leave(node)
            yield Prediction(node, tokens, scores, row)

    def _steered(self, nodes: list[Node], logits: Array) -> list[Any]:
        """Steer `logits` in place. Returns each row as it was, on the host, unless nothing needs them there."""
        if not self.logit_rule and not any(node.sequence.request.needs_logits for node in nodes):
            return [None] * len(nodes)
        rows = list(self.backend.download(logits))
        for index, node in enumerate(nodes):
            if (steering := node.sequence.request.steering) and node.predicts_new:
                steered, rows[index] = rows[index], rows[index].copy()
                steer(node, steering, steered)
                logits[index] = self.backend.upload(steered)
        return rows

    def logits(self, nodes: list[Node], x: list[Array]) -> Array:
        """The sampler reads these in place."""
        return self.drafter.logits(nodes, x)


def _cache_share(stage: Stage, programs: StagePrograms) -> float:
    """What one loop keeps of a token for itself and for good, over the weights, in bytes."""
    growing = [pages for pages in programs.stores if pages.store.kv and not pages.store.window]
    kept = 0 if stage.spec.kv.kind in SHARING_KV else sum(pages.page_bytes / pages.slots for pages in growing)
    parts = [part for part in stage.modules() if isinstance(part, Part)]
    return kept / sum(getattr(part, name).size for part in parts for name in part.matrices)
