"""FSDP2 for a looped model. By itself it would gather a block at each visit, forward and backward."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
lazy from torch.distributed.device_mesh import init_device_mesh
lazy from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from looplm.model.stage import Stage
from looplm.train.ranks import Ranks


class Shards:
    """Each block is a unit, and the root has the rest. Autograd sums a block's visits before it is reduced."""

    def __init__(self, root: nn.Module, ranks: Ranks, dtype: torch.dtype) -> None:
        self.regather = False  # whether memory is too short to hold the looped blocks whole
        self._root: Any = root
        stages = [each for each in root.modules() if isinstance(each, Stage)]
        self._looped: list[Any] = [block for stage in stages if stage.spec.looped for block in stage.blocks]
        self._units: list[Any] = [*(block for stage in stages for block in stage.blocks), root]
        mesh = init_device_mesh(ranks.device.type, (ranks.count,))
        policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for unit in self._units:
            fully_shard(unit, mesh=mesh, mp_policy=policy)

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """Inside, a looped block is gathered once, for all its loops and all micro-batches."""
        for block in self._looped:
            block.set_reshard_after_forward(self.regather)
        for unit in (*self._looped, self._root):
            unit.set_reshard_after_backward(self.regather, recurse=False)
        try:
            yield
        finally:
            for unit in self._units:
                unit.reshard()
