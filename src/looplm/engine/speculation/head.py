"""The head, with two shortcuts for drafts. They touch nothing else, so they change only the time.

A loop that was never trained to predict is read through a fitted map, to the state that it is expected to end with.
A read for drafts alone takes a shortlist of the vocabulary.
"""

import numpy as np
import torch
from torch import Tensor

from looplm.engine.node import Node
from looplm.engine.programs import HEAD_ROWS, Program, Readout
from looplm.engine.speculation.ridge import StateMap
from looplm.engine.steering import FORBIDDEN
from looplm.model.network import Network
from looplm.ops.backend import Array

_LEAST_COVERAGE = 0.7  # of recent tokens; below it the text is not of the kind that the shortlist was chosen on


class DraftHead:
    def __init__(self, network: Network, readout: Readout, bits: int) -> None:
        self._network = network
        self._whole_head = readout.head
        self._backend = readout.head.backend
        self._bits = bits
        self._maps: dict[int, Program] = {}  # by the loops that a row has run
        self._short_head: Program | None = None
        self._listed: frozenset[int] = frozenset()
        self._coverage = 1.0

    def has_map(self, loop: int) -> bool:
        return loop in self._maps

    def use_maps(self, maps: dict[int, StateMap]) -> None:
        self._maps = {loop: self._recorded(each) for loop, each in maps.items()}

    def use_shortlist(self, words: Tensor, head_rows: Tensor) -> None:
        network = self._network
        matrix = self._backend.packed(head_rows, self._bits)
        self._short_head = Program(self._backend, network.spec.width, HEAD_ROWS)
        self._short_head.record(
            lambda x, rows: network.head.capped(rows.ops.linear(network.normed(x, rows), matrix), rows)
        )
        self._words = self._backend.upload(words.numpy().astype(np.int64))
        self._listed = frozenset(words.tolist())

    def saw(self, token: int) -> None:
        self._coverage += 0.03 * ((token in self._listed) - self._coverage)

    def logits(self, nodes: list[Node], x: Array) -> Array:
        """From each node's input to the head, which it may change, and any rows after those.

        The sampler reads the result in place.
        """
        for loop, program in self._maps.items():
            if drafts := [row for row, node in enumerate(nodes) if node.loop == loop and node.only_drafts]:
                for row, mapped in zip(drafts, program([x[row] for row in drafts]), strict=True):
                    x[row] = mapped
        # Where one row needs the whole head, the others share that read.
        if not self._short_head or self._coverage < _LEAST_COVERAGE or not all(node.only_drafts for node in nodes):
            return self._whole_head(x)
        logits = self._whole_head.output[: len(x)]
        logits[:] = FORBIDDEN
        logits[:, self._words] = self._short_head(x)
        return logits

    def _recorded(self, state_map: StateMap) -> Program:
        matrix = self._backend.packed(state_map.weight.to(torch.bfloat16), max(8, self._bits))
        program = Program(self._backend, len(state_map.weight), HEAD_ROWS)
        return program.record(lambda x, rows: state_map(x, lambda x: rows.ops.linear(x, matrix)))
