"""Makes drafts from loops that were never trained to predict. It touches only drafts, so it changes only the time."""

import numpy as np
import torch
from torch import Tensor

from looplm.engine.programs import HEAD_ROWS, Program, Readout
from looplm.engine.ridge import StateMap
from looplm.engine.sequence import Node
from looplm.engine.steering import FORBIDDEN
from looplm.model.network import Network
from looplm.ops.backend import Array

_LEAST_COVERAGE = 0.7  # of recent tokens; below it the text is not of the kind that the shortlist was chosen on


class Drafter:
    def __init__(self, network: Network, readout: Readout, bits: int) -> None:
        self._network, self._readout, self._backend, self._bits = network, readout, readout.head.backend, bits
        self._maps: dict[int, Program] = {}  # by the loops that a row has run
        self._short_head: Program | None = None
        self._listed: frozenset[int] = frozenset()
        self._coverage = 1.0

    def maps(self, loop: int) -> bool:
        return loop in self._maps

    def use_maps(self, maps: dict[int, StateMap]) -> None:
        self._maps = {loop: self._recorded(each) for loop, each in maps.items()}

    def _recorded(self, state_map: StateMap) -> Program:
        matrix = self._backend.packed(state_map.weight.to(torch.bfloat16), max(8, self._bits))
        program = Program(self._backend, len(state_map.weight), HEAD_ROWS)
        return program.record(lambda x, rows: state_map(x, lambda x: rows.ops.linear(x, matrix)))

    def use_shortlist(self, words: Tensor, head_rows: Tensor) -> None:
        network, matrix = self._network, self._backend.packed(head_rows, self._bits)
        self._short_head = Program(self._backend, network.spec.width, HEAD_ROWS)
        self._short_head.record(lambda x, rows: rows.ops.linear(network.normed(x, rows), matrix))
        self._words, self._listed = self._backend.upload(words.numpy().astype(np.int64)), frozenset(words.tolist())

    def saw(self, token: int) -> None:
        self._coverage += 0.03 * ((token in self._listed) - self._coverage)

    def foresee(self, nodes: list[Node], x: list[Array]) -> list[Array]:
        """Replace each draft's state by the one that it is expected to end with."""
        for loop, program in self._maps.items():
            if drafts := [index for index, node in enumerate(nodes) if node.loop == loop and node.only_drafts]:
                for index, mapped in zip(drafts, program([x[index] for index in drafts]), strict=True):
                    x[index] = mapped
        return x

    def logits(self, nodes: list[Node], x: list[Array]) -> Array:
        """Where one row needs the whole head, the others share that read. Drafts alone read only the shortlist."""
        head = self._readout.head
        if not self._short_head or self._coverage < _LEAST_COVERAGE or not all(node.only_drafts for node in nodes):
            return head(x)
        logits = head.output[: len(nodes)]
        logits[:] = FORBIDDEN
        logits[:, self._words] = self._short_head(x)
        return logits
