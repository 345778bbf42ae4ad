"""The processes of a run. Without torchrun there is one, and nothing here communicates."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from looplm.ops.devices import CPU, free_memory, pick_device
from looplm.util.errors import LooplmError

_PATIENCE = timedelta(hours=6)  # the others wait while the first rank tokenises


@dataclass(frozen=True)
class Ranks:
    index: int = 0
    count: int = 1
    device: torch.device = CPU

    def sum(self, values: Tensor) -> Tensor:
        if self.count > 1:
            values = values.to(self.device)
            dist.all_reduce(values)
        return values

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank has it set."""
        return self.sum(torch.tensor(flags, dtype=torch.long)).bool().tolist()

    def on_first[T](self, function: Callable[[], T]) -> T:
        """Call `function` on the first rank. Every rank gets its result, or its complaint."""
        if self.count == 1:
            return function()
        outcome: list[Any] = [None]
        if self.index == 0:
            try:
                outcome = [function()]
            except LooplmError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], LooplmError):
            raise outcome[0]
        return outcome[0]

    def free_memory(self) -> int:
        sharers = 1 if self.device.type == "cuda" else int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return free_memory(self.device) // sharers


@contextmanager
def joined(device: str | torch.device = "auto") -> Iterator[Ranks]:
    """This process's place among torchrun's, on its own GPU if there is one."""
    chosen = pick_device(device)
    many = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if many and (chosen.type == "mps" or chosen.index is not None):
        if str(device).lower() != "auto":
            raise LooplmError(f"several ranks cannot share device {device}; give cuda for a card each, or cpu")
        chosen = CPU
    with ExitStack() as undo:
        if chosen.type == "cuda":
            if chosen.index is None:
                chosen = pick_device(f"cuda:{os.environ.get('LOCAL_RANK') or torch.cuda.current_device()}")
            undo.enter_context(torch.cuda.device(chosen))
        if many and not dist.is_initialized():
            backend = "nccl" if chosen.type == "cuda" and dist.is_nccl_available() else "gloo"  # Windows has no NCCL
            dist.init_process_group(backend, timeout=_PATIENCE)
            undo.callback(dist.destroy_process_group)
        if dist.is_initialized():
            yield Ranks(dist.get_rank(), dist.get_world_size(), chosen)
        else:
            yield Ranks(device=chosen)


def whole(tensor: Tensor) -> Tensor:
    """A sharded tensor in full, which every rank must ask for. Any other tensor as it is."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
