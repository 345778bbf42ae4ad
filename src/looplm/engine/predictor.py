"""Reads predictions after a pass: the coda, the head and the sampler.

A node that has left the loop gives its final token, and the guesses that said otherwise are dropped. A node that is
still in the loop can be read too, for a draft or a tap. All of them share one read of the head.
"""

from collections.abc import Iterator
from itertools import batched, chain, islice
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch

from looplm.engine.batch import Batch
from looplm.engine.contrast import contrast_rows
from looplm.engine.logprobs import top_logprobs
from looplm.engine.node import Node, Progress, drop_guess
from looplm.engine.programs import HEAD_ROWS, PASS_ROWS, Program, Readout
from looplm.engine.runner import Runner
from looplm.engine.sequence import Sequence, Token
from looplm.engine.speculation import Speculator
from looplm.engine.speculation.head import DraftHead
from looplm.engine.steering import steer_rows
from looplm.model.network import Network
from looplm.ops.backend import Array

_NOT_FINITE = "the model's logits are not finite: its weights are damaged, or its state has overflowed at this depth"

# A node; the sampler's choice and its runners-up, with -1 for none; their scores; and the logits, if anything needs
# them, before any steering. Those are valid until the next prediction is drawn.
type Prediction = tuple[Node, list[int], list[float], np.ndarray | None]


class Reading(NamedTuple):
    """What came of a pass."""

    sequences: list[Sequence]  # that may have tokens to commit
    rows: int  # that went through the head
    is_final: bool  # whether any of them was more than a draft


