"""What a stage knows about the rows that it runs on."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from looplm.ops.interface import Ops, ScoreBias

type State = dict[str, Tensor]  # what a row carries from loop to loop; "hidden" is the residual stream
type Blocks = Callable[[Tensor, State, Rows], tuple[Tensor, State]]  # once through those of a stage


class Memory(Protocol):
    """Everything that crosses positions, for one stage. It is all that differs between training and decoding."""

    def attend(
        self, visit: int, q: Tensor, k: Tensor, v: Tensor, local: bool = False, bias: ScoreBias | None = None
    ) -> Tensor: ...
    def recur(self, visit: int, qkv: Tensor, taps: Tensor, strength: Tensor, log_decay: Tensor) -> Tensor: ...
    def history(self, visit: int, x: Tensor, count: int) -> Tensor: ...
    def previous(self, hidden: Tensor) -> Tensor: ...


@dataclass
class Rows:
    """Training has every position at one loop; decoding mixes them. So the loop is a tensor, never a Python int."""

    ops: Ops
    memory: Memory
    position: Tensor
    loop: Tensor
    loop_limit: int  # above every entry of `loop`
    cutoff: Tensor | float  # for the halting rule
    # A second visit would overwrite a module's own record. It is no list, since FSDP hands a block a copy of those.
    note_balance_loss: Callable[[Tensor], None] | None = None
    rotations: dict[str, Tensor] = field(default_factory=dict)  # shared by the blocks that turn their heads alike
    real: Tensor | None = None  # False at padding, which routers leave out of their counts
    # Runs the blocks for the rows that are still in the loop, if some may not be.
    for_active: Callable[[Blocks, Tensor, State, Rows], tuple[Tensor, State]] | None = None
    outputs: list[Tensor] | None = None  # each visit's, collected for a tap
    visit: int = 0  # within this pass through the stage
    sources: tuple[Tensor, ...] = ()  # of pooled residuals: those that are complete, normed
    last_sums: tuple[Tensor, ...] = ()  # likewise the sums of the loop before, for messages

    def attend(self, q: Tensor, k: Tensor, v: Tensor, local: bool = False, bias: ScoreBias | None = None) -> Tensor:
        """Causal attention, scaled by head_dim ** -0.5. The heads lie side by side in the last dimension."""
        return self.memory.attend(self.visit, q, k, v, local, bias)

    def recur(self, qkv: Tensor, taps: Tensor, strength: Tensor, log_decay: Tensor) -> Tensor:
        """The gated delta rule, after a short filter. `strength` and `log_decay` have a channel for each head."""
        return self.memory.recur(self.visit, qkv, taps, strength, log_decay)

    def history(self, x: Tensor, count: int) -> Tensor:
        """`x` at each of the `count` positions before, side by side and oldest first. Before the text it is 0."""
        return self.memory.history(self.visit, x, count)
