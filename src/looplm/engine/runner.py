"""Takes a batch into the model and around the loop. It decides nothing.

The stages before the loop run when a node enters. The loop that rows share is the core. In sequence order there is
none, and entering runs every looped stage. What comes after the loop is the predictor's.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from looplm.engine.batch import Batch
from looplm.engine.cache import Pages
from looplm.engine.cache.sequence_cache import View, kv_views, state_links
from looplm.engine.node import Node, Progress
from looplm.engine.programs import PASS_ROWS, Program, StagePrograms, joined, parts
from looplm.model.network import Network
from looplm.model.noise import state_noise
from looplm.model.stage import Stage
from looplm.ops.backend import Array, Backend
from looplm.spec import ModelSpec
from looplm.util.errors import LooplmError


class Runner:
    def __init__(self, network: Network, stores: list[list[Pages]], backend: Backend) -> None:
        """`stores` holds each stage's part of the cache."""
        self.spec = spec = network.spec
        self.backend = backend
        self.embed = Program(backend, 1)
        self.embed.record(lambda _, rows: network.embed(self.embed.token, rows))  # type: ignore[arg-type]
        modules = [stage for stage in network.stages if isinstance(stage, Stage)]
        stages = [StagePrograms(*pair, backend) for pair in zip(modules, stores, strict=True)]
        self.coda = stages.pop() if spec.shape.coda else None
        self.core = stages.pop() if spec.shape.order == "cycle" else None
        self.prelude = stages
        self.core_module = modules[len(stages)] if self.core else None
        self.row_passes = 0  # through looped stages
        # A GPU runs behind the host. Reading every row that may have left spares a wait to learn which have.
        self.defers_exits = backend.device.type != "cpu"
        self.undecided: tuple[list[Node], Array] | None = None  # the last pass's nodes, and their exit flags
        self._exposed_loops: list[int] = []  # the loop of each exposed visit
        self._tapped: list[Array] = []  # their outputs in the last pass, by row
        self._state_std = spec.state_std
        self._loops_at_once = spec.carry.from_previous_position

    def expose(self, visits: Sequence[int]) -> None:
        """Keep the outputs of these visits, which count from 0 through the unrolled model."""
        check_visits(visits, self.spec)
        assert self.core and self.core_module
        first = self.spec.shape.prelude
        length = len(self.core_module.spec.order)
        self._exposed_loops = [(visit - first) // length for visit in visits]
        within = [(visit - first) % length for visit in visits]
        self.core = StagePrograms(self.core_module, self.core.stores, self.backend, within)

    def exposed(self, node: Node) -> Array:
        """A node's exposed visits, side by side. Its deepest loop so far stands in for those that it has not run."""
        width = self.spec.width
        deepest = len(node.visits) - 1
        parts = [
            node.visits[min(loop, deepest)][index * width : (index + 1) * width]
            for index, loop in enumerate(self._exposed_loops)
        ]
        return self.backend.stack(parts).reshape(-1)

    def run(self, batch: Batch) -> None:
        """Afterwards each node has run its loops, and is LOOPING, UNDECIDED or EXITED."""
        entering = [node for node in batch.nodes if node.progress is Progress.NEW]
        if entering:
            self._enter(list(dict.fromkeys(entering)) if self._loops_at_once else entering)
        if self.core:
            self._loop(self.core, batch)
            return
        for node in batch.nodes:
            node.loop = node.sequence.request.loops
            node.progress = Progress.EXITED

    def run_through(self, nodes: list[Node]) -> Array:
        """The head's input, after every stage at the model's own depth. It leaves the nodes as they are."""
        x = self._embedded(nodes)
        for stage in filter(None, (*self.prelude, self.core, self.coda)):
            x = self._whole_stage(stage, nodes, x, [self.spec.loops] * len(nodes))
        return x

    def visit(
        self,
        stage: StagePrograms,
        nodes: list[Node],
        loops: list[int],
        states: Array | list[Array],
        is_read: bool = True,
    ) -> Array:
        """One pass of rows through a stage's blocks. The result is valid until the next, and only if it `is_read`."""
        self._tapped = []
        if stage.looped:
            self.row_passes += len(nodes)
        if len(nodes) > PASS_ROWS:
            return joined(self.backend, self._visit_in_parts(stage, nodes, loops, states))
        self._feed(stage, nodes, loops, self._views(stage, nodes, loops))
        for pages, links in stage.memory.links.items():
            links[: len(nodes)] = state_links(pages, nodes, loops)
        output = stage.step(states) if is_read else stage.step.run_for_cache(states)
        self._keep_tapped(stage, len(nodes))
        return output

    def _visit_in_parts(
        self, stage: StagePrograms, nodes: list[Node], loops: list[int], states: Array | list[Array]
    ) -> Iterator[Array]:
        """For prompts that attend both ways: the parts take turns, so that all have written before any attends."""
        program = stage.step
        x = self.backend.stack(states) if isinstance(states, list) else self.backend.copy(states)
        turns = deque(
            (part, self._views(stage, nodes[part], loops[part]), program.ops.run_with_pauses(len(nodes[part])))
            for part in parts(len(nodes), PASS_ROWS)
        )
        while turns:
            part, views, run = turn = turns.popleft()
            count = part.stop - part.start
            self._feed(stage, nodes[part], loops[part], views)
            program.input[:count] = x[part]
            if next(run, False):
                turns.append(turn)
            else:
                self._keep_tapped(stage, count)
                yield program.output[:count]

    def _views(self, stage: StagePrograms, nodes: list[Node], loops: list[int]) -> list[tuple[list[View], list[int]]]:
        return [kv_views(pages, nodes, loops, self.spec.prefix_lm) for pages in stage.memory.views]

    def _feed(
        self, stage: StagePrograms, nodes: list[Node], loops: list[int], views: list[tuple[list[View], list[int]]]
    ) -> None:
        program = stage.step
        count = len(nodes)
        program.position[:count] = [node.position for node in nodes]
        program.loop[:count] = loops
        if stage is self.core:
            program.cutoff[:count] = [node.sequence.request.cutoff for node in nodes]
        for store, (rows, tails) in zip(stage.memory.views.values(), views, strict=True):
            store.set(rows, tails)

    def _keep_tapped(self, stage: StagePrograms, count: int) -> None:
        if stage.tapped is not None:
            self._tapped += list(self.backend.copy(stage.tapped[:count]))

    def decide_exits(self, flags: list[float] | None = None) -> None:
        """Learn which rows of the last pass have left the loop, if that is still open. Without `flags` it waits."""
        if not self.undecided:
            return
        nodes, on_device = self.undecided
        self.undecided = None
        for node, leaves in zip(nodes, flags or self.backend.download(on_device).tolist(), strict=True):
            if node.progress < Progress.EXITED:
                node.progress = Progress.LOOPING
                if leaves:
                    self.exit_early(node)

    def exit_early(self, node: Node) -> None:
        node.progress = Progress.EXITED
        assert self.core
        node.sequence.cache.fill_holes(self.core.stores, node)
        if self.coda and self.spec.halting.reads_logits:  # which has then run after each loop
            node.sequence.cache.fill_holes(self.coda.stores, node)

    def _embedded(self, nodes: list[Node]) -> Array:
        count = len(nodes)
        if count > PASS_ROWS:
            return joined(self.backend, (self._embedded(nodes[part]) for part in parts(count, PASS_ROWS)))
        self.embed.token[:count] = [node.token for node in nodes]
        self.embed.position[:count] = [node.position for node in nodes]
        return self.embed.run(count)

    def _enter(self, nodes: list[Node]) -> None:
        x = self._embedded(nodes)
        for stage in self.prelude:
            x = self._whole_stage(stage, nodes, x, [node.sequence.request.loops for node in nodes])
        for part in parts(len(nodes), PASS_ROWS):
            for node, state in zip(nodes[part], self.backend.copy(self._begun(nodes[part], x[part])), strict=True):
                node.state = state
                node.progress = Progress.LOOPING

    def _begun(self, nodes: list[Node], x: Array) -> Array:
        if not self.core:
            return x
        if self._state_std is not None:
            noise = np.array([self._noise(node) for node in nodes])
            self.core.begin.input[: len(nodes), self.spec.width :] = self.backend.upload(noise)
        return self.core.begin(x)

    def _noise(self, node: Node) -> np.ndarray:
        if not self._state_std:
            return np.zeros(self.spec.width, np.float32)
        return self._state_std * state_noise(node.sequence.key(node.position), self.spec.width)

    def _whole_stage(self, stage: StagePrograms, nodes: list[Node], x: Array, depths: list[int]) -> Array:
        """Every loop of a stage. Requests may ask for different depths."""
        depths = depths if stage.looped else [1]
        states = stage.begin(x)
        for loop in range(min(depths)):
            states = self.visit(stage, nodes, [loop] * len(nodes), states)
        for loop in range(min(depths), max(depths)):
            states = self.backend.copy(states)
            deeper = [index for index, depth in enumerate(depths) if depth > loop]
            further = self.visit(stage, [nodes[i] for i in deeper], [loop] * len(deeper), [states[i] for i in deeper])
            for index, state in zip(deeper, further, strict=True):
                states[index] = state
        return stage.finish(states)

    def _loop(self, core: StagePrograms, batch: Batch) -> None:
        nodes = batch.nodes
        loops = batch.loops
        if self._loops_at_once:
            states = [self._from_previous_position(core, node, loop) for node, loop in zip(nodes, loops, strict=True)]
        else:
            states = [node.state for node in nodes]
        watched = [row for row, node in enumerate(nodes) if self._loops_at_once or _wants_states(node)]
        for _ in range(batch.passes):
            is_read = bool(watched or self.coda or self._exposed_loops) or _are_read_after(nodes, loops)
            states = self.backend.copy(self.visit(core, nodes, loops, states, is_read))
            loops = [loop + 1 for loop in loops]
            if self._exposed_loops:
                for node, outputs in zip(nodes, self._tapped, strict=True):
                    node.visits.append(outputs)
            for row in watched:
                self._keep_state(nodes[row], loops[row], states[row])

        for node, loop, state in zip(nodes, loops, states, strict=True):
            node.state = state
            node.loop = loop
            if loop == node.sequence.request.loops:
                node.progress = Progress.EXITED
        if "stop" in core.columns and any(node.sequence.request.cutoff < math.inf for node in nodes):
            self._note_exit_flags(nodes, states[:, core.columns["stop"].start])  # type: ignore[call-overload]

    def _keep_state(self, node: Node, loop: int, state: Array) -> None:
        if loop == 1 and node.sequence.request.contrast:
            node.first_state = state
        if self._loops_at_once:
            node.states[loop] = self.backend.copy(state)  # a prefix may keep it, and should not hold the whole batch
        elif node.sequence.tap and loop in node.sequence.tap.state_loops:
            node.states[loop] = state

    def _from_previous_position(self, core: StagePrograms, node: Node, loop: int) -> Array:
        hidden = core.columns["hidden"]
        state = self.backend.copy(node.state)
        state[hidden] = node.parent.states[loop][hidden] if node.parent and loop else 0
        return state

    def _note_exit_flags(self, nodes: list[Node], flags: Array) -> None:
        self.undecided = nodes, flags
        # A prompt token's visit to a coda cannot be taken back.
        if not self.defers_exits or len(nodes) > PASS_ROWS or (self.coda and any(node.in_prompt for node in nodes)):
            self.decide_exits()
            return
        for node in nodes:
            if node.progress is Progress.LOOPING and node.sequence.request.cutoff < math.inf:
                node.progress = Progress.UNDECIDED


def _wants_states(node: Node) -> bool:
    sequence = node.sequence
    return bool(sequence.request.contrast or (sequence.tap and sequence.tap.state_loops))


def _are_read_after(nodes: list[Node], loops: list[int]) -> bool:
    """Of a prompt token's last visit, later tokens need only what it leaves in the cache."""
    return any(
        node.position >= node.sequence.read_from or loop + 1 < node.sequence.request.loops
        for node, loop in zip(nodes, loops, strict=True)
    )


def check_visits(visits: Sequence[int], spec: ModelSpec) -> None:
    """Only the core's can be exposed."""
    if spec.shape.order != "cycle" or spec.carry.from_previous_position:
        raise LooplmError("taps on visits need a model whose tokens go through the whole loop one loop at a time")
    inside = range(spec.shape.prelude, spec.visits - spec.shape.coda)
    if not all(visit in inside for visit in visits):
        raise LooplmError(
            f"taps must lie in the loop, at visits {inside[0]} to {inside[-1]}, and {list(visits)} do not"
        )
