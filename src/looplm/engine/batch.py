"""What the scheduler hands the runner."""

from dataclasses import dataclass

from looplm.engine.node import Node


@dataclass
class Batch:
    """Rows that go through the looped weights together. Among those of one sequence and loop, parents come first."""

    nodes: list[Node]  # a node stands once for each of its loops that runs at once
    loops: list[int]  # which loop each row is at
    passes: int = 1  # how many loops each row then runs, one after the other
    has_prompts: bool = False
    speculates: bool = False  # whether drafts are worth reading after it
