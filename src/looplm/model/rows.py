"""What a stage knows about the rows that it runs on."""

from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from looplm.ops.interface import Ops

type State = dict[str, Tensor]  # what a row carries from loop to loop; "hidden" is the residual stream


class Memory(Protocol):
    """Everything that crosses positions, for one stage. It is all that differs between training and decoding."""

    def attend(self, block: int, q: Tensor, k: Tensor, v: Tensor, local: bool = False) -> Tensor: ...
    def recur(self, block: int, qkv: Tensor, taps: Tensor, strength: Tensor, log_decay: Tensor) -> Tensor: ...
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
    balance_losses: list[Tensor] | None = None  # collected here, since a second visit would overwrite a module's
    rotations: dict[int, Tensor] = field(default_factory=dict)  # by head size, shared by the blocks
    real: Tensor | None = None  # False at padding, which routers leave out of their counts
