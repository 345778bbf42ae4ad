"""The processes of a run. Without torchrun there is one, and nothing here communicates."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from looplm.errors import LooplmError
from looplm.machine import available_memory

T = TypeVar("T")
_PATIENCE = timedelta(hours=6)  # the others wait while the first rank tokenises


@dataclass(frozen=True)
class Ranks:
    index: int = 0
    count: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def sum(self, values: Tensor) -> Tensor:
        if self.count > 1:
            dist.all_reduce(values := values.to(self.device))
        return values

    def any(self, *flags: bool) -> list[bool]:
        return self.sum(torch.tensor(flags, dtype=torch.long)).bool().tolist()

    def on_first(self, function: Callable[[], T]) -> T:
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
        if self.device.type == "cuda":
            return torch.cuda.mem_get_info(self.device)[0]
        return available_memory() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@contextmanager
def joined() -> Iterator[Ranks]:
    """This process's place among torchrun's, on its own GPU if there is one."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    ours = not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1
    if ours:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size(), device) if dist.is_initialized() else Ranks(device=device)
    finally:
        if ours:
            dist.destroy_process_group()


def whole(tensor: Tensor) -> Tensor:
    """A sharded tensor in full, which every rank must ask for. Any other tensor as it is."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