class Predictor:
    def __init__(self, network: Network, runner: Runner, bits: int) -> None:
        self.readout = Readout(Program(runner.backend, network.spec.width, HEAD_ROWS).record(network.logits))
        self.head = DraftHead(network, self.readout, bits)
        self.tap_seconds = 0.0  # spent on reading early loops for taps
        self._runner = runner
        self._backend = runner.backend
        self._logit_rule = network.logit_rule
        spec = network.spec
        # A coda and a modulo cache hold one depth's entries, and the other designs never rest between loops.
        holds_one_depth = spec.shape.coda or spec.kv.one_token_at_a_time
        never_rests = not runner.core or spec.carry.from_previous_position or self._logit_rule
        self.reads_early_loops = not holds_one_depth and not never_rests

    def read(self, batch: Batch, speculator: Speculator | None) -> Reading:
        """Afterwards the nodes that have left the loop for good are FINISHED."""
        runner = self._runner
        if self._logit_rule:  # it reads every row, to decide whether it leaves
            nodes = leaving = batch.nodes
            sequences = list(dict.fromkeys(node.sequence for node in nodes))
        else:
            sequences = list({node.sequence: None for node in batch.nodes if node.progress > Progress.LOOPING})
            nodes = leaving = _leaving(sequences)
        is_final = any(node.predicts_new for node in leaving)
        if speculator and not self._logit_rule:
            nodes = leaving + speculator.worth_reading(batch.nodes, is_final)

        predictions = self._predictions(nodes)
        if runner.undecided:  # the exit flags come back with the first prediction, if there is one
            predictions = chain(list(islice(predictions, 1)), predictions)
            runner.decide_exits()
            leaving = _leaving(sequences)
        may_finish = set(leaving)
        rows = 0
        for node, tokens, scores, logits in predictions:
            rows += 1
            if node.progress is Progress.EXITED and node in may_finish:
                _accept(node, tokens[0], logits)
            elif speculator and node.only_drafts:
                speculator.draft(node, tokens, scores)
        for node in leaving:
            if node.progress is Progress.EXITED:
                node.progress = Progress.FINISHED
        if self.reads_early_loops and batch.passes == 1:
            self._read_for_taps(batch.nodes)
        return Reading(sequences, rows, is_final)

    def _predictions(self, nodes: list[Node]) -> Iterator[Prediction]:
        """What each node would predict if it left the loop now, in order. Parents must come before their children."""
        reads = max((node.sequence.request.reads for node in nodes), default=1)  # rows that a node may take
        whole = len(nodes) if self._runner.spec.prefix_lm else 0  # a coda must take such a prompt at once
        for batch in batched(nodes, max(PASS_ROWS // reads, whole), strict=False):
            group = [node for node in batch if node.progress is not Progress.DROPPED]
            wanted = [row for row, node in enumerate(group) if self._needs_logits(node)]
            if not wanted and not (group and self._runner.coda):  # a coda runs anyway, for its cache
                continue
            contrasted = [node for node in group if node.sequence.request.contrast]
            first_loop_rows = {node: row for row, node in enumerate(contrasted, len(group))}
            x = self._head_input(group, contrasted, bool(wanted))
            for own_rows in batched(wanted, HEAD_ROWS // reads, strict=False):
                chosen = [group[row] for row in own_rows]
                rows = [*own_rows, *(first_loop_rows[node] for node in chosen if node in first_loop_rows)]
                are_neighbours = rows[-1] - rows[0] + 1 == len(rows)
                states = x[rows[0] : rows[-1] + 1] if are_neighbours else self._backend.stack([x[row] for row in rows])
                logits = self.head.logits(chosen, states)
                if len(rows) > len(chosen):
                    contrast_rows(chosen, logits, self._backend)
                yield from self._sample(chosen, logits[: len(chosen)])

    def _needs_logits(self, node: Node) -> bool:
        if node.position >= node.sequence.read_from:
            return True
        return self._logit_rule is not None and node.progress is Progress.LOOPING

    def _head_input(self, nodes: list[Node], contrasted: list[Node], is_read: bool) -> Array:
        """A row for each node as it is now, and then one for each of `contrasted` as it was after its first loop."""
        runner = self._runner
        x = self._backend.stack([node.state for node in nodes] + [node.first_state for node in contrasted])
        if runner.core:
            x = runner.core.finish(x)
        if runner.coda:
            loops = [node.loop - 1 if self._logit_rule else 0 for node in nodes]
            loops += [1] * len(contrasted)
            x = runner.coda.finish(runner.visit(runner.coda, nodes + contrasted, loops, runner.coda.begin(x), is_read))
        return x

    def _sample(self, nodes: list[Node], head_output: Array) -> Iterator[Prediction]:
        runner = self._runner
        if self._logit_rule or any(_needs_host_logits(node.sequence) for node in nodes):
            logits: list[Any] = steer_rows(nodes, head_output, self._backend)
        else:
            logits = [None] * len(nodes)
        choices, scores, flags = self.readout.sample(nodes, runner.undecided and runner.undecided[1])
        runner.decide_exits(flags)
        predictions = zip(nodes, choices, scores, logits, strict=True)
        return map(self._apply_logit_rule, predictions) if self._logit_rule else predictions

    def _apply_logit_rule(self, prediction: Prediction) -> Prediction:
        node, _, _, logits = prediction
        if self._logit_rule and node.progress is Progress.LOOPING:
            cutoff = node.sequence.request.cutoff
            leaves, node.halting_memo = self._logit_rule(torch.from_numpy(logits), node.halting_memo, cutoff)
            if leaves:
                self._runner.exit_early(node)
        return prediction

    def _read_for_taps(self, nodes: list[Node]) -> None:
        tapped = [node for node in nodes if node.sequence.tap and _is_tapped_now(node)]
        if not tapped:
            return
        began = perf_counter()
        for start in range(0, len(tapped), HEAD_ROWS):
            group = tapped[start : start + HEAD_ROWS]
            logits = self._backend.download(self.readout.head(self._head_input(group, [], is_read=True)))
            for node, row in zip(group, logits, strict=True):
                assert node.sequence.tap
                node.sequence.tap.on_logits(node.position, node.loop, row)
        self.tap_seconds += perf_counter() - began


def _leaving(sequences: list[Sequence]) -> list[Node]:
    """The nodes that have left the loop, and all of whose ancestors have: a coda needs their final entries."""
    nodes = []
    for sequence in sequences:
        line = []
        for node in sequence.certain:
            if node.progress <= Progress.LOOPING:
                break
            line.append(node)
        if line and line[-1].position + 1 < sequence.both_ways_end:  # it needs those of later tokens too
            continue
        for node in line:  # which grows by the guesses below the newest
            if node.children:
                line += [child for child in node.children.values() if child.progress > Progress.LOOPING]
            if node.progress < Progress.FINISHED:
                nodes.append(node)
    return nodes


def _accept(node: Node, choice: int, logits: np.ndarray | None) -> None:
    """Take a node's last prediction, and drop the guesses that said otherwise."""
    sequence = node.sequence
    if choice < 0:
        node.error = _NOT_FINITE
    token = choice if node.predicts_new else sequence.tokens[node.position + 1]
    logprobs = None
    if logits is not None and not node.error and node.position >= sequence.read_from:
        count = sequence.request.logprobs if node.predicts_new else sequence.request.prompt_logprobs
        if count is not None:
            logprobs = top_logprobs(logits, token, count)
        if sequence.tap and sequence.tap.logit_loops:
            sequence.tap.on_logits(node.position, node.loop, logits)
    node.next = Token(token, node.loop, logprobs)
    if node.children:
        _drop_wrong_guesses(node, token)


def _drop_wrong_guesses(node: Node, token: int) -> None:
    for guessed in list(node.children):
        if guessed != token:
            drop_guess(node.children.pop(guessed))
    for child in node.children.values():
        assert child.odds
        child.odds.chance = 1.0


def _needs_host_logits(sequence: Sequence) -> bool:
    return sequence.request.needs_logits or bool(sequence.tap and sequence.tap.logit_loops)


def _is_tapped_now(node: Node) -> bool:
    assert node.sequence.tap
    is_wanted = node.position >= node.sequence.read_from and node.loop in node.sequence.tap.logit_loops
    return is_wanted and node.progress is Progress.LOOPING
